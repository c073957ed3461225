"""Conv and MatMul as one blocked GEMM."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cpu_ep import target
from cpu_ep.launch import Kernel, Launch, Scratch
from cpu_ep.schedules import depthwise, elementwise
from cpu_ep.schedules.context import Context, ceil_div, loop_nest, padded
from cpu_ep.schedules.epilogue import Epilogue
from tercet.dtypes import computed_as
from tercet.primitives import Conv, Map, MatMul, Product
from tercet.tensor import Tensor

TILE_ROWS = 6
# A panel of B this deep stays in L1, and blocks of A and of sums this large stay in L2.
BLOCK_DEPTH = 256
BLOCK_ROWS = 192 if target.VECTOR_BYTES == 64 else 96
BLOCK_COLUMNS = 256
# Room for whole vectors at the end of a row. It also keeps rows out of each other's cache sets.
ROW_SLACK = 16


def panel_width(dtype: np.dtype, columns: int) -> int:
    """Six rows of the full width leave just enough registers for one row of B and one value of A.

    With 32 registers, half of that still keeps the multipliers busy, and is taken if it saves much padding.
    """
    full = target.register_lanes(dtype) * target.VECTOR_REGISTERS // 8
    saves = 1.15 * ceil_div(columns, full // 2) < 2 * ceil_div(columns, full)
    return full // 2 if saves and target.VECTOR_REGISTERS == 32 else full


def can_fuse(product: Product) -> bool:
    """The epilogue needs each operand's pixels to be one evenly spaced run."""
    shape = (*product.y.shape[:2], math.prod(product.y.shape[2:]))
    return not isinstance(product, Conv) or all(tensor.reshaped(shape) for tensor in product.operands)


@dataclass
class _Problem:
    """results[0] [*batch, M, N] is the product of A, read as `source` says, and packed B [*batch, ...]."""

    source: str
    a: Tensor
    a_batch_strides: tuple[int, ...]
    geometry: Any
    b: Tensor
    depth: int
    results: list[Tensor]


def schedule_matmul(matmul: MatMul, context: Context) -> list[Launch]:
    a, launches = _widened(matmul.a)
    b, results = matmul.b, [matmul.y, *matmul.operands]
    # With one B for the whole batch, the batch is just more rows.
    flat = [tensor.reshaped((math.prod(tensor.shape[:-1]), tensor.shape[-1])) for tensor in (a, *results)]
    if all(flat) and all(n == 1 or s == 0 for n, s in zip(b.shape[:-2], b.strides)):
        a, *results = (tensor for tensor in flat if tensor)
        b = b.view(b.shape[-2:], b.strides[-2:])
    packed = _packed(b, b.rank - 2, context, launches)
    problem = _Problem("matrix", a, a.strides[:-2], a.strides[-2:], packed, a.shape[-1], results)
    return [*launches, _launch(matmul, problem, context)]


def schedule_conv(conv: Conv, context: Context) -> list[Launch]:
    if depthwise.suits(conv):
        return depthwise.schedule(conv, context)
    (images, channels, *extents), groups = conv.x.shape, conv.groups
    filters, run, pixels = conv.w.shape[0] // groups, channels // groups, math.prod(conv.y.shape[2:])
    window = conv.window.with_rank(3)
    inputs, outputs = ((1,) * (5 - len(shape)) + shape[2:] for shape in (conv.x.shape, conv.y.shape))
    is_pointwise = set(window.kernel + window.strides) == {1} and inputs == outputs
    if is_pointwise:
        inputs = outputs = (1, 1, pixels)

    def by_group(tensor: Tensor) -> Tensor:
        split = tensor.reshaped((images, groups, filters, pixels))
        assert split is not None
        return split.permute((1, 0, 3, 2))

    results = [by_group(tensor) for tensor in (conv.y, *conv.operands)]
    merged = [tensor.reshaped((groups, 1, images * pixels, filters)) for tensor in results]
    if conv.layout == "NHWC" and all(merged):
        results = [tensor for tensor in merged if tensor]

    x, launches = _widened(conv.x) if is_pointwise and conv.layout == "NHWC" else (conv.x, [])
    w = conv.w
    w = w.view(
        (groups, 1, *w.shape[2:], run, filters),
        (filters * w.strides[0], 0, *w.strides[2:], *w.strides[1::-1]),
    )
    packed = _packed(w, 2, context, launches)
    kernel, source = window.kernel, str(conv.layout)
    if conv.layout == "NCHW":
        sizes = (math.prod(extents), run, BLOCK_ROWS + ROW_SLACK)
    elif groups == 1 and window.dilations[2] == 1:
        kernel, sizes = (*kernel[:2], 1), (channels, kernel[2] * channels, BLOCK_DEPTH + ROW_SLACK)
    else:
        sizes = (channels, run, BLOCK_DEPTH + ROW_SLACK)
    geometry: Any = (inputs, outputs, kernel, window.strides, window.dilations, window.pads_begin, sizes)
    if is_pointwise and conv.layout == "NHWC":
        source, geometry = "matrix", (channels, 1)
    batch_strides = (run * x.strides[1], x.strides[0])
    problem = _Problem(source, x, batch_strides, geometry, packed, run * math.prod(window.kernel), results)
    return [*launches, _launch(conv, problem, context)]


