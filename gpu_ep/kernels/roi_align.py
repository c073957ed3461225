"""RoiAlign. A thread reduces one bin for several channels, which share its sample positions and weights."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_ep.kernels.intrinsics import (
    barrier,
    block_index,
    cast,
    device_function,
    full,
    index,
    inside,
    load,
    report_bad_index,
    rounded_product,
    shared,
    static,
    store,
    thread_in_block,
    thread_index,
    unravel,
    where,
)
from gpu_ep.kernels.packs import gather, lane_numbers
from gpu_ep.steps import THREADS
from tercet import dtypes


@device_function
def _sample_axis(
    start: Any, bin_size: Any, sample: Any, samples: Any, size: Any
) -> tuple[Any, Any, Any, Any]:
    """The pixels on either side of a sample, the second one's weight, and whether the sample counts."""
    position = start + (sample + 0.5) * bin_size / samples
    clamped = min(max(position, 0), size - 1)
    pixel = min(index(clamped), size - 1)
    return pixel, min(pixel + 1, size - 1), clamped - pixel, (position >= -1) & (position <= size)


def _bin_reducer(averages: bool, half_pixel: bool, real: Any, is_packed: bool, lanes: int) -> Any:
    shift, empty = 0.5 if half_pixel else 0.0, 0.0 if averages else -math.inf

    @device_function
    def measure(low: Any, high: Any, number: Any, bins: Any, sampling: Any) -> tuple[Any, Any, Any, Any]:
        """Along one axis: the bin's start, size and number of samples, and whether the box is valid."""
        start = rounded_product(low, sampling.scale) - shift
        length = rounded_product(high, sampling.scale) - shift - start
        if not half_pixel:
            length = max(length, 1)
        bin_size = length / bins
        adapts = sampling.ratio == 0
        is_valid = math.isfinite(abs(start) + abs(length)) & ~(adapts & (bin_size > sampling.limit))
        samples = where(adapts, index(math.ceil(where(is_valid, max(bin_size, 0), 0))), sampling.ratio)
        # Even a box that is not valid must lead to pixels that exist.
        start = where(is_valid, start + rounded_product(number, bin_size), 0)
        return start, where(is_valid, bin_size, 0), samples, is_valid

    @device_function
    def weigh(x: Any, offsets: Any, weight: Any) -> Any:
        return (load(x, offsets, lanes) if is_packed else gather(x, offsets)) * weight

    @device_function
    def reduce_bin(
        x: Any, channels: Any, image: Any, box: Any, row: Any, column: Any, bins: Any, sampling: Any
    ) -> Any:
        top, bin_height, rows, is_tall = measure(box[1], box[3], row, bins[0], sampling)
        left, bin_width, columns, is_wide = measure(box[0], box[2], column, bins[1], sampling)
        total = full(empty, real, lanes)
        for i in range(rows):
            above, below, down, has_row = _sample_axis(top, bin_height, cast(i, real), rows, image.height)
            upper, lower = channels + above * image.row_step, channels + below * image.row_step
            for j in range(columns):
                before, after, along, has_column = _sample_axis(
                    left, bin_width, cast(j, real), columns, image.width
                )
                before, after = before * image.column_step, after * image.column_step
                a, b = (
                    weigh(x, upper + before, (1 - down) * (1 - along)),
                    weigh(x, upper + after, (1 - down) * along),
                )
                c, d = weigh(x, lower + before, down * (1 - along)), weigh(x, lower + after, down * along)
                if averages:
                    total = where(has_row & has_column, total + a + b + c + d, total)
                else:
                    total = max(total, where(has_row & has_column, max(max(a, b), max(c, d)), 0))
        count = cast(rows, real) * columns
        if averages:
            total *= 1 / count
        return where(is_tall & is_wide, where(count > 0, total, 0), math.nan)

    return reduce_bin


def align(averages: bool, half_pixel: bool, dtype: np.dtype, order: str, lanes: int) -> Callable[..., None]:
    """A thread reduces `lanes` channels of one bin. Threads run as y lies, so a warp writes whole lines.

    "packs": channels last, and a thread's are one pack. A warp reads whole pixels.
    "pixels": channels last, and a thread has all of them. The block reorders its results in shared memory.
    "planes": channels first, and threads run along the bins. A thread's channels are `groups` apart, so that
    a warp which passes the end of one plane of y goes on into the next.
    """
    real, is_packed, is_planar = static(dtypes.computed_as(dtype)), order == "packs", order == "planes"
    reduce_bin, room = _bin_reducer(averages, half_pixel, real, is_packed, lanes), THREADS * lanes

    def kernel(
        x: Any, rois: Any, batch: Any, y: Any, status: Any, image: Any, work: Any, sampling: Any
    ) -> None:
        item = min(thread_index(), work.items - 1)
        height, width = work.bins
        if is_planar:
            box, group, row, column = unravel(item, (work.groups, height, width))
        else:
            box, row, column, group = unravel(item, (height, width, work.groups))
        given, corners = batch[box], gather(rois, 4 * box + lane_numbers(4))
        if not inside(given, image.count):
            report_bad_index(status, given)
        source = x + where(inside(given, image.count), index(given), 0) * image.size
        channels = group * lanes if is_packed else group + lane_numbers(lanes) * work.groups
        offsets = min(channels, image.channels - 1) * image.channel_step
        total = reduce_bin(source, offsets, image, corners, row, column, work.bins, sampling)
        if is_packed:
            if thread_index() < work.items:
                store(y, item * lanes, total)
        elif is_planar:
            places = ((box * image.channels + channels) * height + row) * width + column
            for lane in range(lanes):
                if thread_index() < work.items and channels[lane] < image.channels:
                    y[places[lane]] = total[lane]
        else:
            staged = shared(real, room)
            for lane in range(lanes):
                staged[thread_in_block() * lanes + lane] = total[lane]
            barrier()
            for turn in range(lanes):
                number = turn * THREADS + thread_in_block()
                if block_index() * room + number < work.items * lanes:
                    y[block_index() * room + number] = staged[number]

    return kernel
