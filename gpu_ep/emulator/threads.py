"""The threads being run: a batch of whole blocks, and the groups into which branches divide it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from . import races
from .datatypes import U32, Array

if TYPE_CHECKING:
    from .spaces import AddressSpaces
    from .stats import SectorCounter

WARP_SIZE = 32
Dim3 = tuple[int, int, int]
Registers = dict[str, Array]


def coordinate(linear: Array, extents: Dim3, axis: int) -> Array:
    if extents[axis] == 1:
        return np.zeros(1, U32)
    return (linear // math.prod(extents[:axis]) % extents[axis]).astype(U32)


class Layout:
    """Where each thread of a batch sits. Blocks and warps are numbered within the batch."""

    def __init__(self, block: Dim3, block_count: int) -> None:
        self.block_size = math.prod(block)
        self.threads = np.arange(block_count * self.block_size)
        self.block, in_block = np.divmod(self.threads, self.block_size)
        self.warp_in_block, self.lane = np.divmod(in_block, WARP_SIZE)
        self.warp = self.block * -(-self.block_size // WARP_SIZE) + self.warp_in_block
        self.warp_count = int(self.warp[-1]) + 1
        self.tid = [coordinate(in_block, block, axis) for axis in range(3)]
        self.stamps = (self.block + 1) * races.BLOCK + self.warp_in_block * races.WARP + self.lane


cached_layout = functools.lru_cache(maxsize=32)(Layout)


@dataclass
class Batch:
    grid: Dim3
    block: Dim3
    block_indices: Array  # linear, within the grid
    layout: Layout
    stamps: Array
    arguments: Sequence[Array]  # as bytes
    shared_bytes: int
    spaces: AddressSpaces
    counter: SectorCounter | None

    def ctaid(self, axis: int) -> Array:
        values = coordinate(self.block_indices, self.grid, axis)
        return values if values.size == 1 else values.repeat(self.layout.block_size)

    def describe(self, thread: int) -> str:
        block, in_block = divmod(thread, self.layout.block_size)
        ctaid = np.unravel_index(self.block_indices[block], self.grid, order="F")
        tid = np.unravel_index(in_block, self.block, order="F")
        return f"block {tuple(map(int, ctaid))}, thread {tuple(map(int, tid))}"


def _uniform(value: int) -> Array:
    return np.array([value], U32)


def _lane_bit(batch: Batch) -> Array:
    return (1 << batch.layout.lane).astype(U32)


_PER_AXIS: dict[str, Callable[..., Array]] = {
    "%tid": lambda batch, axis: batch.layout.tid[axis],
    "%ntid": lambda batch, axis: _uniform(batch.block[axis]),
    "%ctaid": Batch.ctaid,
    "%nctaid": lambda batch, axis: _uniform(batch.grid[axis]),
}
SPECIAL_REGISTERS: dict[str, Callable[[Batch], Array]] = {
    **{
        f"{name}.{letter}": functools.partial(value, axis=axis)
        for name, value in _PER_AXIS.items()
        for axis, letter in enumerate("xyz")
    },
    "%laneid": lambda batch: batch.layout.lane.astype(U32),
    "%warpid": lambda batch: batch.layout.warp_in_block.astype(U32),
    "%lanemask_eq": _lane_bit,
    "%lanemask_lt": lambda batch: _lane_bit(batch) - 1,
    "%lanemask_le": lambda batch: _lane_bit(batch) * 2 - 1,
    "%lanemask_ge": lambda batch: ~(_lane_bit(batch) - 1),
    "%lanemask_gt": lambda batch: ~(_lane_bit(batch) * 2 - 1),
    "%dynamic_smem_size": lambda batch: _uniform(batch.shared_bytes),
    "WARP_SZ": lambda batch: _uniform(WARP_SIZE),
}


class Group:
    """Threads at the same instruction, in no particular order, with their own copy of the live registers.

    A register holds one value per thread, or a single value that all share. Since divergence splits the
    group, instructions need no masks. Register arrays are shared freely and never changed in place.
    """

    def __init__(self, batch: Batch, threads: Array, registers: Registers) -> None:
        self.batch = batch
        self.threads = threads
        self.registers = registers

    @functools.cached_property
    def stamps(self) -> Array:
        return self.batch.stamps.take(self.threads)

    @functools.cached_property
    def blocks(self) -> Array:
        return self.batch.layout.block.take(self.threads)

    @functools.cached_property
    def warps(self) -> Array:
        return self.batch.layout.warp.take(self.threads)

    @functools.cached_property
    def lanes(self) -> Array:
        return self.batch.layout.lane.take(self.threads)

    @functools.cached_property
    def warp_count(self) -> int:
        if self.threads.size == self.batch.layout.threads.size:
            return self.batch.layout.warp_count
        present = np.zeros(self.batch.layout.warp_count, np.bool_)
        present[self.warps] = True
        return int(np.count_nonzero(present))

    def restamp(self, advance: Callable[[Array], Array]) -> None:
        self.stamps = self.batch.stamps[self.threads] = advance(self.stamps)

    def per_thread(self, values: Array) -> Array:
        return values if values.size == self.threads.size else values.repeat(self.threads.size)

    def lane_mask(self) -> Array:
        """For each warp of the batch, the lanes that are in this group."""
        masks = np.bincount(self.warps, 1 << self.lanes, self.batch.layout.warp_count)
        return masks.astype(U32)

    def select(self, chosen: Array, live: Iterable[str] = ()) -> Group:
        positions = chosen.nonzero()[0]
        registers = {}
        for key in live:
            values = self.registers[key]
            registers[key] = values if values.size == 1 else values.take(positions)
        return Group(self.batch, self.threads.take(positions), registers)


def merge(groups: Sequence[Group], live: Iterable[str]) -> Group:
    if len(groups) == 1:
        return groups[0]
    registers = {}
    for key in live:
        parts = [group.registers[key] for group in groups]
        first = parts[0]
        if all(part.size == 1 and (part is first or part.tobytes() == first.tobytes()) for part in parts):
            registers[key] = first
        else:
            registers[key] = np.concatenate(
                [group.per_thread(part).view(first.dtype) for group, part in zip(groups, parts, strict=True)]
            )
    return Group(groups[0].batch, np.concatenate([group.threads for group in groups]), registers)