def _widened(tensor: Tensor) -> tuple[Tensor, list[Launch]]:
    if computed_as(tensor.dtype) == tensor.dtype:
        return tensor, []
    wide = Tensor.empty(tensor.shape, computed_as(tensor.dtype), tensor.order)
    return wide, elementwise.schedule(elementwise.copy(tensor, wide))


def _packed(b: Tensor, batch_rank: int, context: Context, launches: list[Launch]) -> Tensor:
    """b [*batch, *depth, N] as [*batch, panel, *depth, width]."""

    def pack(b: Tensor) -> tuple[Tensor, list[Map]]:
        for axis in (axis for axis in range(batch_rank) if not b.strides[axis]):
            b = b.slice(axis, 0, 1)
        dtype, last = computed_as(b.dtype), b.rank - 1
        width = panel_width(dtype, b.shape[-1])
        whole, rest = divmod(b.shape[-1], width)
        batch, depth = b.shape[:batch_rank], b.shape[batch_rank:-1]
        packed = Tensor.empty((*batch, whole + bool(rest), *depth, width), dtype)
        strides = (*b.strides[:batch_rank], width * b.strides[-1], *b.strides[batch_rank:])
        maps = []
        if whole:
            panels = packed.slice(batch_rank, 0, whole)
            maps.append(elementwise.copy(b.view(panels.shape, strides), panels))
        if rest:
            tail = packed.select(batch_rank, whole)
            maps.append(elementwise.zero(tail))
            maps.append(elementwise.copy(b.slice(last, whole * width, rest), tail.slice(last, 0, rest)))
        return packed, maps

    return elementwise.relaid(b, ("panels", batch_rank), pack, context, launches)


def _blocking(matrices: int, m: int, n: int, width: int, threads: int) -> tuple[int, int]:
    """Near-equal blocks, in a number that the threads can share evenly."""
    row_blocks, column_blocks = ceil_div(m, BLOCK_ROWS), ceil_div(n, BLOCK_COLUMNS)
    while (count := matrices * row_blocks * column_blocks) % threads and count < 8 * threads:
        if n // column_blocks >= max(2 * width, m // row_blocks):
            column_blocks += 1
        elif m // row_blocks >= 4 * TILE_ROWS:
            row_blocks += 1
        else:
            break
    return ceil_div(m, row_blocks * TILE_ROWS) * TILE_ROWS, ceil_div(n, column_blocks * width) * width


def _launch(product: Product, problem: _Problem, context: Context) -> Launch:
    y, *operands = problem.results
    *batch, m, n = y.shape
    dtype, k = problem.b.dtype, problem.depth
    width = problem.b.shape[-1]
    rows, columns = _blocking(math.prod(batch), m, n, width, context.threads)
    depth = ceil_div(k, ceil_div(k, BLOCK_DEPTH) * ROW_SLACK) * ROW_SLACK
    pitch = columns + ROW_SLACK

    b_strides = tuple(
        s if extent > 1 else 0 for extent, s in zip(problem.b.shape[: len(batch)], problem.b.strides)
    )
    strides = [
        problem.a_batch_strides,
        b_strides,
        y.strides,
        (0,) * len(batch),
        *(t.strides for t in operands),
    ]
    extents, steps = zip(*padded(loop_nest(y.shape, strides, range(len(batch))), 2, len(strides)))
    kernel = Kernel.of("gemm.gemm", dtype=dtype, width=width, source=problem.source)
    sums = Scratch(dtype, (rows + TILE_ROWS) * pitch)
    epilogue = Epilogue(product, problem.results, sums, pitch)
    gathered = (BLOCK_ROWS + ROW_SLACK) * (BLOCK_DEPTH + ROW_SLACK) if problem.source != "matrix" else 0
    arguments = {
        "factors": (problem.a, problem.b),
        "batch": (
            extents,
            tuple(step[:2] for step in steps),
            tuple(epilogue.in_bytes(step[2:]) for step in steps),
        ),
        "geometry": problem.geometry,
        "sizes": (m, n, k),
        "blocking": (rows, columns, depth),
        "block": Scratch(dtype, gathered),
        "sums": sums,
        "pitch": pitch,
        "epilogue": epilogue.routine,
        "results": epilogue.pointers,
        "result_strides": ((epilogue.along(-2), epilogue.along(-1)), epilogue.in_block),
    }
    items = math.prod(batch) * ceil_div(m, rows) * ceil_div(n, columns)
    cycles = math.prod(batch) * max(m, 4) * max(n, width) * (k + 8) / (2 * target.register_lanes(dtype))
    return Launch(kernel, arguments, items, cycles, is_coarse=cycles > 20_000 * items)
