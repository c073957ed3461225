"""Scatter reductions by atomics, in whatever order the threads arrive."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_ep.kernels.atomics import ballot, compare_and_swap, count_bits, from_bits, peek, reduce_into, to_bits
from gpu_ep.kernels.intrinsics import (
    cast,
    device_function,
    dot,
    shuffle_down,
    static,
    thread_in_block,
    thread_index,
    where,
    with_lane,
)
from gpu_ep.kernels.scatter_positions import COMBINE, NOWHERE, locate, stretch_of, visit
from gpu_ep.kernels.scatter_updates import elements_at
from gpu_ep.steps import WARP
from tercet import dtypes

# The float32 atomic add flushes subnormal operands and results. That changes nothing for an addend this
# large: a subnormal is under half its last place, and cancellation leaves a multiple of 2 ** -124.
EXACT_ADDEND = 2.0**-100
# Merging a warp's runs takes five shuffles, which pays if it saves this many atomics.
WORTHWHILE_MERGES = WARP // 4


def _committer(reduction: str, dtype: np.dtype) -> tuple[Any, bool]:
    """An atomic commit(cell, value, seen), and whether `seen` must be the cell's recent bits."""
    combine, kind, signed = COMBINE[reduction], static(dtype), static(np.dtype(f"i{dtype.itemsize}"))
    is_max, opposite = reduction == "max", "min" if reduction == "max" else "max"

    def swap(cell: Any, value: Any, seen: Any) -> None:
        while True:
            wanted = to_bits(combine(from_bits(seen, kind), value), kind)
            if wanted == seen:
                break
            found = compare_and_swap(cell, seen, wanted)
            if found == seen:
                break
            seen = found

    swap_in = device_function(swap)

    def native(cell: Any, value: Any, seen: Any) -> None:
        reduce_into(reduction, cell, value)

    def add_float32(cell: Any, value: Any, seen: Any) -> None:
        if not abs(value) < EXACT_ADDEND:
            reduce_into("add", cell, value)
        elif value != 0:
            swap_in(cell, value, peek(cell, cast(0, "int32")))

    def float_extreme(cell: Any, value: Any, seen: Any) -> None:
        # Most updates of a contended cell lose, and need no atomic. A NaN in the data must stay.
        old = from_bits(seen, kind)
        if old != old or (value < old if is_max else value > old):
            return
        # Positive floats are ordered as signed integers, and negative ones in reverse as unsigned integers.
        # A NaN becomes the one that beats everything.
        bits = to_bits(value, kind)
        ones = bits | ~bits
        bits = where(value == value, bits, ones >> 1 if is_max else ones)
        if cast(bits, signed) >= 0:
            reduce_into(reduction, cell, cast(bits, signed))
        else:
            reduce_into(opposite, cell, bits)

    if reduction == "mul" or dtype.itemsize < 4:
        return swap_in, True
    if reduction != "add" and dtype in dtypes.FLOATS:
        return device_function(float_extreme), True
    return device_function(add_float32 if dtype == dtypes.FLOAT32 else native), False


def accumulate(reduction: str, dtype: np.dtype, by_warp: bool, depth: int) -> Callable[..., None]:
    """A thread combines `depth` single elements into y. Atomics are scalar, so packs would not coalesce.

    Runs of one destination are merged first: down the rows that a thread holds, or `by_warp` along the warp.
    `copies` spreads neighbouring rows over several copies of y, if there are any.
    """
    combine, kind = COMBINE[reduction], static(dtypes.computed_as(dtype))
    commit, peeks = _committer(reduction, dtype)

    @device_function
    def merge_along_warp(place: Any, value: Any) -> tuple[Any, Any]:
        """The first thread of each run gets its total."""
        lane = cast(thread_in_block() % WARP, "uint32")
        links = ballot((shuffle_down(place, 1) == place) & (lane < WARP - 1))
        if count_bits(links) >= WORTHWHILE_MERGES:
            ends = ~links >> lane
            for distance in (1, 2, 4, 8, 16):
                further = shuffle_down(value, distance)
                value = where((ends & ((1 << distance) - 1)) == 0, combine(value, further), value)
            place = where((links << 1 >> lane) & 1, NOWHERE, place)
        return place, value

    def kernel(sweep: Any, targets: Any, updates: Any, y: Any, copies: Any) -> None:
        first, _ = stretch_of(sweep)
        position, exists = visit(sweep, first, depth)
        values = cast(elements_at(updates.pointer, dot(position, updates.strides)), kind)
        places, _ = locate(targets, position, exists)
        for turn in range(1, depth):
            repeats = places[turn] == places[turn - 1]
            values = with_lane(
                values, turn, where(repeats, combine(values[turn - 1], values[turn]), values[turn])
            )
            places = with_lane(places, turn - 1, where(repeats, NOWHERE, places[turn - 1]))
        if by_warp:
            for turn in range(depth):
                place, value = merge_along_warp(places[turn], values[turn])
                places, values = with_lane(places, turn, place), with_lane(values, turn, value)
        cells = y + (thread_index() // copies.row & copies.mask) * copies.pitch
        seen = peek(cells, max(places, 0)) if peeks else places
        for turn in range(depth):
            if places[turn] >= 0:
                commit(cells + places[turn], values[turn], seen[turn])

    return kernel
