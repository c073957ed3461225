"""Pools: packs of channels where those fill sectors, tiles in shared memory elsewhere, and large windows
one axis at a time."""

import itertools
import math
from dataclasses import replace

from gpu_ep.schedules import pool_global
from gpu_ep.schedules.context import Context, widest_pack
from gpu_ep.schedules.pool_arguments import (
    STAGED_BYTES,
    TILE_THREADS,
    Stream,
    Tiling,
    partial_dtype,
)
from gpu_ep.schedules.pool_problem import MAX_UNROLLED_TAPS, Problem
from gpu_ep.schedules.pool_tiles import Side, best_tile
from gpu_ep.steps import (
    SECTOR_BYTES,
    THREADS,
    VECTOR_BYTES,
    WARP,
    Divisor,
    Fixed,
    Kernel,
    Launch,
    Step,
    ceil_div,
)
from tercet import dtypes
from tercet.primitives import Pool, Window
from tercet.tensor import Shape, Tensor, dense_strides, order_of

# Overlapping windows with more taps are separated.
MAX_OVERLAPPING_TAPS = 32
# A thread that works in registers loads at most this many rows, and borrows this many packs.
MAX_PACKED_ROWS, MAX_BORROWED_PACKS = 16, 4
# Rows this long waste little of the sectors at their ends.
LONG_ROW_BYTES = 256
# A patch may have this many loads, or else those of a few windows, up to a limit. A load from global
# memory holds a pack of registers, and windows that do not overlap need only enough to keep the bus busy.
TILED_LOADS, DIRECT_LOADS, DISJOINT_LOADS = 52, 25, 8
PATCH_WINDOWS, MAX_PATCH_LOADS = 3, 80
# Patches take many registers, which small blocks share out with less left over.
DIRECT_THREADS = 128
# The registers that hold a patch's results.
DIRECT_PATCH_REGISTERS, TILED_PATCH_REGISTERS = 32, 24
# Starting a patch costs about as much as this many loads.
PATCH_OVERHEAD = 8
# Odd widths spread a warp's patches over the banks of shared memory.
PATCH_SIDES, TILED_PATCH_WIDTHS = (1, 2, 4, 8), (1, 3, 5, 9)
# Pixels this large leave a tile with more halo than interior.
MAX_TILED_PIXEL_BYTES = 384
# The outputs of a tile get at least one part in this many of the room that its inputs have.
MAX_SHRINKAGE = 4
# A prologue is computed for each tap. Beyond this many steps for each input, a pass of its own costs less.
MAX_PROLOGUE_STEPS = 64


def can_fuse(pool: Pool) -> bool:
    window = _separated(pool)[0].window
    overlap = (
        1
        if pool.is_global
        else math.prod(map(max, window.kernel, window.strides)) / math.prod(window.strides)
    )
    return not pool.prologue or len(pool.prologue.steps) * overlap <= MAX_PROLOGUE_STEPS


def schedule(pool: Pool, context: Context) -> list[Step]:
    if pool.is_global and not pool.indices:
        return pool_global.schedule(pool, context)
    if launch := _packed(pool):
        return [launch]
    return [_windows(each, context) for each in _separated(pool)]


def _overlaps(window: Window) -> bool:
    return any(kernel > stride for kernel, stride in zip(window.kernel, window.strides))


def _separated(pool: Pool) -> list[Pool]:
    """A large window as one pool for each axis, from the innermost out. Every kind composes that way."""
    window = pool.window
    axes = [axis for axis, kernel in enumerate(window.kernel) if kernel > 1]
    is_small = math.prod(window.kernel) <= (MAX_OVERLAPPING_TAPS if _overlaps(window) else MAX_UNROLLED_TAPS)
    if is_small or pool.indices or len(axes) < 2:
        return [pool]
    inner, unit = axes[-1], Window((), (), (), (), ()).with_rank(len(window.kernel))
    first = Window(*(rest[:inner] + values[inner:] for values, rest in zip(window, unit)))
    second = Window(*(values[:inner] + rest[inner:] for values, rest in zip(window, unit)))
    shape = pool.x.shape[: 2 + inner] + pool.y.shape[2 + inner :]
    between = Tensor.empty(shape, partial_dtype(pool), order_of(pool.layout, len(shape)))
    rest = replace(pool, window=second, x=between, prologue=None)
    return [replace(pool, window=first, y=between, epilogue=None), *_separated(rest)]


