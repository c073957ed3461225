"""Pooling in NHWC. A vector is a run of channels, so every load is contiguous whatever the window."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cpu_ep.kernels.elementwise import cut
from cpu_ep.kernels.intrinsics import Pointer, Vector, convert, helper, iota, load, splat, store
from cpu_ep.kernels.reducers import keep_first_best, reducer, taps_inside
from tercet.dtypes import INT64


@helper
def line_of(item: int, outputs: Any, parts: int) -> Any:
    """An item is one part of one output line."""
    line, part = item // parts, item % parts
    plane = line // outputs[1]
    columns = cut(outputs[2], parts, part), cut(outputs[2], parts, part + 1)
    return line, plane // outputs[0], plane % outputs[0], line % outputs[1], columns


def windows(kind: str, p: float, dtype: np.dtype, lanes: int, separable: bool) -> Callable[..., None]:
    identity, prepare, combine, finish = reducer(kind, p, dtype)

    @helper
    def reduce_taps(corner: Pointer, counts: Any, steps: Any) -> Vector:
        total = splat(identity, dtype, lanes)
        for d in range(counts[0]):
            for h in range(counts[1]):
                tap = corner + (d * steps[0] + h * steps[1])
                for w in range(counts[2]):
                    total = combine(total, prepare(load(tap + w * steps[2], lanes)))
        return total

    def kernel(
        first: int, last: int, x: Pointer, y: Pointer, channels: int, axes: Any, outputs: Any, parts: int,
        steps: Any, reduced: Pointer,
    ) -> None:  # fmt: skip
        """Where windows overlap much, each input column is reduced once and windows combine those."""
        depth, height, width = axes
        for item in range(first, last):
            line, image, out_d, out_h, (left, right) = line_of(item, outputs, parts)
            d, slabs, divisor_d = taps_inside(out_d, depth)
            h, rows, divisor_h = taps_inside(out_h, height)
            source = x + ((image * depth[0] + d) * height[0] + h) * width[0] * channels
            result = y + line * outputs[2] * channels
            if separable:
                begin = max(left * width[2] - width[4], 0)
                end = min((right - 1) * width[2] - width[4] + (width[1] - 1) * width[3] + 1, width[0])
                for start in range(0, channels, lanes):
                    c = min(start, channels - lanes)
                    for w in range(begin, end):
                        column = reduce_taps(source + (w * channels + c), (slabs, rows, 1), steps)
                        store(reduced + (w - begin) * lanes, column)
                    for out_w in range(left, right):
                        w, columns, divisor_w = taps_inside(out_w, width)
                        total = splat(identity, dtype, lanes)
                        for tap in range(columns):
                            total = combine(
                                total, load(reduced + (w - begin + tap * width[3]) * lanes, lanes)
                            )
                        store(
                            result + (out_w * channels + c), finish(total, divisor_d * divisor_h * divisor_w)
                        )
            else:
                for out_w in range(left, right):
                    w, columns, divisor_w = taps_inside(out_w, width)
                    for start in range(0, channels, lanes):
                        c = min(start, channels - lanes)
                        total = reduce_taps(source + (w * channels + c), (slabs, rows, columns), steps)
                        store(
                            result + (out_w * channels + c), finish(total, divisor_d * divisor_h * divisor_w)
                        )

    return kernel


def max_with_indices(dtype: np.dtype, position_type: np.dtype, lanes: int) -> Callable[..., None]:
    lowest = reducer("max", 0, dtype).identity

    def kernel(
        first: int, last: int, x: Pointer, y: Pointer, indices: Pointer, channels: int, axes: Any, outputs: Any,
        parts: int, steps: Any,
    ) -> None:  # fmt: skip
        """`steps` count pixels here. Each lane remembers the pixel that its best tap came from."""
        depth, height, width = axes
        plane = depth[0] * height[0] * width[0]
        for item in range(first, last):
            line, image, out_d, out_h, (left, right) = line_of(item, outputs, parts)
            d, slabs, _ = taps_inside(out_d, depth)
            h, rows, _ = taps_inside(out_h, height)
            for out_w in range(left, right):
                w, columns, _ = taps_inside(out_w, width)
                corner = (d * height[0] + h) * width[0] + w
                for start in range(0, channels, lanes):
                    c = min(start, channels - lanes)
                    source = x + (image * plane * channels + c)
                    best, place = splat(lowest, dtype, lanes), splat(corner, position_type, lanes)
                    for tap_d in range(slabs):
                        for tap_h in range(rows):
                            for tap_w in range(columns):
                                pixel = corner + tap_d * steps[0] + tap_h * steps[1] + tap_w * steps[2]
                                best, place = keep_first_best(
                                    best, place, load(source + pixel * channels, lanes), pixel
                                )
                    found = (
                        convert(place, INT64) + iota(INT64, lanes) * plane + (image * channels + c) * plane
                    )
                    at = (line * outputs[2] + out_w) * channels + c
                    store(y + at, best)
                    store(indices + at, found if slabs * rows * columns else splat(-1, INT64, lanes))

    return kernel
