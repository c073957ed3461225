"""RoiAlign and GridSample."""

import math

import numpy as np

from cpu_ep import target
from cpu_ep.launch import STATUS, Kernel, Launch, Scratch
from cpu_ep.schedules.context import Context, ceil_div
from tercet.dtypes import INT32, INT64, computed_as
from tercet.primitives import GridSample, RoiAlign
from tercet.tensor import Tensor

# A block's taps stay in L1.
BLOCK_TAPS = 1024
# Enough channels to pay for working the taps out again.
CHANNEL_GROUP = 32
_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}


def schedule_grid_sample(sample: GridSample, context: Context) -> list[Launch]:
    x, y = sample.x, sample.y
    (images, channels, *sizes), pixels = x.shape, math.prod(y.shape[2:])
    dtype, coordinate_type = computed_as(x.dtype), computed_as(sample.grid.dtype)
    channels_last = sample.layout == "NHWC" and channels > 1
    # Reflection forms numbers up to twice an extent.
    offset_type = INT32 if math.prod(sizes) * (channels if channels_last else 1) < 2**29 else INT64
    taps = _TAPS[sample.mode] ** len(sizes)
    block = max(BLOCK_TAPS // max(taps, 4), 32)
    count = ceil_div(pixels, ceil_div(pixels, block))
    lanes = target.lanes_within(count, coordinate_type)
    channel_lanes = target.lanes_within(channels, dtype, 4) if channels_last else 1
    kernel = Kernel.of(
        "grid_sample.grid_sample",
        mode=sample.mode,
        padding=sample.padding,
        align_corners=sample.align_corners,
        rank=len(sizes),
        channels_last=channels_last,
        in_pairs=not channels_last and min(taps, math.prod(sizes)) > 1,
        types=(dtype, coordinate_type, offset_type),
        lanes=lanes,
        channel_lanes=channel_lanes,
        block=block,
    )
    group = channels if channels_last else CHANNEL_GROUP
    arguments = {
        "x": x,
        "grid": sample.grid,
        "y": y,
        "sizes": tuple(sizes),
        "counts": (channels, math.prod(sizes), pixels, count, group),
        "zeros": Tensor.constant(np.zeros(channel_lanes, x.dtype)),
        "offsets": Scratch(offset_type, taps * block),
        "is_read": Scratch(offset_type, taps * block),
        "weights": Scratch(dtype, taps * block),
        "pairs": Scratch(offset_type, taps * block),
    }
    items = images * ceil_div(channels, group) * ceil_div(pixels, count)
    return [Launch(kernel, arguments, items, images * pixels * taps * (2 + channels / min(channel_lanes, 8)))]


def schedule_roi_align(align: RoiAlign, context: Context) -> list[Launch]:
    x, y = align.x, align.y
    (images, channels, height, width), boxes = x.shape, y.shape[0]
    dtype, channels_last = computed_as(x.dtype), align.layout == "NHWC"
    lanes = (
        target.lanes_within(channels, dtype, 8)
        if channels_last
        else min(target.lanes_within(channels, dtype), 8)
    )
    axes, tables = [], []
    for size, step, bins in zip((height, width), x.strides[2:], y.shape[2:]):
        # Adaptive samples are over half a pixel apart, unless a bin has only one.
        capacity = 2 * (align.sampling_ratio * bins or 2 * (size + 2) + bins)
        axes.append((size, step, bins, capacity))
        tables.append((Scratch(INT64, 2 * bins), Scratch(INT64, capacity), Scratch(dtype, capacity)))
    group = channels if channels_last else CHANNEL_GROUP
    kernel = Kernel.of(
        "roi_align.roi_align",
        averages=align.mode == "avg",
        half_pixel=align.half_pixel,
        dtype=dtype,
        channels_last=channels_last,
        lanes=lanes,
    )
    arguments = {
        "x": x,
        "rois": align.rois,
        "batch": align.batch,
        "y": y,
        "counts": (images, channels, boxes, group),
        "axes": tuple(axes),
        "scale": float(align.spatial_scale),
        "ratio": align.sampling_ratio,
        "rows": tables[0],
        "columns": tables[1],
        "status": STATUS,
    }
    return [
        Launch(kernel, arguments, boxes * ceil_div(channels, group), y.size * (2 if channels_last else 10))
    ]
