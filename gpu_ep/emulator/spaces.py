"""Memory as a kernel sees it: resolves addresses, and checks every access."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .datatypes import UNSIGNED, Array, DType
from .errors import LaunchError, MisalignedError, OutOfBoundsError, RaceError, UninitialisedError
from .memory import GLOBAL_BASE, Memory, round_up
from .races import Access, RaceDetector
from .syntax import VARIABLE_WINDOW, Variable
from .threads import Group, Layout

WIDEST_ACCESS = 32
# An access moves one opaque cell. NumPy copies complex numbers bit for bit, and faster than it does voids.
CELLS: dict[int, DType] = {**UNSIGNED, 16: np.dtype(np.complex128), 32: np.dtype("V32")}
INITIALISED = {size: np.ones(size, np.uint8).view(cell) for size, cell in CELLS.items()}
# Generic addresses of shared and local memory differ from those within the space, so a missing cvta faults.
GENERIC_OFFSETS = {"shared": 1 << 33, "local": 1 << 34, "global": 0, "const": 0}


@dataclass
class Region:
    """A range of generic addresses, and the bytes behind it."""

    name: str
    space: str
    start: int
    stop: int
    data: Array  # begins at `start` rounded down to the widest access
    initialised: Array
    races: RaceDetector | None
    pitch: int = 0  # between the copies of each block (shared) or thread (local)

    def cells(self, group: Group, addresses: Array, size: int) -> Array:
        offsets = addresses - (self.start - self.start % WIDEST_ACCESS)
        if self.pitch:
            offsets += (group.blocks if self.space == "shared" else group.threads) * self.pitch
        offsets >>= size.bit_length() - 1
        return offsets


class AddressSpaces:
    """The regions that one launch may touch."""

    def __init__(
        self,
        memory: Memory,
        extents: Sequence[tuple[int, int]] | None,
        variables: Sequence[Variable],
        shared_bytes: int,
    ) -> None:
        self._memory = memory
        self._extents = None if extents is None else _join_overlapping(extents)
        self._variables = variables
        self._shared_bytes = shared_bytes
        self._global_regions: dict[int, Region] = {}
        self._variable_regions: dict[int, Region] = {}
        for start, stop in self._extents or ():
            if memory.find(start, stop - start) is None:
                where = memory.describe(start)
                raise OutOfBoundsError(f"an extent of {stop - start} bytes is out of bounds at {where}")

    def begin_batch(self) -> None:
        self._variable_regions.clear()

    def resolve(
        self, group: Group, space: str | None, addresses: Array, size: int, access: Access
    ) -> Iterator[tuple[Region, Array, Array | slice]]:
        """Check one access per thread. Yields each region hit, the cells in it, and whose they are."""
        if size > 1 and np.bitwise_or.reduce(addresses) % size:
            position = (addresses % size).argmax()
            where = self._describe(int(addresses[position]))
            message = f"misaligned {size}-byte {access.value} at {where}"
            raise MisalignedError(message, group.threads[position])
        region = self._region(group, space, addresses, int(addresses.argmin()), size, access)
        if addresses.max() <= region.stop - size:
            yield region, self._touch(group, region, addresses, size, access), slice(None)
            return
        remaining = np.ones(addresses.size, np.bool_)
        while remaining.any():
            region = self._region(group, space, addresses, int(remaining.argmax()), size, access)
            inside = (addresses >= region.start) & (addresses <= region.stop - size)
            yield region, self._touch(group.select(inside), region, addresses[inside], size, access), inside
            remaining &= ~inside

    def require_initialised(self, threads: Array, region: Region, cells: Array, size: int) -> None:
        flags = region.initialised.view(CELLS[size]).take(cells).view(np.bool_)
        if not flags.all():
            position, byte = divmod(int(flags.argmin()), size)
            where = _place(region, int(cells[position]) * size + byte)
            raise UninitialisedError(f"read of uninitialised {where}", threads[position])

    def _touch(self, group: Group, region: Region, addresses: Array, size: int, access: Access) -> Array:
        cells = region.cells(group, addresses, size)
        if region.races and (race := region.races.record(access, size, cells, group.stamps)):
            position, other = race
            where = _place(region, int(cells[position]) * size)
            message = f"this {access.value} races with another thread's {other.value} of {where}"
            raise RaceError(message, group.threads[position])
        return cells

    def _region(
        self, group: Group, space: str | None, addresses: Array, position: int, size: int, access: Access
    ) -> Region:
        address = int(addresses[position])
        if address >= GLOBAL_BASE:
            region = self._global_region(address)
        else:
            region = self._variable_region(address, group.batch.layout)
        if region is None or address + size > region.stop:
            problem = "is out of bounds"
        elif region.space == "const" and access in (Access.WRITE, Access.ATOMIC_WRITE):
            problem = "is to read-only memory"
        elif space not in (None, region.space) and (space, region.space) != ("global", "const"):
            problem = f"is outside {space} memory"
        else:
            return region
        message = f"{size}-byte {access.value} {problem} at {self._describe(address)}"
        raise OutOfBoundsError(message, group.threads[position])

    def _global_region(self, address: int) -> Region | None:
        allocation = self._memory.find(address)
        if allocation is None:
            return None
        start, stop = allocation.address, allocation.address + allocation.nbytes
        if self._extents is not None:
            following = bisect_right(self._extents, address, key=lambda extent: extent[0])
            if not following:
                return None
            start, stop = self._extents[following - 1]
        if start not in self._global_regions:
            first, last = start - allocation.address, stop - allocation.address
            span = slice(first - first % WIDEST_ACCESS, round_up(last, WIDEST_ACCESS))
            data, initialised = allocation.data[span], allocation.initialised[span]
            self._global_regions[start] = Region(
                f"the tensor at {start:#x}", "global", start, stop, data, initialised, RaceDetector(data.size)
            )
        return self._global_regions[start]

    def _variable_region(self, address: int, layout: Layout) -> Region | None:
        for variable in self._variables:
            start, nbytes = self._bounds(variable)
            if start <= address < start + nbytes:
                if start not in self._variable_regions:
                    self._variable_regions[start] = _instantiate(variable, start, nbytes, layout)
                return self._variable_regions[start]
        return None

    def _bounds(self, variable: Variable) -> tuple[int, int]:
        nbytes = self._shared_bytes if variable.nbytes is None else variable.nbytes
        return variable.address + GENERIC_OFFSETS[variable.space], nbytes

    def _describe(self, address: int) -> str:
        for variable in self._variables:
            start, nbytes = self._bounds(variable)
            if abs(address - start) < VARIABLE_WINDOW // 2:
                return f"offset {address - start} of the {nbytes}-byte {variable.space} array {variable.name}"
        where = self._memory.describe(address)
        if self._extents and self._memory.find(address):
            start, stop = min(self._extents, key=lambda extent: max(extent[0] - address, address - extent[1]))
            return f"offset {address - start} of the {stop - start}-byte extent at {start:#x} ({where})"
        return where


def _instantiate(variable: Variable, start: int, nbytes: int, layout: Layout) -> Region:
    pitch = round_up(nbytes, WIDEST_ACCESS)
    copies = {"const": 1, "shared": int(layout.block[-1]) + 1, "local": layout.threads.size}[variable.space]
    data, initialised = np.zeros(copies * pitch, np.uint8), np.zeros(copies * pitch, np.uint8)
    if variable.space == "const":
        data[: len(variable.contents)] = np.frombuffer(variable.contents, np.uint8)
        initialised[:] = 1
        pitch = 0
    races = RaceDetector(data.size) if variable.space == "shared" else None
    name = f"the {variable.space} array {variable.name}"
    return Region(name, variable.space, start, start + nbytes, data, initialised, races, pitch)


def _place(region: Region, offset: int) -> str:
    offset = offset % region.pitch if region.pitch else offset - region.start % WIDEST_ACCESS
    return f"byte {offset} of {region.name}"


def _join_overlapping(extents: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Sorted (start, stop) pairs. Tensors that alias must share one history, or their races are missed."""
    joined: list[tuple[int, int]] = []
    for start, nbytes in sorted((int(start), int(nbytes)) for start, nbytes in extents):
        if nbytes < 0:
            raise LaunchError(f"the extent at {start:#x} has {nbytes} bytes")
        if joined and start < joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], start + nbytes)
        elif nbytes:
            joined.append((start, start + nbytes))
    return joined
