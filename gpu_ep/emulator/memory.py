"""Emulated global memory, as the host sees it."""

import mmap
import sys
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from .datatypes import UNSIGNED, Array
from .errors import MisalignedError, OutOfBoundsError, UninitialisedError

GLOBAL_BASE = 1 << 40  # a pointer cut to 32 bits is never valid
ALIGNMENT = 256
GUARD_BYTES = 1 << 20
SPARSE_BYTES = 1 << 26
MAP_NORESERVE = 0x4000


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def lazy_zeros(nbytes: int) -> Array:
    """Zeroed bytes that cost memory only where they are touched."""
    if nbytes < SPARSE_BYTES or sys.platform != "linux":
        return np.zeros(nbytes, np.uint8)
    # NumPy would ask for huge pages, and Linux refuses to reserve more than the machine has.
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    return np.frombuffer(pages, np.uint8)


@dataclass(frozen=True)
class Allocation:
    address: int
    nbytes: int
    data: Array
    initialised: Array  # one flag per byte


class Memory:
    """Allocations with guard gaps between them. Addresses are never reused, so stale pointers fault."""

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._allocations: dict[int, Allocation] = {}
        self._next_address = GLOBAL_BASE

    def allocate(self, nbytes: int) -> int:
        if nbytes < 0:
            raise ValueError(f"cannot allocate {nbytes} bytes")
        address, padded = self._next_address, round_up(int(nbytes), ALIGNMENT)
        self._allocations[address] = Allocation(address, int(nbytes), lazy_zeros(padded), lazy_zeros(padded))
        self._addresses.append(address)
        self._next_address += padded + GUARD_BYTES
        return address

    def free(self, address: int) -> None:
        if self._allocations.pop(int(address), None) is None:
            raise OutOfBoundsError(f"cannot free {address:#x}: it is not the start of a live allocation")
        del self._addresses[bisect_right(self._addresses, int(address)) - 1]

    def write(self, address: int, data: Array) -> None:
        source = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        target, initialised = self._span(address, source.size)
        target[:] = source
        initialised[:] = 1

    def read(self, address: int, nbytes: int) -> Array:
        data, initialised = self._span(address, nbytes)
        if not initialised.all():
            raise UninitialisedError(
                f"byte {initialised.argmin()} of {nbytes} at {address:#x} is uninitialised"
            )
        return data.copy()

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        data, initialised = self._span(address, nbytes)
        data[:] = byte
        initialised[:] = 1

    def invalidate(self, address: int, nbytes: int) -> None:
        """Mark bytes as uninitialised again, as when an arena slot passes to another tensor."""
        self._span(address, nbytes)[1][:] = 0

    def view(
        self,
        address: int,
        dtype: DTypeLike,
        shape: Sequence[int],
        strides: Sequence[int],
        write: bool = False,
    ) -> Array:
        """A window on device memory, with strides in elements. The caller fills all of a writable one."""
        element = np.dtype(dtype)
        size = element.itemsize
        if 0 in shape:
            return np.empty(shape, element)
        if int(address) % size:
            raise MisalignedError(f"{address:#x} is not aligned for {element}")
        byte_strides = [int(stride) * size for stride in strides]
        reaches = [(int(extent) - 1) * stride for extent, stride in zip(shape, byte_strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        data, initialised = self._span(int(address) - before, sum(map(abs, reaches)) + size)
        flags: Array = np.ndarray(shape, UNSIGNED[size], initialised, before, byte_strides)
        all_set = int.from_bytes(b"\x01" * size, "little")
        if write:
            flags[...] = all_set
        elif flags.min() != all_set:
            index = tuple(int(i) for i in np.unravel_index(flags.argmin(), flags.shape))
            raise UninitialisedError(f"element {index} of the tensor at {address:#x} is uninitialised")
        window: Array = np.ndarray(shape, element, data, before, byte_strides)
        window.flags.writeable = write
        return window

    def find(self, address: int, nbytes: int = 1) -> Allocation | None:
        """The live allocation that holds all of these bytes."""
        allocation = self._preceding(address)
        if allocation and address + nbytes <= allocation.address + allocation.nbytes:
            return allocation
        return None

    def describe(self, address: int) -> str:
        """Where an address lies, for error messages."""
        allocation = self._preceding(address + GUARD_BYTES // 2)
        if allocation and address - allocation.address < allocation.nbytes + GUARD_BYTES // 2:
            offset = address - allocation.address
            return f"offset {offset} of the {allocation.nbytes}-byte allocation at {allocation.address:#x}"
        if GLOBAL_BASE <= address < self._next_address:
            return f"{address:#x}, which has been freed"
        return f"{address:#x}, which was never allocated"

    def _preceding(self, address: int) -> Allocation | None:
        position = bisect_right(self._addresses, address)
        return self._allocations[self._addresses[position - 1]] if position else None

    def _span(self, address: int, nbytes: int) -> tuple[Array, Array]:
        address, nbytes = int(address), int(nbytes)
        if nbytes == 0:
            return np.empty(0, np.uint8), np.empty(0, np.uint8)
        allocation = self.find(address, nbytes)
        if allocation is None or nbytes < 0:
            raise OutOfBoundsError(f"{nbytes} bytes are out of bounds at {self.describe(address)}")
        span = slice(address - allocation.address, address - allocation.address + nbytes)
        return allocation.data[span], allocation.initialised[span]
