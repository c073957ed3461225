"""RoiAlign: one bin and a few channels for each thread."""

from typing import NamedTuple

import numpy as np

from gpu_ep.schedules.context import Context, widest_pack
from gpu_ep.steps import SECTOR_BYTES, THREADS, Divisor, Fixed, Kernel, Launch, Step, ceil_div
from tercet import dtypes
from tercet.primitives import RoiAlign

# A thread takes a whole pixel of up to this many channels.
FEW_CHANNELS = 4
# Planes for each thread in NCHW: the larger number if the GPU is full even so.
FEW_PLANES, MANY_PLANES, BLOCKS_PER_SM = 4, 8, 4
# Sampling ratios up to this are compiled in, which puts all the loads of a bin in flight at once.
UNROLLED_RATIO = 2


class Image(NamedTuple):
    count: int  # type: ignore[assignment]
    channels: int
    height: int
    width: int
    # The strides of these four.
    size: int
    channel_step: int | Fixed
    row_step: int
    column_step: int | Fixed


class Work(NamedTuple):
    items: int
    # Threads for each bin.
    groups: Divisor
    bins: tuple[Divisor, Divisor]


class Sampling(NamedTuple):
    scale: np.generic
    ratio: int | Fixed
    limit: Fixed = Fixed(RoiAlign.MAX_SAMPLES)


def schedule(primitive: RoiAlign, context: Context) -> list[Step]:
    x, y = primitive.x, primitive.y
    boxes, channels, height, width = y.shape
    size, channel_step, row_step, column_step = x.strides
    if primitive.layout == "NHWC":
        order, lanes = "packs", widest_pack((x, y), channels)
        if lanes < channels <= FEW_CHANNELS:
            order, lanes = "pixels", channels
        image = Image(x.shape[0], channels, x.shape[2], x.shape[3], size, Fixed(1), row_step, column_step)
    else:
        order, lanes = "planes", _planes_per_thread(primitive, context)
        image = Image(x.shape[0], channels, x.shape[2], x.shape[3], size, channel_step, row_step, Fixed(1))
    groups, ratio = ceil_div(channels, lanes), primitive.sampling_ratio
    work = Work(boxes * groups * height * width, Divisor(groups), (Divisor(height), Divisor(width)))
    scale = dtypes.computed_as(x.dtype).type(primitive.spatial_scale)
    sampling = Sampling(scale, Fixed(ratio) if ratio <= UNROLLED_RATIO else ratio)
    structure = {"averages": primitive.mode == "avg", "half_pixel": primitive.half_pixel, "dtype": x.dtype}
    kernel = Kernel.of("roi_align", "align", order=order, lanes=lanes, **structure)
    tensors = (x, primitive.rois, primitive.batch, y, context.status(primitive))
    return [Launch.over(work.items, kernel, *tensors, image, work, sampling)]


def _planes_per_thread(primitive: RoiAlign, context: Context) -> int:
    y = primitive.y
    _, channels, height, width = y.shape
    fills_gpu = y.size >= MANY_PLANES * THREADS * BLOCKS_PER_SM * context.sm_count
    # From one of a thread's planes to the next, y should move by whole sectors.
    is_aligned = channels * height * width * y.dtype.itemsize % (MANY_PLANES * SECTOR_BYTES) == 0
    return (
        MANY_PLANES if fills_gpu and is_aligned and channels % MANY_PLANES == 0 else min(channels, FEW_PLANES)
    )
