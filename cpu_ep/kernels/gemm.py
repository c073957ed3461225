"""One GEMM for MatMul, Gemm and Conv: rows of A times panels of packed B, then a fused epilogue.

A convolution's rows are its output pixels. They are gathered a cache-sized block at a time, so no im2col
matrix ever exists; a pointwise convolution in NHWC is read in place.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from cpu_ep import target
from cpu_ep.kernels.intrinsics import (
    Pointer,
    advance,
    call,
    fma,
    helper,
    iota,
    load,
    load_where,
    locate,
    prefetch,
    splat,
    store,
)
from tercet.dtypes import INT32

TALL_TILE, SHORT_TILE = 6, 4


def _tile_multiplier(dtype: np.dtype, is_tall: bool, width: int) -> Any:
    line = target.CACHE_LINE // dtype.itemsize

    @helper
    def multiply(
        a: Pointer, rows: int, a_strides: Any, b: Pointer, b_next: Pointer, depth: int, sums: Pointer, pitch: int,
        resume: bool,
    ) -> None:  # fmt: skip
        """A tile of sums stays in registers while one row of B at a time is multiplied into it.

        The rows are written out, because LLVM does not unroll a loop over them on every processor.
        """
        down, along = a_strides
        # Rows past the end repeat the last, and are never stored to the result.
        a1, a2, a3 = a + min(1, rows - 1) * down, a + min(2, rows - 1) * down, a + min(3, rows - 1) * down
        a4, a5 = a + min(4, rows - 1) * down, a + min(5, rows - 1) * down
        s0 = s1 = s2 = s3 = s4 = s5 = splat(0, dtype, width)
        if resume:
            s0, s1 = load(sums, width), load(sums + pitch, width)
            s2, s3 = load(sums + 2 * pitch, width), load(sums + 3 * pitch, width)
            s4, s5 = load(sums + 4 * pitch, width), load(sums + 5 * pitch, width)
        for k in range(depth):
            weights, at = load(b + k * width, width), k * along
            for offset in range(0, width, line):
                prefetch(b_next + k * width + offset)
            s0, s1 = fma(weights, a[at], s0), fma(weights, a1[at], s1)
            s2, s3 = fma(weights, a2[at], s2), fma(weights, a3[at], s3)
            s4, s5 = fma(weights, a4[at], s4), fma(weights, a5[at], s5)
        store(sums, s0)
        store(sums + pitch, s1)
        store(sums + 2 * pitch, s2)
        store(sums + 3 * pitch, s3)
        if is_tall:
            store(sums + 4 * pitch, s4)
            store(sums + 5 * pitch, s5)

    return multiply


def _run_copier(dtype: np.dtype) -> Any:
    lanes, wide = min(target.register_lanes(dtype), 8), min(target.register_lanes(dtype), 16)

    @helper
    def copy_run(to: Pointer, source: Pointer, stride: int, begin: int, end: int, count: int) -> None:
        """to[i] = source[i * stride] from `begin` to `end`, and 0 for the rest of `count`.

        It may write up to a vector past `count`, so runs are written in ascending order.
        """
        if stride == 1 and count <= 4 * wide:
            for i in range(0, count, wide):
                lane = iota(INT32, wide) + i
                store(to + i, load_where(source + i, (lane >= begin) & (lane < end)))
            return
        for i in range(0, begin, lanes):
            store(to + i, splat(0, dtype, lanes))
        if end - begin < lanes:
            for i in range(begin, end):
                to[i] = source[i * stride]
        elif stride == 1:
            for i in range(begin, end - lanes, lanes):
                store(to + i, load(source + i, lanes))
            store(to + (end - lanes), load(source + (end - lanes), lanes))
        else:
            for start in range(begin, end, lanes):
                i = min(start, end - lanes)
                at = source + i * stride
                store(to + i, load(at, lanes, 2) if stride == 2 else load(at, lanes, stride))
        for i in range(end, count, lanes):
            store(to + i, splat(0, dtype, lanes))

    return copy_run


@helper
def _in_place(a: Pointer, geometry: Any, top: int, rows: int, near: int, depth: int, block: Pointer) -> Any:
    row_stride, depth_stride = geometry
    return a + (top * row_stride + near * depth_stride), geometry


@helper
def _split(index: int, extents: Any) -> Any:
    """A row-major position in depth, height and width, after what is left over."""
    line = index // extents[2]
    plane = line // extents[1]
    return plane // extents[0], plane % extents[0], line % extents[1], index % extents[2]


def _pixel_gatherer(dtype: np.dtype) -> Any:
    copy_run = _run_copier(dtype)

    @helper
    def gather(x: Pointer, geometry: Any, top: int, rows: int, near: int, depth: int, block: Pointer) -> Any:
        """Channels last: a tap is a run of channels, and neighbouring taps are one run where they adjoin."""
        inputs, outputs, kernel, strides, dilations, pads, (channels, run, pitch) = geometry
        line_length, k = inputs[2] * channels, near
        while k < near + depth:
            skipped = k % run
            count = min(run - skipped, near + depth - k)
            _, tap_d, tap_h, tap_w = _split(k // run, kernel)
            image, out_d, out_h, out_w = _split(top, outputs)
            for row in range(rows):
                d = out_d * strides[0] - pads[0] + tap_d * dilations[0]
                h = out_h * strides[1] - pads[1] + tap_h * dilations[1]
                start = (out_w * strides[2] - pads[2] + tap_w * dilations[2]) * channels + skipped
                begin = end = 0
                if 0 <= d < inputs[0] and 0 <= h < inputs[1]:
                    begin, end = min(max(-start, 0), count), min(max(line_length - start, 0), count)
                source = x + (((image * inputs[0] + d) * inputs[1] + h) * line_length + start)
                copy_run(block + (row * pitch + k - near), source, 1, begin, end, count)
                out_w += 1
                if out_w == outputs[2]:
                    image, out_d, out_h, out_w = _split(top + row + 1, outputs)
            k += count
        return block, (pitch, 1)

    return gather


def _plane_gatherer(dtype: np.dtype) -> Any:
    copy_run = _run_copier(dtype)

    @helper
    def gather(x: Pointer, geometry: Any, top: int, rows: int, near: int, depth: int, block: Pointer) -> Any:
        """Channels first: for one tap and channel, a line of output pixels reads along one input line."""
        inputs, outputs, kernel, strides, dilations, pads, (plane, channels, pitch) = geometry
        k = near
        while k < near + depth:
            first_channel = k % channels
            count = min(channels - first_channel, near + depth - k)
            _, tap_d, tap_h, tap_w = _split(k // channels, kernel)
            row = 0
            while row < rows:
                _, out_d, out_h, out_w = _split(top + row, outputs)
                length = min(outputs[2] - out_w, rows - row)
                d = out_d * strides[0] - pads[0] + tap_d * dilations[0]
                h = out_h * strides[1] - pads[1] + tap_h * dilations[1]
                w = out_w * strides[2] - pads[2] + tap_w * dilations[2]
                begin = end = 0
                if 0 <= d < inputs[0] and 0 <= h < inputs[1]:
                    begin = min(max(-(w // strides[2]), 0), length)
                    end = min(max(-((w - inputs[2]) // strides[2]), begin), length)
                source = x + (first_channel * plane + (d * inputs[1] + h) * inputs[2] + w)
                for c in range(count):
                    copy_run(
                        block + ((k - near + c) * pitch + row),
                        source + c * plane,
                        strides[2],
                        begin,
                        end,
                        length,
                    )
                row += length
            k += count
        return block, (1, pitch)

    return gather


def gemm(dtype: np.dtype, width: int, source: str) -> Callable[..., None]:
    tall, short = _tile_multiplier(dtype, True, width), _tile_multiplier(dtype, False, width)
    gatherers = {"NHWC": _pixel_gatherer, "NCHW": _plane_gatherer}
    rows_of_a = gatherers[source](dtype) if source in gatherers else _in_place

    def kernel(
        first: int, last: int, factors: Any, batch: Any, geometry: Any, sizes: Any, blocking: Any,
        block: Pointer, sums: Pointer, pitch: int, epilogue: int, results: Any, result_strides: Any,
    ) -> None:  # fmt: skip
        """An item is one block of the result. `results` is y, the sums and the other operands, as bytes."""
        m, n, k = sizes
        block_rows, block_columns, block_depth = blocking
        row_blocks, column_blocks = -(-m // block_rows), -(-n // block_columns)
        for item in range(first, last):
            matrix = item // (row_blocks * column_blocks)
            top, left = item // column_blocks % row_blocks * block_rows, item % column_blocks * block_columns
            rows, columns = min(block_rows, m - top), min(block_columns, n - left)
            a_matrix, b_matrix = locate(factors, batch[0], batch[1], matrix)
            for near in range(0, k, block_depth):
                depth = min(block_depth, k - near)
                a, a_strides = rows_of_a(a_matrix, geometry, top, rows, near, depth, block)
                for column in range(0, columns, width):
                    b = b_matrix + ((left + column) * k + near * width)
                    is_last = column + width >= columns
                    b_next = b_matrix + (left * k + (near + depth) * width) if is_last else b + width * k
                    row = 0
                    while row < rows:
                        a_tile, tile, rest = a + row * a_strides[0], sums + (row * pitch + column), rows - row
                        if rest <= SHORT_TILE or TALL_TILE < rest <= 2 * SHORT_TILE:
                            short(a_tile, rest, a_strides, b, b_next, depth, tile, pitch, near > 0)
                            row += SHORT_TILE
                        else:
                            tall(a_tile, rest, a_strides, b, b_next, depth, tile, pitch, near > 0)
                            row += TALL_TILE
            to_block, in_block = result_strides
            corner = advance(
                advance(locate(results, batch[0], batch[2], matrix), to_block[0], top), to_block[1], left
            )
            call(epilogue, corner, rows, in_block[0], columns, in_block[1])

    return kernel
