"""RoiAlign. A bin's taps are the product of one list for its rows and one for its columns.

Samples that share a pixel are merged when averaging, so a bin reads each pixel once. A vector is a run of
channels in both layouts.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from cpu_ep.kernels.intrinsics import Pointer, fma, helper, load, maximum, splat, store
from cpu_ep.kernels.scatter import is_outside, report
from tercet.primitives import RoiAlign

MAX_SAMPLES = RoiAlign.MAX_SAMPLES


def roi_align(
    averages: bool, half_pixel: bool, dtype: np.dtype, channels_last: bool, lanes: int
) -> Callable[..., None]:
    real = dtype.type
    shift = real(0.5 if half_pixel else 0)

    @helper
    def list_taps(low: Any, high: Any, scale: Any, ratio: int, axis: Any, tables: Any) -> bool:
        """Fills the tables for one axis: each bin's end, whether it has a sample outside, and the taps."""
        size, step, bins, capacity = axis
        ends, offsets, weights = tables
        start = low * scale - shift
        length = high * scale - shift - start
        if not half_pixel and length < 1:
            length = real(1)
        bin_size = length / real(bins)
        if not abs(start) + abs(length) < np.inf or (not ratio and bin_size > MAX_SAMPLES):
            return False
        samples = ratio if ratio else int(np.ceil(max(bin_size, real(0))))
        share = real(1) / real(samples) if averages else real(1)
        count = 0
        for index in range(bins):
            begin, misses = count, samples == 0
            for sample in range(samples):
                position = (
                    start + real(index) * bin_size + (real(sample) + real(0.5)) * bin_size / real(samples)
                )
                if position < -1 or position > size or count + 2 > capacity:
                    misses = True
                    continue
                position = min(max(position, real(0)), real(size - 1))
                pixel = min(int(position), size - 1)
                fraction = position - real(pixel)
                for offset, weight in (
                    (pixel * step, real(1) - fraction),
                    (min(pixel + 1, size - 1) * step, fraction),
                ):
                    if averages and count > begin and offsets[count - 1] == offset:
                        weights[count - 1] += weight * share
                    elif averages and count > begin + 1 and offsets[count - 2] == offset:
                        weights[count - 2] += weight * share
                    else:
                        offsets[count], weights[count] = offset, weight * share
                        count += 1
            ends[2 * index], ends[2 * index + 1] = count, int(misses)
        return True

    def kernel(
        first: int, last: int, x: Pointer, rois: Pointer, batch: Pointer, y: Pointer, counts: Any, axes: Any,
        scale: float, ratio: int, rows: Any, columns: Any, status: Pointer,
    ) -> None:  # fmt: skip
        """An item is one box for one group of channels. Groups are outermost, so their planes stay in cache."""
        images, channels, boxes, group = counts
        plane, bins = axes[0][0] * axes[1][0], axes[0][2] * axes[1][2]
        for item in range(first, last):
            box, first_channel = item % boxes, item // boxes * group
            if is_outside(batch[box], images):
                report(status, batch[box])
                return
            corners = rois + 4 * box
            is_valid = list_taps(corners[1], corners[3], real(scale), ratio, axes[0], rows)
            is_valid &= list_taps(corners[0], corners[2], real(scale), ratio, axes[1], columns)
            for start in range(first_channel, min(first_channel + group, channels), lanes):
                c = min(start, channels - lanes)
                source = x + (batch[box] * channels * plane + (c if channels_last else c * plane))
                result = y + (box * channels * bins + (c if channels_last else c * bins))
                for row in range(axes[0][2]):
                    for column in range(axes[1][2]):
                        total = (
                            reduce_bin(source, plane, rows, row, columns, column)
                            if is_valid
                            else splat(np.nan, dtype, lanes)
                        )
                        at = row * axes[1][2] + column
                        if channels_last:
                            store(result + at * channels, total)
                        else:
                            store(result + at, total, bins)

    @helper
    def reduce_bin(source: Pointer, plane: int, rows: Any, row: int, columns: Any, column: int) -> Any:
        (row_ends, row_offsets, row_weights), (column_ends, column_offsets, column_weights) = rows, columns
        has_zero = averages or row_ends[2 * row + 1] or column_ends[2 * column + 1]
        total = splat(0 if has_zero else -np.inf, dtype, lanes)
        for i in range(row_ends[2 * row - 2] if row else 0, row_ends[2 * row]):
            for j in range(column_ends[2 * column - 2] if column else 0, column_ends[2 * column]):
                tap, weight = (
                    source + (row_offsets[i] + column_offsets[j]),
                    row_weights[i] * column_weights[j],
                )
                value = load(tap, lanes) if channels_last else load(tap, lanes, plane)
                total = fma(value, weight, total) if averages else maximum(total, value * weight)
        return total

    return kernel
