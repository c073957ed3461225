"""Scatter reductions in a fixed order, from a list of the indices that is sorted by slot.

An entry of the list is a key, which is a slot, and a source, which is the offset of the slice's values.
"""

from collections.abc import Callable
from typing import Any

from gpu_ep.kernels.intrinsics import dot, index, load, store, thread_index, unravel, where
from gpu_ep.kernels.packs import gather, lane_numbers
from gpu_ep.kernels.scatter_positions import COMBINE, locate, stretch_of, visit
from gpu_ep.kernels.scatter_updates import packs_at, update_at


def list_entries(depth: int) -> Callable[..., None]:
    """A thread writes the entries of `depth` indices. A bad index gets the key `no_slot`."""

    def kernel(sweep: Any, targets: Any, updates: Any, entries: Any, no_slot: Any) -> None:
        first, _ = stretch_of(sweep)
        position, exists = visit(sweep, first, depth)
        _, slots = locate(targets, position, exists)
        keys, sources = where(slots < 0, no_slot, slots), dot(position, updates.strides)
        for turn in range(depth):
            if exists[turn]:
                store((entries.keys, entries.sources), position[-1][turn], (keys[turn], sources[turn]))

    return kernel


def fold(reduction: str, lanes: int, depth: int) -> Callable[..., None]:
    """A thread totals the runs of equal keys in a chunk of the list, for one pack of the slice.

    A run ends in only one chunk, whose thread combines its part into y. The part before a chunk's end is
    carried to a shorter list for the next launch, so skewed indices make no thread work longer.
    """
    combine, with_next = COMBINE[reduction], depth + 1

    def kernel(
        entries: Any, values: Any, slices: Any, slots: Any, y: Any, carried: Any, partials: Any, chunk: Any
    ) -> None:
        number, pack = divmod(thread_index(), slices.packs)
        if number >= carried.count:
            return
        within, last = unravel(pack, slices.extents), entries.count - 1
        shift, target = dot(within, values.strides), y + dot(within, slices.strides)
        total, continues, next_key = (
            update_at(values.pointer, shift + index(entries.sources[number * chunk]), lanes),
            False,
            slots.count,
        )
        for first in range(number * chunk, min(number * chunk + chunk, entries.count), depth):
            ahead = first + lane_numbers(with_next)
            keys = where(ahead <= last, index(gather(entries.keys, min(ahead, last))), slots.count)
            packs = packs_at(
                values.pointer,
                shift + index(gather(entries.sources, min(first + lane_numbers(depth), last))),
                lanes,
            )
            for turn in range(depth):
                total = where(continues, combine(total, packs[turn]), packs[turn])
                key, next_key = keys[turn], keys[turn + 1]
                continues = key == next_key
                if not continues and key < slots.count:
                    place = dot(unravel(key, slots.extents), slots.strides)
                    store(target, place, combine(load(target, place, lanes), total))
        store(partials, thread_index() * lanes, total)
        if pack == 0:
            carried.keys[number] = where(continues, next_key, slots.count)
            carried.sources[number] = thread_index() * lanes

    return kernel
