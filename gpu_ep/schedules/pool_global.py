"""Global pools: teams of threads along each plane or down the channels, in two stages if outputs are few."""

import math
from dataclasses import replace

from gpu_ep.schedules.context import Context, widest_pack
from gpu_ep.schedules.pool_arguments import (
    BATCH,
    STAGED_BYTES,
    TILE_THREADS,
    Stream,
    partial_dtype,
    reducer_of,
)
from gpu_ep.steps import SECTOR_BYTES, THREADS, VECTOR_BYTES, WARP, Divisor, Kernel, Launch, Step, ceil_div
from tercet.primitives import Pool
from tercet.tensor import Tensor

# About what it takes to keep an SM's share of the memory bus busy.
THREADS_PER_SM = 1024
# A thread has at least this many loads, to pay for its place in the tree.
MIN_LOADS = BATCH
# And at most this many, which bounds the rounding error of its sum.
MAX_LOADS = 256
# A second launch is not worth it until a thread would have this many.
SPLIT_LOADS = 16
# In NCHW a warp's teams read apart from one another, so each should take whole lines.
STREAMING_LOADS = 8
# Above this size, the sectors at the ends of a plane hardly count, and whole warps read it.
MAX_STAGED_PLANE_BYTES = 4096
LINE_BYTES = 128


def schedule(pool: Pool, context: Context) -> list[Step]:
    images, channels, *extents = pool.x.shape
    plane = math.prod(extents)
    shape = (images, plane, channels) if pool.layout == "NHWC" else (images * channels, plane, 1)
    return _stages(replace(pool, x=pool.x.view(shape, (shape[1] * shape[2], shape[2], 1))), plane, context)


def _power_of_two(limit: int) -> int:
    """The largest that is at most `limit`, or 1."""
    return 1 << max(limit, 1).bit_length() - 1


def _stages(pool: Pool, divisor: int, context: Context) -> list[Step]:
    """Here x is [images, pixels, channels], and so is what one stage leaves for the next."""
    images, plane, channels = pool.x.shape
    size, wanted = pool.x.dtype.itemsize, context.sm_count * THREADS_PER_SM
    # A few pixels side by side make whole sectors out of odd channels. The next stage adds them up.
    fold = SECTOR_BYTES // math.gcd(SECTOR_BYTES, channels * size)
    if channels == 1 or plane % fold or plane < fold * THREADS or pool.x.byte_offset % VECTOR_BYTES:
        fold = 1
    plane, channels = plane // fold, channels * fold
    x = pool.x.view((images, plane, channels), (plane * channels, channels, 1))
    if channels == 1:
        lanes, packs = VECTOR_BYTES // size, 1
        loads = ceil_div(plane, lanes)
        team = min(_power_of_two(max(loads // STREAMING_LOADS, min(loads, wanted // images))), THREADS)
    else:
        lanes = widest_pack([x] if fold > 1 else [x, pool.y], channels)
        packs, loads = channels // lanes, plane
        widest_team = _power_of_two(THREADS // min(packs, max(LINE_BYTES // (lanes * size), WARP // 4)))
        team = max(ceil_div(wanted, images * packs), ceil_div(THREADS, packs), ceil_div(loads, MAX_LOADS))
        team = min(_power_of_two(team), _power_of_two(loads // MIN_LOADS), widest_team)
    each = ceil_div(loads, team)
    parts = min(wanted // (images * packs * team), each // MIN_LOADS) if each > SPLIT_LOADS else 1
    parts = max(parts, ceil_div(each, MAX_LOADS))
    # Parts start on sectors if the plane does.
    part_size = ceil_div(plane, parts * SECTOR_BYTES) * SECTOR_BYTES
    parts = ceil_div(plane, part_size)

    is_last = parts * fold == 1
    y = pool.y if is_last else Tensor.empty((images, parts * fold, channels // fold), partial_dtype(pool))
    stage, scale = (
        replace(pool, x=x, y=y, epilogue=pool.epilogue if is_last else None),
        divisor if is_last else 1,
    )
    if channels == 1:
        launch = _rows(stage, parts, part_size, team, scale, images * team < wanted)
    else:
        launch = _columns(stage, parts, part_size, team, lanes, scale)
    return [launch] if is_last else [launch, *_stages(replace(pool, x=y, prologue=None), divisor, context)]


def _rows(pool: Pool, parts: int, part_size: int, team: int, divisor: int, is_scarce: bool) -> Launch:
    reducer, pool = reducer_of(pool)
    x, (images, plane, _) = pool.x, pool.x.shape
    plane_bytes, lanes, threads = plane * x.dtype.itemsize, VECTOR_BYTES // x.dtype.itemsize, THREADS
    is_aligned = plane_bytes % SECTOR_BYTES == x.byte_offset % SECTOR_BYTES == 0
    staged = not is_aligned and parts == 1 and plane_bytes <= MAX_STAGED_PLANE_BYTES
    if staged:
        teams = _power_of_two((STAGED_BYTES - 2 * VECTOR_BYTES) // plane_bytes)
        lanes, threads = 1, TILE_THREADS
        team = max(threads // teams, min(team, WARP) if is_scarce else 1)
    else:
        team = max(team, min(_power_of_two(plane_bytes), LINE_BYTES) // VECTOR_BYTES)
    kernel = Kernel.of("pool_global", "rows", reducer=reducer, dtype=x.dtype, lanes=lanes, staged=staged)
    arguments = (
        Stream.of(x),
        pool.y,
        images * parts,
        plane,
        Divisor(parts),
        part_size,
        Divisor(team),
        divisor,
    )
    return Launch(kernel, (ceil_div(images * parts * team, threads),), (threads,), arguments)


def _columns(pool: Pool, parts: int, part_size: int, team: int, lanes: int, divisor: int) -> Launch:
    reducer, pool = reducer_of(pool)
    images, plane, channels = pool.x.shape
    width = min(channels // lanes, THREADS // team)
    bands = ceil_div(channels // lanes, width)
    kernel = Kernel.of("pool_global", "columns", reducer=reducer, dtype=pool.x.dtype, lanes=lanes)
    arguments = (pool.x, pool.y, channels, plane, (Divisor(parts), Divisor(bands)), part_size, divisor)
    return Launch(kernel, (images * parts * bands,), (width, team), arguments)
