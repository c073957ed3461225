"""Conv and MatMul as one blocked GEMM."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cpu_ep import target
from cpu_ep.launch import Kernel, Launch, Scratch
from cpu_ep.schedules import elementwise
from cpu_ep.schedules.context import Axis, Context, ceil_div, loop_nest, padded
from tercet.dtypes import computed_as
from tercet.formula import Formula
from tercet.plan.fuse import MAX_OPERANDS
from tercet.primitives import Conv, MatMul, Product
from tercet.tensor import Tensor

TILE_ROWS = 6
# A panel of B this deep stays in L1, and blocks of A and of sums this large stay in L2.
BLOCK_DEPTH = 256
BLOCK_ROWS = 192 if target.VECTOR_BYTES == 64 else 96
BLOCK_COLUMNS = 256
# Room for whole vectors at the end of a row. It also keeps rows out of each other's cache sets.
ROW_SLACK = 16


def panel_width(dtype: np.dtype) -> int:
    """Six rows of this many columns leave just enough registers for one row of B and one value of A."""
    return target.register_lanes(dtype) * target.VECTOR_REGISTERS // 8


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
    """b [*batch, *depth, N] as [*batch, panel, *depth, width]: now if it is constant, or else by `launches`."""
    known = context.packed.setdefault(b.buffer, {}) if b.is_constant else {}
    key = (b.offset, b.shape, b.strides)
    if key not in known:
        for axis in (axis for axis in range(batch_rank) if not b.strides[axis]):
            b = b.slice(axis, 0, 1)
        dtype, last = computed_as(b.dtype), b.rank - 1
        width = panel_width(dtype)
        whole, rest = divmod(b.shape[-1], width)
        batch, depth = b.shape[:batch_rank], b.shape[batch_rank:-1]
        known[key] = packed = Tensor.empty((*batch, whole + bool(rest), *depth, width), dtype)
        strides = (*b.strides[:batch_rank], width * b.strides[-1], *b.strides[batch_rank:])
        maps = []
        if whole:
            panels = packed.slice(batch_rank, 0, whole)
            maps.append(elementwise.copy(b.view(panels.shape, strides), panels))
        if rest:
            tail = packed.select(batch_rank, whole)
            maps.append(elementwise.zero(tail))
            maps.append(elementwise.copy(b.slice(last, whole * width, rest), tail.slice(last, 0, rest)))
        if b.is_constant:
            context.evaluate(maps)
        else:
            launches.extend(launch for map_ in maps for launch in elementwise.schedule(map_))
    return known[key]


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
    width = panel_width(dtype)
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

    def along(axis: int, in_sums: int) -> tuple[int, ...]:
        return (y.strides[axis] if y.shape[axis] > 1 else 1, in_sums, *(t.strides[axis] for t in operands))

    in_block = along(-2, pitch), along(-1, 1)
    access = elementwise.access_of(Axis(elementwise.MAX_TILE_LANES, in_block[0]), Axis(n, in_block[1]))
    epilogue = product.epilogue or Formula.of(lambda total: total, [dtype])
    kernel = Kernel.of("gemm.gemm", dtype=dtype, width=width, source=problem.source)
    sums = Scratch(dtype, (rows + TILE_ROWS) * pitch)
    types, slots = (y.dtype, dtype, *(tensor.dtype for tensor in operands)), MAX_OPERANDS + 2

    def in_bytes(tables: Iterable[Sequence[int]]) -> tuple:
        return tuple(elementwise.in_bytes(strides, types, slots) for strides in tables)

    gathered = (BLOCK_ROWS + ROW_SLACK) * (BLOCK_DEPTH + ROW_SLACK) if problem.source != "matrix" else 0
    arguments = {
        "factors": (problem.a, problem.b),
        "batch": (extents, tuple(step[:2] for step in steps), in_bytes(step[2:] for step in steps)),
        "geometry": problem.geometry,
        "sizes": (m, n, k),
        "blocking": (rows, columns, depth),
        "block": Scratch(dtype, gathered),
        "sums": sums,
        "pitch": pitch,
        "epilogue": elementwise.routine_for(epilogue, types, access),
        "results": elementwise.as_bytes([y, sums, *operands], slots),
        "result_strides": (in_bytes([along(-2, 0), along(-1, 0)]), in_bytes(in_block)),
    }
    items = math.prod(batch) * ceil_div(m, rows) * ceil_div(n, columns)
    cycles = math.prod(batch) * max(m, 4) * max(n, width) * (k + 8) / (2 * target.register_lanes(dtype))
    return Launch(kernel, arguments, items, cycles, is_coarse=cycles > 20_000 * items)
