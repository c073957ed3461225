"""Pooling: one kernel for each layout, and others for whole planes."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from cpu_ep import target
from cpu_ep.launch import Kernel, Launch, Scratch
from cpu_ep.schedules import elementwise
from cpu_ep.schedules.context import Context, ceil_div
from cpu_ep.schedules.windows import WindowAxis, axes_of, pixel_steps
from tercet.dtypes import INT32, INT64, computed_as
from tercet.formula import Formula, Term, apply, where
from tercet.primitives import Map, Pool
from tercet.tensor import Tensor

# Output columns in one item. Their scratch stays in L1.
SEGMENT_PIXELS = 64
SEGMENT_ELEMENTS = 1024
BAND_ELEMENTS = 2048
# Past this much scratch for one line, windows are read straight from the input.
MAX_LINE_ELEMENTS = 1 << 16
MAX_UNROLLED_TAPS = 7
# Planes up to this wide and this large are pooled as flat runs.
FLAT_WIDTH, FLAT_PLANE = 64, 16384
FEW_CHANNELS = 8
# How much of a plane one item of a global pool reduces.
PART_ELEMENTS = 16384
PART_PIXELS = 128


def schedule(pool: Pool, context: Context) -> list[Launch]:
    if pool.is_global and pool.indices is None:
        return _global(pool)
    if pool.indices is not None and pool.column_major:
        row_major = Tensor.empty(pool.y.shape, INT64, pool.y.order).view(pool.y.shape, pool.y.strides)
        launches = schedule(replace(pool, indices=row_major, column_major=False), context)
        return launches + elementwise.schedule(_to_column_major(pool, row_major, pool.indices))
    axes, outputs = axes_of(pool.window, pool.x, pool.y, pool.count_padding)
    images, channels = pool.x.shape[:2]
    if pool.layout == "NHWC" and channels > 1:
        return [
            _few_channels(pool, axes, outputs, images, channels)
            or _channels_last(pool, axes, outputs, images, channels)
        ]
    # Planes are images of one channel, so the last kernel can do what the others cannot.
    return [
        _flat(pool, axes, outputs, images * channels)
        or _channels_first(pool, axes, outputs, images * channels)
        or _channels_last(pool, axes, outputs, images * channels, 1)
    ]


def _arithmetic(pool: Pool) -> dict[str, Any]:
    return {"kind": pool.kind, "p": pool.p, "dtype": computed_as(pool.x.dtype)}


def _position_type(pool: Pool) -> np.dtype:
    return INT32 if math.prod(pool.x.shape[2:]) < 2**31 - 1 else INT64


def _cycles(pool: Pool, lanes: int) -> float:
    taps = math.prod(min(k, size) for k, size in zip(pool.window.kernel, pool.x.shape[2:]))
    return (
        pool.y.size
        * (taps + 4)
        * (3 if pool.indices else 1)
        / min(lanes, target.register_lanes(pool.x.dtype))
    )


def _channels_last(
    pool: Pool, axes: tuple[WindowAxis, ...], outputs: tuple, images: int, channels: int
) -> Launch:
    dtype, width = computed_as(pool.x.dtype), axes[2]
    parts = ceil_div(outputs[2], SEGMENT_PIXELS)
    arguments = {
        "x": pool.x,
        "y": pool.y,
        "channels": channels,
        "axes": axes,
        "outputs": outputs,
        "parts": parts,
    }
    if pool.indices is not None:
        lanes = min(target.lanes_within(channels, dtype, 2), 2 * target.register_lanes(INT32))
        kernel = Kernel.of(
            "pool_channels_last.max_with_indices",
            dtype=dtype,
            position_type=_position_type(pool),
            lanes=lanes,
        )
        arguments |= {"indices": pool.indices, "steps": pixel_steps(axes)}
    else:
        lanes = target.lanes_within(channels, dtype, 4)
        lines = axes[0].kernel * axes[1].kernel
        # Parts start on multiples of 16, so one can be that much longer than the rest.
        scratch = min(width.reach(SEGMENT_PIXELS + 16), width.size) * lanes
        separable = (
            lines * width.stride + width.kernel + 2 < lines * width.kernel and scratch <= MAX_LINE_ELEMENTS
        )
        kernel = Kernel.of(
            "pool_channels_last.windows", **_arithmetic(pool), lanes=lanes, separable=separable
        )
        arguments |= {"steps": pixel_steps(axes, channels), "reduced": Scratch(dtype, scratch * separable)}
    return Launch(kernel, arguments, images * outputs[0] * outputs[1] * parts, _cycles(pool, lanes))


def _few_channels(
    pool: Pool, axes: tuple[WindowAxis, ...], outputs: tuple, images: int, channels: int
) -> Launch | None:
    """At stride 1 a line of pixels is a line of numbers, with taps `channels` times as far apart."""
    size, kernel, stride, dilation, pad, counted_end = axes[2]
    if stride > 1 or pool.indices or channels >= FEW_CHANNELS:
        return None
    width = WindowAxis(
        size * channels, kernel, 1, dilation * channels, pad * channels, counted_end * channels
    )
    return _channels_first(pool, (*axes[:2], width), (*outputs[:2], outputs[2] * channels), images)


def _flat(pool: Pool, axes: tuple[WindowAxis, ...], outputs: tuple, planes: int) -> Launch | None:
    sizes, plane = tuple(axis.size for axis in axes), math.prod(outputs)
    steps = [math.prod(sizes[i + 1 :]) for i in range(3)]
    margin = max((axis.kernel - 1) * axis.dilation * step for axis, step in zip(axes, steps))
    keeps_size = sizes == outputs and all(axis.stride == 1 for axis in axes)
    if pool.indices or not keeps_size or sizes[2] > FLAT_WIDTH or max(plane, margin) > FLAT_PLANE:
        return None
    dtype, group = computed_as(pool.x.dtype), min(ceil_div(BAND_ELEMENTS, plane), planes)
    count, lanes = group * plane, target.lanes_within(group * plane, np.promote_types(dtype, np.float32), 4)
    positions = np.indices((group, *sizes), np.uint32)[1:]
    divisors = np.ones(positions.shape[1:], np.int64)
    for axis, position in zip(axes, positions):
        taps = np.arange(axis.size)[:, None] + np.arange(axis.kernel) * axis.dilation - axis.pad
        divisors *= ((taps >= 0) & (taps < axis.size) | pool.count_padding).sum(axis=1)[position]
    margin = ceil_div(margin, lanes) * lanes
    pitch = ceil_div(count, lanes) * lanes + margin
    arguments = {
        "x": pool.x,
        "y": pool.y,
        "sizes": (pool.x.size, count, margin, pitch),
        "axes": tuple((a.size, a.kernel, a.dilation, a.pad, step) for a, step in zip(axes, steps)),
        "positions": Tensor.constant(positions),
        "divisors": Tensor.constant(np.maximum(divisors, 1).astype(dtype)),
        "room": Scratch(dtype, margin + 2 * pitch),
    }
    kernel = Kernel.of("pool_flat.windows", **_arithmetic(pool), lanes=lanes)
    return Launch(kernel, arguments, ceil_div(planes, group), _cycles(pool, lanes))


def _channels_first(pool: Pool, axes: tuple[WindowAxis, ...], outputs: tuple, planes: int) -> Launch | None:
    dtype, position_type, (depth, height, width) = computed_as(pool.x.dtype), _position_type(pool), axes
    segments = ceil_div(outputs[2], ceil_div(SEGMENT_ELEMENTS, width.stride))
    segment = ceil_div(outputs[2], segments)
    reach = width.reach(segment)
    origins = (-width.pad, (outputs[2] - segment) * width.stride - width.pad)
    shortest = min(min(origin + reach, width.size) - max(origin, 0) for origin in origins)
    if shortest <= 0 or reach > MAX_LINE_ELEMENTS:
        return None
    widest = position_type if pool.indices else dtype
    lanes_in, lanes_out = (
        target.lanes_within(n, widest, 1 if pool.indices else 2) for n in (shortest, segment)
    )
    pitch = ceil_div(reach, lanes_in) * lanes_in
    band, lines = ceil_div(BAND_ELEMENTS, pitch), planes * outputs[0] * outputs[1]
    window = (
        height.kernel if depth.kernel == 1 and height.kernel <= MAX_UNROLLED_TAPS else 0,
        width.kernel if width.kernel <= MAX_UNROLLED_TAPS else 0,
        width.stride if width.stride <= 4 else 0,
    )
    kernel = Kernel.of(
        "pool_channels_first.windows",
        **_arithmetic(pool),
        position_type=position_type,
        with_indices=pool.indices is not None,
        window=window,
        lanes_in=lanes_in,
        lanes_out=lanes_out,
    )
    arguments = {
        "x": pool.x,
        "y": pool.y,
        "indices": pool.indices or Scratch(INT64, 0),
        "axes": axes,
        "outputs": outputs,
        "steps": pixel_steps(axes),
        "tiling": (lines, segment, band, reach, pitch),
        "values": Scratch(dtype, band * pitch),
        "places": Scratch(position_type, band * pitch),
        "divisors": Scratch(dtype, segment),
        "notes": Scratch(INT64, 2 * band),
    }
    return Launch(
        kernel, arguments, ceil_div(outputs[2], segment) * lines, _cycles(pool, lanes_out) + 20 * lines
    )


def _to_column_major(pool: Pool, row_major: Tensor, y: Tensor) -> Map:
    extents = [Tensor.constant(np.array(extent, INT64)).broadcast_to(y.shape) for extent in pool.x.shape[2:]]

    def reorder(index: Term, *sizes: Term) -> Term:
        rest, digits = index, []
        for size in reversed(sizes):
            digits.append((apply("mod", rest, size), size))
            rest = rest / size
        for digit, size in digits:
            rest = rest * size + digit
        return where(index < 0, index, rest)

    return Map(pool.node, Formula.of(reorder, [INT64] * (1 + len(extents))), (row_major, *extents), y)


def _global(pool: Pool) -> list[Launch]:
    images, channels = pool.x.shape[:2]
    length = divisor = math.prod(pool.x.shape[2:])
    if pool.layout == "NCHW" or channels == 1:
        images, channels = images * channels, 1
    source, launches = pool.x, []
    while source is not pool.y:
        parts = ceil_div(length, PART_ELEMENTS if channels == 1 else PART_PIXELS)
        result = pool.y if parts == 1 else Tensor.empty((images, parts, channels), computed_as(source.dtype))
        arguments = {"x": source, "y": result, "length": length, "parts": parts, "divisor": divisor}
        if channels == 1:
            factory, items = "channels_first", images * parts
            lanes = target.lanes_within(length, source.dtype, 4 if length >= 256 else 1)
        else:
            factory, lanes = "channels_last", target.lanes_within(channels, source.dtype, 8)
            items = images * parts * ceil_div(channels, lanes)
            arguments["channels"] = channels
        stage = {"is_first": source is pool.x, "is_last": parts == 1}
        kernel = Kernel.of(f"pool_global.{factory}", **_arithmetic(pool), **stage, lanes=lanes)
        launches.append(Launch(kernel, arguments, items, source.size / min(lanes, 6) + 10 * items))
        source, length = result, parts
    return launches
