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
    Axes,
    Geometry,
    Reducer,
    Stream,
    Tiling,
    partial_dtype,
    reducer_of,
)
from gpu_ep.schedules.pool_tiles import Side, best_tile
from gpu_ep.steps import SECTOR_BYTES, THREADS, Divisor, Fixed, Kernel, Launch, Step, ceil_div
from tercet import dtypes
from tercet.primitives import Pool, Window
from tercet.tensor import Shape, Tensor, dense_strides, order_of

# Windows with more taps than these are separated, and otherwise walked in loops.
MAX_OVERLAPPING_TAPS, MAX_UNROLLED_TAPS = 32, 64
# Longer strides and dilations are not compiled in.
MAX_UNROLLED_STEP = 64
# A patch may have this many loads, or those of a few windows, up to a limit.
PATCH_LOADS, PATCH_WINDOWS, MAX_PATCH_LOADS = 32, 3, 96
# The registers that hold a patch's results.
DIRECT_PATCH_REGISTERS, TILED_PATCH_REGISTERS = 32, 12
# Starting a patch costs about as much as this many loads.
PATCH_OVERHEAD = 8
# Odd widths spread a warp's patches over the banks of shared memory.
PATCH_SIDES, TILED_PATCH_WIDTHS = (1, 2, 4, 8), (1, 3, 5, 9)
# Pixels this large leave a tile with more halo than interior.
MAX_TILED_PIXEL_BYTES = 384
# The outputs of a tile get at least one part in this many of the room that its inputs have.
MAX_SHRINKAGE = 4


def schedule(pool: Pool, context: Context) -> list[Step]:
    if pool.is_global and not pool.indices:
        return pool_global.schedule(pool, context)
    return [_windows(each, context) for each in _separated(pool)]


def _separated(pool: Pool) -> list[Pool]:
    """A large window as one pool for each axis, from the innermost out. Every kind composes that way."""
    window = pool.window
    overlaps = any(kernel > stride for kernel, stride in zip(window.kernel, window.strides))
    axes = [axis for axis, kernel in enumerate(window.kernel) if kernel > 1]
    is_small = math.prod(window.kernel) <= (MAX_OVERLAPPING_TAPS if overlaps else MAX_UNROLLED_TAPS)
    if is_small or pool.indices or len(axes) < 2:
        return [pool]
    inner, unit = axes[-1], Window((), (), (), (), ()).with_rank(len(window.kernel))
    first = Window(*(rest[:inner] + values[inner:] for values, rest in zip(window, unit)))
    second = Window(*(values[:inner] + rest[inner:] for values, rest in zip(window, unit)))
    shape = pool.x.shape[: 2 + inner] + pool.y.shape[2 + inner :]
    between = Tensor.empty(shape, partial_dtype(pool), order_of(pool.layout, len(shape)))
    return [replace(pool, window=first, y=between), *_separated(replace(pool, window=second, x=between))]


def _extents(pool: Pool, tensor: Tensor) -> Shape:
    images, channels, *spatial = tensor.shape
    padded = (1,) * (3 - len(spatial)) + tuple(spatial)
    return (images, *padded, channels) if pool.layout == "NHWC" else (images * channels, *padded, 1)


def _edges(pool: Pool, reducer: Reducer) -> Reducer:
    """The reducer with only as much care for the edges as this geometry needs."""
    crosses = misses = overhangs = False
    for size, outputs, kernel, stride, dilation, before, after in zip(
        pool.x.shape[2:], pool.y.shape[2:], *pool.window
    ):
        last, reach = (outputs - 1) * stride - before, (kernel - 1) * dilation
        leaves = before > 0 or last + reach >= size
        crosses |= leaves
        overhangs |= last + reach >= size + after
        # The nearest element to a tap in the padding may not be in the tap's window.
        misses |= leaves and (dilation > 1 or before > reach or last >= size)
    counted = pool.kind == "average" and (overhangs if pool.count_padding else crosses)
    return replace(reducer, masked=misses if pool.kind == "max" else crosses, counted=counted)


def _loads(window: Window, patch: Shape) -> int:
    return math.prod(
        len({output * stride + tap * dilation for output in range(side) for tap in range(kernel)})
        for side, kernel, stride, dilation in zip(patch, *window[:3])
    )


def _patch(pool: Pool, widths: Shape, outputs: int) -> Shape:
    """The patch with the fewest loads for each output. It depends on the window, and not on any extent."""
    window, rank = pool.window.with_rank(3), len(pool.window.kernel)
    limit = min(max(PATCH_LOADS, PATCH_WINDOWS * math.prod(window.kernel)), MAX_PATCH_LOADS)
    depths = PATCH_SIDES if window.kernel[0] > window.strides[0] else (1,)
    patches = itertools.product(depths, PATCH_SIDES if rank > 1 else (1,), widths)
    loads = {patch: _loads(window, patch) for patch in patches if math.prod(patch) <= max(outputs, 1)}
    affordable = (patch for patch in loads if loads[patch] <= limit)
    return min(affordable, key=lambda patch: ((loads[patch] + PATCH_OVERHEAD) / math.prod(patch), patch[-1]))