def _loads(window: Window, patch: Shape) -> int:
    return math.prod(
        len({output * stride + tap * dilation for output in range(side) for tap in range(kernel)})
        for side, kernel, stride, dilation in zip(patch, *window[:3])
    )


def _patch(pool: Pool, widths: Shape, outputs: int, allowance: int) -> Shape:
    """The patch with the fewest loads for each output. It depends on the window, and not on any extent."""
    window, rank = pool.window.with_rank(3), len(pool.window.kernel)
    limit = min(max(allowance, PATCH_WINDOWS * math.prod(window.kernel)), MAX_PATCH_LOADS)
    depths = PATCH_SIDES if window.kernel[0] > window.strides[0] else (1,)
    patches = itertools.product(depths, PATCH_SIDES if rank > 1 else (1,), widths)
    loads = {patch: _loads(window, patch) for patch in patches if math.prod(patch) <= max(outputs, 1)}
    affordable = (patch for patch in loads if loads[patch] <= limit)
    return min(affordable, key=lambda patch: ((loads[patch] + PATCH_OVERHEAD) / math.prod(patch), patch[-1]))


def _windows(pool: Pool, context: Context) -> Launch:
    problem = Problem(pool)
    pixel_bytes = problem.inputs[-1] * pool.x.dtype.itemsize
    starts = [problem.inputs[-1] * pool.y.dtype.itemsize, *(t.byte_offset for t in (pool.x, *pool.writes()))]
    fills_sectors = not any(start % SECTOR_BYTES for start in (pixel_bytes, *starts))
    if fills_sectors or pixel_bytes > MAX_TILED_PIXEL_BYTES:
        return _direct(problem, context)
    return _tiled(problem, context) or _direct(problem, context)


