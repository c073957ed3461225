"""Global pooling. Threads share out a plane, and their results meet in a tree whose order is fixed.

A plane may be cut into parts, each with an output of its own, for a second launch to reduce.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_ep.kernels.intrinsics import (
    barrier,
    block_index,
    block_size,
    device_function,
    load,
    shared,
    static,
    store,
    thread_in_block,
    unravel,
    where,
)
from gpu_ep.kernels.pool_reducers import across_lanes, combine, finish, fold, nothing, tap
from gpu_ep.kernels.pool_staging import stager
from gpu_ep.kernels.pool_windows import vector
from gpu_ep.schedules.pool_arguments import BATCH, STAGED_BYTES, Reducer
from gpu_ep.steps import THREADS
from tercet import dtypes

TURNS = tuple(range(BATCH))


def _walker(reducer: Reducer, lanes: int) -> Any:
    how = static(reducer)

    @device_function
    def walk(source: Any, begin: Any, end: Any, step: Any) -> Any:
        total, offset = nothing(how, source, lanes), begin
        while offset + (BATCH - 1) * step < end:
            total = combine(how, total, fold(how, source + offset, vector(TURNS) * step, None, lanes))
            offset += BATCH * step
        if offset < end:
            total = combine(how, total, fold(how, source, offset + vector(TURNS) * step, end, lanes))
        return total

    return walk


def _tree(reducer: Reducer, lanes: int) -> Any:
    """A function that leaves the result of a team, whose slots are `pitch` apart, in the first one's slot."""
    how = static(reducer)

    @device_function
    def meet(slot: Any, total: Any, member: Any, team: Any, pitch: Any) -> None:
        store(slot, 0, total[0])
        barrier()
        half = team // 2
        while half > 0:
            if member < half:
                total = combine(how, total, (load(slot, half * pitch, lanes), total[1]))
                store(slot, 0, total[0])
            barrier()
            half = half // 2

    return meet


def rows(reducer: Reducer, dtype: np.dtype, lanes: int, staged: bool) -> Callable[..., None]:
    """NCHW: a team of adjacent threads walks along a plane in aligned packs, and a block has several teams.

    Small planes that do not start on sectors are first copied, all together, to shared memory.
    """
    how, x_type, total_type = static(reducer), static(dtype), static(dtypes.computed_as(dtype))
    walk, meet, stage = _walker(reducer, lanes), _tree(reducer, 1), stager(dtype)
    capacity = STAGED_BYTES // dtype.itemsize

    def kernel(
        x: Any, y: Any, count: Any, plane: Any, parts: Any, part_size: Any, team: Any, divisor: Any
    ) -> None:
        totals, teams = shared(total_type, THREADS), block_size() // team
        first = block_index() * teams
        number, member = divmod(thread_in_block(), team)
        number = min(number, count - first - 1)
        if staged:
            length = min(teams, count - first) * plane
            source = stage(shared(x_type, capacity), x, None, x.begin + first * plane, length, 1, 1)
            barrier()
            # Adjacent elements need no address arithmetic, and an odd share spreads a team over the banks.
            share = (plane + team - 1) // team | 1
            total = walk(source + number * plane, member * share, min((member + 1) * share, plane), 1)
        else:
            image, part = divmod(first + number, parts)
            begin = x.begin + image * plane + part * part_size
            end = begin + min(part_size, plane - part * part_size)
            head = min((begin + lanes - 1) & -lanes, end)
            tail = max(end & -lanes, head)
            total = across_lanes(how, walk(x.pointer, head + member * lanes, tail, team * lanes))
            for loose in range(begin + member, end - (tail - head), team):
                total = combine(
                    how, total, tap(how, x.pointer + (loose + where(loose < head, 0, tail - head)), 1)
                )
        meet(totals + thread_in_block(), total, member, team, 1)
        if thread_in_block() < min(teams, count - first):
            y[first + thread_in_block()] = finish(how, totals[thread_in_block() * team], divisor)

    return kernel


def columns(reducer: Reducer, dtype: np.dtype, lanes: int) -> Callable[..., None]:
    """NHWC: a thread walks down the pixels with one pack of channels, so a warp reads along them.

    The block's second axis is the team, whose members take every so-manyth pixel.
    """
    how, total_type = static(reducer), static(dtypes.computed_as(dtype))
    walk, meet = _walker(reducer, lanes), _tree(reducer, lanes)
    slots = THREADS * lanes

    def kernel(x: Any, y: Any, channels: Any, plane: Any, blocks: Any, part_size: Any, divisor: Any) -> None:
        image, part, band = unravel(block_index(), blocks)
        member, team, width = thread_in_block(1), block_size(1), block_size() * lanes
        channel = band * width + thread_in_block() * lanes
        source = x + ((image * plane + part * part_size) * channels + min(channel, channels - lanes))
        total = walk(
            source, member * channels, min(part_size, plane - part * part_size) * channels, team * channels
        )
        slot = shared(total_type, slots) + (member * width + thread_in_block() * lanes)
        meet(slot, total, member, team, width)
        if member == 0 and channel < channels:
            store(
                y, (image * blocks[0] + part) * channels + channel, finish(how, load(slot, 0, lanes), divisor)
            )

    return kernel
