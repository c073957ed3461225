"""Depthwise convolution in NHWC. A vector is a run of channels, each with a filter of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cpu_ep.kernels.intrinsics import Pointer, advance, call, fma, load, splat, store
from cpu_ep.kernels.pool_channels_last import line_of
from cpu_ep.kernels.reducers import taps_inside, taps_skipped


def channels_last(dtype: np.dtype, lanes: int) -> Callable[..., None]:
    def kernel(
        first: int, last: int, x: Pointer, w: Pointer, channels: int, axes: Any, outputs: Any, parts: int,
        steps: Any, sums: Pointer, epilogue: int, results: Any, result_strides: Any,
    ) -> None:  # fmt: skip
        """An item is one part of one output line. `results` is y, the sums and the other operands, as bytes."""
        depth, height, width = axes
        by_image, by_pixel, in_block = result_strides
        for item in range(first, last):
            _, image, out_d, out_h, (left, right) = line_of(item, outputs, parts)
            d, slabs, _ = taps_inside(out_d, depth)
            h, rows, _ = taps_inside(out_h, height)
            first_line = taps_skipped(out_d, depth, d) * height[1] + taps_skipped(out_h, height, h)
            for out_w in range(left, right):
                column, columns, _ = taps_inside(out_w, width)
                corner = x + (((image * depth[0] + d) * height[0] + h) * width[0] + column) * channels
                first_tap = w + (first_line * width[1] + taps_skipped(out_w, width, column)) * channels
                for start in range(0, channels, lanes):
                    c, total = min(start, channels - lanes), splat(0, dtype, lanes)
                    for slab in range(slabs):
                        for row in range(rows):
                            values = corner + (slab * steps[0] + row * steps[1] + c)
                            weights = first_tap + ((slab * height[1] + row) * width[1] * channels + c)
                            for tap in range(columns):
                                weight = load(weights + tap * channels, lanes)
                                total = fma(load(values + tap * steps[2], lanes), weight, total)
                    store(sums + ((out_w - left) * channels + c), total)
            pixel = (out_d * outputs[1] + out_h) * outputs[2] + left
            block = advance(advance(results, by_image, image), by_pixel, pixel)
            call(epilogue, block, right - left, in_block[0], channels, in_block[1])

    return kernel