def _packed(pool: Pool) -> Launch | None:
    """For NCHW rows that are whole packs, each of which makes the same number of outputs."""
    x, y, lanes = pool.x, pool.y, VECTOR_BYTES // pool.x.dtype.itemsize
    kernel, stride, dilation, pad, _ = (values[-1] for values in pool.window)
    if pool.layout != "NCHW" or pool.indices or lanes % stride or x.shape[-1] != y.shape[-1] * stride:
        return None
    if x.shape[-1] % lanes or x.offset % lanes or y.offset % (lanes // stride):
        return None
    before, after = ceil_div(pad, lanes), max(ceil_div((kernel - 1) * dilation + 1 - stride - pad, lanes), 0)
    row_bytes, rows = x.shape[-1] * x.dtype.itemsize, math.prod(pool.window.kernel[:-1])
    splits_sectors = math.prod(pool.window.strides[:-1]) > 1 and row_bytes % SECTOR_BYTES
    problem = Problem(pool)
    is_small = (
        rows <= MAX_PACKED_ROWS and kernel <= MAX_UNROLLED_TAPS and before + after <= MAX_BORROWED_PACKS
    )
    if not is_small or (splits_sectors and row_bytes < LONG_ROW_BYTES):
        return None
    across = problem.geometry()._replace(
        **{
            name: tuple(map(Fixed, getattr(problem.window, name)))
            for name in ("kernel", "strides", "dilations")
        },
        pads=(*(Fixed(0),) * 3, Fixed(pad), Fixed(0)),
    )

    def as_pixels(tensor: Tensor) -> Tensor:
        shape = (math.prod(tensor.shape[:2]), x.shape[-1], *tensor.shape[2:-1])
        return tensor.view(shape, dense_strides(shape, order_of("NHWC", len(shape))))

    window = Window(*(values[:-1] for values in pool.window))
    down = Problem(replace(pool, layout="NHWC", window=window, x=as_pixels(x), y=as_pixels(y)))
    if not down.is_unrolled:
        return None
    # An even number, so that a warp's packs are whole sectors.
    writers = (WARP - before - after) & -2
    packs = (*down.outputs[:-1], x.shape[-1] // lanes)
    reducer = replace(problem.reducer, masked=down.reducer.masked)
    structure = Kernel.of(
        "pool_rows", "packed", reducer=reducer, lanes=lanes, stride=stride, before=before, writers=writers
    )
    divisors = down.axes(packs, Divisor)[1:]
    arguments = (problem.pool.x, problem.pool.y, down.geometry(), across, divisors, math.prod(packs))
    return Launch.over(ceil_div(math.prod(packs), writers) * WARP, structure, *arguments)


def _direct(problem: Problem, context: Context) -> Launch:
    pool, reducer = problem.pool, problem.reducer
    lanes = widest_pack([pool.x, *pool.writes()], problem.inputs[-1])
    patch = None
    if problem.is_unrolled:
        registers = ceil_div(lanes, 2) if reducer.half else lanes * (1 + reducer.indexed)
        registers *= 2 if pool.x.dtype == dtypes.FLOAT64 else 1
        outputs = min(DIRECT_PATCH_REGISTERS // registers, max(PATCH_SIDES))
        patch = _patch(pool, PATCH_SIDES, outputs, DIRECT_LOADS if _overlaps(pool.window) else DISJOINT_LOADS)
        if pool.y.size < lanes * math.prod(patch) * THREADS * context.sm_count:
            patch = (1, 1, 1)
    patches = tuple(map(ceil_div, problem.outputs, (1, *(patch or (1, 1, 1)), lanes)))
    kernel, count = Kernel.of("pool", "direct", reducer=reducer, patch=patch, lanes=lanes), math.prod(patches)
    targets, divisors = tuple(pool.writes()), problem.axes(patches, Divisor)[1:]
    arguments = (pool.x, targets, problem.geometry(), divisors, count)
    return Launch(kernel, (ceil_div(count, DIRECT_THREADS),), (DIRECT_THREADS,), arguments)


def _tiled(problem: Problem, context: Context) -> Launch | None:
    """None if not even one patch fits in shared memory."""
    pool, window = problem.pool, problem.window
    x_size, y_sizes = pool.x.dtype.itemsize, [tensor.dtype.itemsize for tensor in pool.writes()]
    patch = (
        _patch(pool, TILED_PATCH_WIDTHS, TILED_PATCH_REGISTERS, TILED_LOADS) if problem.is_unrolled else None
    )
    steps = (1, *(patch or (1, 1, 1)), 1)
    loads = _loads(window, steps) if patch else math.prod(window.kernel)
    slots = STAGED_BYTES // max(x_size * min(math.prod(window.strides), MAX_SHRINKAGE), sum(y_sizes))
    reaches = tuple((kernel - 1) * dilation + 1 for kernel, dilation in zip(window.kernel, window.dilations))
    x = Side(problem.inputs, window.strides, reaches, x_size, STAGED_BYTES // x_size)
    y = Side(problem.outputs, (1,) * 5, (1,) * 5, y_sizes[0], slots)
    if not (choice := best_tile(x, y, steps, loads, context.sm_count)):
        return None
    tile, cut = choice
    tiles, patches = tuple(map(ceil_div, problem.outputs, tile)), tuple(map(ceil_div, tile, steps))
    tiling = Tiling(
        problem.axes(tile),
        (*problem.axes(tiles, Divisor)[1 : cut + 1], *(Fixed(1),) * (4 - cut)),
        problem.axes(patches, Divisor)[1:],
        math.prod(patches[1:]),
    )
    boxes = [
        box._replace(pitches=problem.strides(box.pitches))
        for box in (x.box(*choice, x_size), y.box(*choice, max(y_sizes)))
    ]
    kernel = Kernel.of(
        "pool",
        "tiled",
        reducer=problem.reducer,
        patch=patch,
        x_dtype=pool.x.dtype,
        y_dtype=pool.y.dtype,
        slots=slots,
        cut=cut,
    )
    streams = (Stream.of(pool.x), Stream.of(pool.y), pool.indices and Stream.of(pool.indices))
    return Launch(
        kernel, (math.prod(tiles),), (TILE_THREADS,), (*streams, problem.geometry(), tiling, *boxes)
    )
