"""Scatter with plain stores, and the passes that find out which of several duplicates is the last.

A `gate` is a flag in memory, or None. A kernel whose gate is 0 has nothing to do.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_ep.kernels.atomics import fetch_or, poke, reduce_into
from gpu_ep.kernels.intrinsics import cast, dot, load, static, store, thread_index, where
from gpu_ep.kernels.packs import across, gather
from gpu_ep.kernels.scatter_positions import COMBINE, NOWHERE, locate, stretch_of, visit
from gpu_ep.kernels.scatter_updates import elements_at, packs_at


def write(reduction: str, lanes: int, depth: int) -> Callable[..., None]:
    """A thread combines packs into y, in order, at places that no other thread touches.

    A warp reads adjacent updates, and writes runs as long as a slice. Given `winners`, a position writes only
    if its slot holds its rank.
    """
    combine, reads_y = COMBINE[reduction], reduction != "none"

    def kernel(sweep: Any, targets: Any, updates: Any, y: Any, winners: Any, gate: Any) -> None:
        if gate is not None and not gate[0]:
            return
        start, stop = stretch_of(sweep)
        for first in range(start, stop, depth * sweep.step):
            position, exists = visit(sweep, first, depth)
            values = packs_at(updates.pointer, dot(position, updates.strides), lanes)
            places, slots = locate(targets, position, exists)
            if winners is not None:
                wins = gather(winners, max(slots, 0)) == dot(position, targets.rank_strides)
                places = where(wins, places, NOWHERE)
            for turn in range(depth):
                place, value = places[turn], values[turn]
                if place >= 0:
                    store(y, place, combine(load(y, place, lanes), value) if reads_y else value)

    return kernel


def elect(clears: bool, rank_type: np.dtype, depth: int) -> Callable[..., None]:
    """A thread raises the slots of its indices to their ranks, or first `clears` just those slots."""
    dtype = static(rank_type)

    def kernel(sweep: Any, targets: Any, winners: Any, gate: Any) -> None:
        if gate is not None and not gate[0]:
            return
        if clears and thread_index() == 0:
            # `write` reads this slot for positions that lead nowhere.
            poke(winners, 0)
        start, stop = stretch_of(sweep)
        for first in range(start, stop, depth * sweep.step):
            position, exists = visit(sweep, first, depth)
            _, slots = locate(targets, position, exists)
            ranks = cast(dot(position, targets.rank_strides), dtype)
            for turn in range(depth):
                if slots[turn] < 0:
                    continue
                if clears:
                    poke(winners + slots[turn], 0)
                else:
                    reduce_into("max", winners + slots[turn], ranks[turn])

    return kernel


def write_first(depth: int) -> Callable[..., None]:
    """A thread marks its elements' slots in a bitmap, and writes those that it was the first to mark.

    That is the whole scatter if no index repeats. If one does, the thread opens the gate of the later passes.
    """

    def kernel(sweep: Any, targets: Any, updates: Any, y: Any, marks: Any, gate: Any) -> None:
        first, _ = stretch_of(sweep)
        if first >= sweep.count:
            return
        position, exists = visit(sweep, first, depth)
        values = elements_at(updates.pointer, dot(position, updates.strides))
        places, slots = locate(targets, position, exists)
        bits = where(slots < 0, 0, 1 << cast(slots & 31, "uint32"))
        repeats = fetch_or(marks, max(slots, 0) >> 5, bits) & bits
        for turn in range(depth):
            if places[turn] >= 0 and not repeats[turn]:
                y[places[turn]] = values[turn]
        if across("or", repeats):
            poke(gate, 1)

    return kernel
