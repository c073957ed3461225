"""Scatter: order the loops as the updates lie, and divide the work so that no two threads meet."""

import math
from dataclasses import replace
from typing import Any

from cpu_ep import target
from cpu_ep.launch import STATUS, Kernel, Launch
from cpu_ep.schedules import elementwise
from cpu_ep.schedules.context import Axis, Context, ceil_div, loop_nest, padded
from tercet.dtypes import INT64
from tercet.primitives import Gather, IndexedAxis, Scatter
from tercet.tensor import Tensor, order_of

# Threads that write closer together than this fight over cache lines.
MIN_SHARE_BYTES = 128
OWNED_BLOCK_BYTES = 2048
# Every owner reads every index, so more would gain little.
MAX_OWNERS = 8
UNPOOL_CHANNEL_GROUP = 32
MAX_EQUAL_INDICES = 16
# Coordinates and colours.
SHORT_RUN = 4


def schedule(scatter: Scatter, context: Context) -> list[Launch]:
    if scatter.ravelled:
        return _unpool(scatter)
    if scatter.y.dtype.kind == "c":
        y, updates = (t.components().select(t.rank, 0) for t in (scatter.y, scatter.updates))
        axes = tuple(IndexedAxis(extent, 2 * stride) for extent, stride in scatter.axes)
        return [_launch(replace(scatter, y=y, updates=updates, axes=axes), "complex_mul", context)]
    return [_launch(scatter, scatter.reduction, context)]


def _launch(scatter: Scatter, reduction: str, context: Context) -> Launch:
    y, updates, indices = scatter.y, scatter.updates, scatter.indices
    # Loops go as the updates lie, except that those along which updates can meet keep their own order.
    meeting = iter(axis for axis in range(y.rank) if not y.strides[axis])
    order = [axis if y.strides[axis] else next(meeting) for axis in updates.order]
    nest = padded(loop_nest(y.shape, [y.strides, updates.strides, indices.strides], order), 4, 3)
    structure: dict[str, Any] = {
        "reduction": reduction,
        "parts": len(scatter.axes),
        "negative": scatter.negative_indices,
    }
    arguments = {
        "pointers": (y, updates, indices),
        "extents": tuple(axis.extent for axis in nest),
        "strides": tuple(axis.strides for axis in nest),
        "axes": scatter.axes or ((0, 0),),
        "step": indices.strides[-1],
        "status": STATUS,
    }
    itemsize, run = y.dtype.itemsize, nest[-1].extent
    moves_runs = nest[-1].strides == (1, 1, 0)
    axis, parts = _split(scatter, nest, moves_runs, context.threads)
    if not moves_runs:
        # Graph networks repeat each edge's index along its features.
        lanes = min(target.register_lanes(y.dtype), MAX_EQUAL_INDICES)
        may_repeat = nest[-1].strides == (1, 1, 1) and len(scatter.axes) == 1 and run >= lanes
        kernel = Kernel.of("scatter.elements", **structure, lanes=lanes if may_repeat else 1)
        return Launch(kernel, arguments | {"split": (axis, parts)}, parts, 3 * y.size)
    if parts == 1:
        axis, parts = -1, 1 << (min(context.threads, MAX_OWNERS).bit_length() - 1)
    is_short, line = run <= SHORT_RUN, target.CACHE_LINE // itemsize
    lanes = run if is_short else target.lanes_within(run, y.dtype)
    arguments |= {
        "split": (axis, parts),
        "owner_shift": max(OWNED_BLOCK_BYTES // itemsize, run).bit_length() - 1,
    }
    kernel = Kernel.of("scatter.slices", **structure, lanes=lanes, line=line, is_short=is_short)
    return Launch(kernel, arguments, parts, y.size * (2 / lanes + 15 / run))


def _split(scatter: Scatter, nest: list[Axis], moves_runs: bool, threads: int) -> tuple[int, int]:
    """The loop that threads divide, and into how many parts."""
    best = (0, 1)
    for position, axis in enumerate(nest[:-1] if moves_runs and nest[-1].extent < 1024 else nest):
        if axis.strides[0]:
            parts = min(
                axis.extent, axis.extent * axis.strides[0] * scatter.y.dtype.itemsize // MIN_SHARE_BYTES
            )
        else:
            parts = axis.extent if scatter.unique else 1
        # An inner loop is cut no more than it must be, because each part walks all of the outer ones.
        parts = min(parts, threads if position == len(nest) - 1 else 8 * threads)
        if parts > best[1] and best[1] % threads:
            best = (position, parts)
    return best


def _unpool(scatter: Scatter) -> list[Launch]:
    images, channels, *extents = scatter.updates.shape
    pixels, is_channels_last = math.prod(extents), scatter.axes[2].stride > 1
    order = order_of("NHWC" if is_channels_last else "NCHW", scatter.updates.rank)
    strayed = Tensor.empty((1,), INT64)
    maps = [elementwise.zero(strayed)]
    sources = [scatter.updates, scatter.indices.select(scatter.updates.rank, 0)]
    for position, source in enumerate(sources):
        if not source.is_dense(order):
            sources[position] = Tensor.empty(source.shape, source.dtype, order)
            maps.append(elementwise.copy(source, sources[position]))
    y, steps = scatter.y, (channels * pixels, *((1, channels) if is_channels_last else (pixels, 1)))
    sizes = (channels, pixels, scatter.axes[2].extent)
    arguments = {"y": y, "updates": sources[0], "indices": sources[1], "sizes": sizes, "strayed": strayed}
    if is_channels_last:
        maps.append(elementwise.zero(y.whole_buffer()))
        kernel, items = Kernel.of("scatter.unpool_channel_groups"), ceil_div(channels, UNPOOL_CHANNEL_GROUP)
        bet = Launch(kernel, arguments | {"group": UNPOOL_CHANNEL_GROUP}, images * items, 3 * y.size)
    else:
        kernel = Kernel.of("scatter.unpool_planes", dtype=y.dtype, lanes=target.register_lanes(y.dtype))
        bet = Launch(kernel, arguments, images * channels, 3 * y.size)
    strides = (tuple(axis.stride for axis in scatter.axes), steps)
    again = arguments | {"strides": strides, "images": images, "status": STATUS}
    return [
        *(launch for map_ in maps for launch in elementwise.schedule(map_)),
        bet,
        Launch(Kernel.of("scatter.unpool_anywhere"), again, 1, 0),
    ]


def schedule_gather(gather: Gather, context: Context) -> list[Launch]:
    outer, count, inner = gather.y.shape
    lanes = target.lanes_within(inner, gather.y.dtype)
    sizes = (gather.x.shape[1], count, inner)
    arguments = {"x": gather.x, "indices": gather.indices, "y": gather.y, "sizes": sizes, "status": STATUS}
    cycles = outer * count * (4 + 2 * inner / lanes)
    return [Launch(Kernel.of("scatter.gather", lanes=lanes), arguments, outer * count, cycles)]
