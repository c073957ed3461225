"""Pooling in NCHW, in two passes that both run along lines.

The first reduces the input lines under an output line into one padded line of scratch. The second slides the
window along that. Lines go in bands, so that the second pass does not wait on the first one's stores.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from cpu_ep.kernels.intrinsics import Pointer, convert, helper, iota, load, splat, store, where
from cpu_ep.kernels.reducers import keep_earliest_best, keep_first_best, reducer, taps_inside
from tercet.dtypes import INT64


def windows(
    kind: str,
    p: float,
    dtype: np.dtype,
    position_type: np.dtype,
    with_indices: bool,
    window: tuple[int, int, int],
    lanes_in: int,
    lanes_out: int,
) -> Callable[..., None]:
    """`window` is the usual number of lines, the number of columns and the stride, each 0 if not constant."""
    identity, prepare, combine, finish = reducer(kind, p, dtype)
    usual_rows, fixed_columns, fixed_stride = window
    nowhere, is_average = int(np.iinfo(position_type).max), kind == "average"

    @helper
    def reduce_lines(
        plane: Pointer, corner: int, slabs: int, rows: int, steps: Any, count: int, to: Any
    ) -> None:
        values, places = to
        for start in range(0, count, lanes_in):
            w = min(start, count - lanes_in)
            total = prepare(load(plane + (corner + w), lanes_in))
            place = splat(corner, position_type, lanes_in)
            for d in range(slabs):
                for h in range(d == 0, rows):
                    line = corner + d * steps[0] + h * steps[1]
                    tap = prepare(load(plane + (line + w), lanes_in))
                    if with_indices:
                        total, place = keep_first_best(total, place, tap, line)
                    else:
                        total = combine(total, tap)
            store(values + w, total)
            if with_indices:
                store(places + w, place + iota(position_type, lanes_in) + w)

    @helper
    def slide(
        line: Any, width: Any, count: int, divisors: Pointer, divisor: int, to: Any, plane_start: int
    ) -> None:
        values, places = line
        y, indices = to
        stride = fixed_stride if fixed_stride else width[2]
        for start in range(0, count, lanes_out):
            out_w = min(start, count - lanes_out)
            w = out_w * stride
            total, place = read(values + w, stride), read(places + w, stride)
            for tap in range(1, fixed_columns if fixed_columns else width[1]):
                at = w + tap * width[3]
                if with_indices:
                    total, place = keep_earliest_best(
                        total, place, read(values + at, stride), read(places + at, stride)
                    )
                else:
                    total = combine(total, read(values + at, stride))
            store(y + out_w, finish(total, load(divisors + out_w, lanes_out) * divisor))
            if with_indices:
                store(indices + out_w, where(place == nowhere, -1, convert(place, INT64) + plane_start))

    @helper
    def read(at: Pointer, stride: int) -> Any:
        return load(at, lanes_out, fixed_stride) if fixed_stride else load(at, lanes_out, stride)

    @helper
    def clear(values: Pointer, places: Pointer, count: int) -> None:
        for w in range(0, count, lanes_in):
            store(values + w, splat(identity, dtype, lanes_in))
            if with_indices:
                store(places + w, splat(nowhere, position_type, lanes_in))

    def kernel(
        first: int, last: int, x: Pointer, y: Pointer, indices: Pointer, axes: Any, outputs: Any, steps: Any,
        tiling: Any, values: Pointer, places: Pointer, divisors: Pointer, notes: Pointer,
    ) -> None:  # fmt: skip
        """An item is one segment of one output line, and the segments are outermost."""
        depth, height, width = axes
        lines, segment, band, reach, pitch = tiling
        plane_size = depth[0] * height[0] * width[0]
        while first < last:
            line = first % lines
            end = min(line + last - first, lines)
            left = min(first // lines * segment, outputs[2] - segment)
            first += end - line
            origin = left * width[2] - width[4]
            begin = max(origin, 0)
            count = min(origin + reach, width[0]) - begin
            clear(values, places, min(band, end - line) * pitch)
            if is_average:
                for out_w in range(segment):
                    divisors[out_w] = taps_inside(left + out_w, width)[2]
            out_h, slab = line % outputs[1], line // outputs[1]
            out_d, plane = slab % outputs[0], slab // outputs[0]
            while line < end:
                filled = min(band, end - line)
                for row in range(filled):
                    d, slabs, divisor_d = taps_inside(out_d, depth)
                    h, rows, divisor_h = taps_inside(out_h, height)
                    notes[2 * row], notes[2 * row + 1] = divisor_d * divisor_h, plane * plane_size
                    source, corner = x + plane * plane_size, (d * height[0] + h) * width[0] + begin
                    to = values + (row * pitch + begin - origin), places + (row * pitch + begin - origin)
                    if usual_rows and rows == usual_rows and slabs == 1:
                        reduce_lines(source, corner, 1, usual_rows, steps, count, to)
                    elif slabs and rows:
                        reduce_lines(source, corner, slabs, rows, steps, count, to)
                    else:
                        clear(values + row * pitch, places + row * pitch, pitch)
                    out_h += 1
                    if out_h == outputs[1]:
                        out_h, out_d = 0, out_d + 1
                        if out_d == outputs[0]:
                            out_d, plane = 0, plane + 1
                for row in range(filled):
                    at = (line + row) * outputs[2] + left
                    padded = values + row * pitch, places + row * pitch
                    slide(
                        padded,
                        width,
                        segment,
                        divisors,
                        notes[2 * row],
                        (y + at, indices + at),
                        notes[2 * row + 1],
                    )
                line += filled

    return kernel
