"""Scatter reductions in a fixed order: sort the indices by slot, and total each run as a tree."""

from typing import NamedTuple

from gpu_ep.schedules.context import Context
from gpu_ep.schedules.scatter_positions import DEPTH, Axis, Positions, Source, integer_for, size_of
from gpu_ep.schedules.sort import Entries, sort
from gpu_ep.steps import Divisor, Kernel, Launch, Step, View, ceil_div
from tercet.tensor import Tensor, collapse, dense_strides

# Entries that one thread totals: the larger number if the GPU is full even so. Each launch leaves a list
# this many times shorter.
SHORT_CHUNK, LONG_CHUNK, THREADS_PER_SM = 8, 32, 1024


class Slices(NamedTuple):
    """The packs of a slice, and their strides in y."""

    packs: Divisor
    extents: tuple[Divisor, ...]
    strides: tuple[int, ...]


class Slots(NamedTuple):
    """How to get from a slot to its place in y."""

    count: int  # type: ignore[assignment]
    extents: tuple[Divisor, ...]
    strides: tuple[int, ...]


def in_sorted_order(positions: Positions, reduction: str, context: Context) -> list[Step]:
    indexed, updates, lanes = positions.of_indices(), positions.updates, positions.lanes
    largest = max(positions.slots, positions.count * lanes, updates.buffer.nbytes // updates.dtype.itemsize)
    dtype = integer_for(largest)
    entries = Entries.empty(indexed.count, dtype)
    listing = Kernel.of("scatter_sorted", "list_entries", depth=DEPTH)
    steps: list[Step] = [indexed.launch(listing, indexed.source, entries, positions.slots)]
    sorting, entries = sort(entries, positions.slots)
    steps += sorting

    axes = [axis for axis in positions.axes if axis.is_in_slice] or [Axis(1, 0, 0, 0, 0, 0)]
    shape, packs = tuple(axis.extent for axis in axes), size_of(axes)
    slices = Slices(Divisor(packs), tuple(map(Divisor, shape[1:])), tuple(axis.place for axis in axes))
    extents, (strides,) = collapse(*zip(*positions.slot_axes))
    slots = Slots(positions.slots, tuple(map(Divisor, extents[1:])), strides or (0,))
    values: Source | View = positions.source._replace(strides=tuple(axis.update for axis in axes))
    fold = Kernel.of("scatter_sorted", "fold", reduction=reduction, lanes=lanes, depth=DEPTH)
    while True:
        fills_gpu = entries.count * packs >= LONG_CHUNK * THREADS_PER_SM * context.sm_count
        chunk = LONG_CHUNK if fills_gpu else SHORT_CHUNK
        carried = Entries.empty(ceil_div(entries.count, chunk), dtype)
        partials = Tensor.empty((carried.count, packs * lanes), updates.dtype)
        steps.append(
            Launch.over(
                carried.count * packs,
                fold,
                entries,
                values,
                slices,
                slots,
                positions.y,
                carried,
                partials,
                chunk,
            )
        )
        if carried.count == 1:
            return steps
        dense = dense_strides(shape, tuple(range(len(shape))))
        entries, values = carried, View(partials, tuple(stride * lanes for stride in dense))