class _Problem:
    """A pool on the five axes of its kernels."""

    def __init__(self, pool: Pool) -> None:
        reducer, self.pool = reducer_of(pool)
        self.inputs, self.outputs = _extents(pool, pool.x), _extents(pool, pool.y)
        self.window = Window(*((*values, values[0]) for values in pool.window.with_rank(4)))
        self.is_unrolled = (
            math.prod(self.window.kernel) <= MAX_UNROLLED_TAPS
            and max(self.window.strides + self.window.dilations) <= MAX_UNROLLED_STEP
        )
        # A loop starts from a result that no tap has, which is what a mask deals with.
        self.reducer = _edges(pool, reducer) if self.is_unrolled else replace(reducer, masked=True)
        missing = 5 - pool.x.rank
        self._is_unit = (False, *(axis < missing for axis in range(3)), pool.layout != "NHWC")

    def axes(self, values: Shape, kind: type = int) -> Axes:
        """An argument in which the axes that the tensors lack are compiled in."""
        return tuple(Fixed(value) if is_unit else kind(value) for value, is_unit in zip(values, self._is_unit))

    def spatial(self, values: Shape, kind: type = int) -> Axes:
        return (Fixed(values[0]), *self.axes(values, kind)[1:-1], Fixed(values[-1]))

    def strides(self, values: Shape) -> Axes:
        """The innermost stride is compiled in. No coordinate moves along an axis that the tensors lack."""
        inner = 3 if self._is_unit[-1] else 4
        return (*values[:inner], *(Fixed(1),) * (5 - inner))

    def geometry(self) -> Geometry:
        pool, window, inputs = self.pool, self.window, self.inputs
        begin, end = (0,) * 5, inputs
        if pool.count_padding:
            begin = tuple(-pad for pad in window.pads_begin)
            end = tuple(size + pad for size, pad in zip(inputs, window.pads_end))
        return Geometry(
            self.axes(inputs),
            self.axes(self.outputs),
            self.spatial(window.kernel, Fixed if self.is_unrolled else int),
            self.spatial(window.strides, Fixed if self.is_unrolled else int),
            self.spatial(window.dilations, Fixed if self.is_unrolled else Divisor),
            self.spatial(window.pads_begin),
            self.axes(begin),
            self.axes(end),
            self.strides(dense_strides(inputs, (0, 1, 2, 3, 4))),
            self.strides(dense_strides(self.outputs, (0, 1, 2, 3, 4))),
            dense_strides(inputs, (0, 4, 3, 2, 1) if pool.column_major else (0, 4, 1, 2, 3)),
        )


def _windows(pool: Pool, context: Context) -> Launch:
    problem = _Problem(pool)
    pixel_bytes = problem.inputs[-1] * pool.x.dtype.itemsize
    starts = [problem.inputs[-1] * pool.y.dtype.itemsize, *(t.byte_offset for t in (pool.x, *pool.writes()))]
    fills_sectors = not any(start % SECTOR_BYTES for start in (pixel_bytes, *starts))
    if fills_sectors or pixel_bytes > MAX_TILED_PIXEL_BYTES:
        return _direct(problem, context)
    return _tiled(problem, context) or _direct(problem, context)


def _direct(problem: _Problem, context: Context) -> Launch:
    pool, reducer = problem.pool, problem.reducer
    lanes = widest_pack([pool.x, *pool.writes()], problem.inputs[-1])
    patch = None
    if problem.is_unrolled:
        registers = ceil_div(lanes, 2) if reducer.half else lanes * (1 + reducer.indexed)
        registers *= 2 if pool.x.dtype == dtypes.FLOAT64 else 1
        patch = _patch(pool, PATCH_SIDES, min(DIRECT_PATCH_REGISTERS // registers, max(PATCH_SIDES)))
        if pool.y.size < lanes * math.prod(patch) * THREADS * context.sm_count:
            patch = (1, 1, 1)
    patches = tuple(map(ceil_div, problem.outputs, (1, *(patch or (1, 1, 1)), lanes)))
    kernel, count = Kernel.of("pool", "direct", reducer=reducer, patch=patch, lanes=lanes), math.prod(patches)
    targets, divisors = tuple(pool.writes()), problem.axes(patches, Divisor)[1:]
    return Launch.over(count, kernel, pool.x, targets, problem.geometry(), divisors, count)


def _tiled(problem: _Problem, context: Context) -> Launch | None:
    """None if not even one patch fits in shared memory."""
    pool, window = problem.pool, problem.window
    x_size, y_sizes = pool.x.dtype.itemsize, [tensor.dtype.itemsize for tensor in pool.writes()]
    patch = _patch(pool, TILED_PATCH_WIDTHS, TILED_PATCH_REGISTERS) if problem.is_unrolled else None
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
        tuple(int(axis <= cut) for axis in range(5)),
        problem.axes(tiles, Divisor)[1:],
        problem.axes(patches, Divisor)[1:],
        math.prod(patches[1:]),
    )
    boxes = [box._replace(pitches=problem.strides(box.pitches)) for box in (x.box(*choice, x_size), y.box(*choice, max(y_sizes)))]
    kernel = Kernel.of(
        "pool", "tiled", reducer=problem.reducer, patch=patch, x_dtype=pool.x.dtype, y_dtype=pool.y.dtype, slots=slots
    )
    streams = (Stream.of(pool.x), Stream.of(pool.y), pool.indices and Stream.of(pool.indices))
    return Launch(kernel, (math.prod(tiles),), (TILE_THREADS,), (*streams, problem.geometry(), tiling, *boxes))
