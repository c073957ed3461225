"""What the attention kernels share. A small matrix in registers is one pack, row after row."""

import functools
from typing import Any

from llvmlite import ir

from gpu_ep.kernels.arithmetic import Operand, add, apply, compare, convert
from gpu_ep.kernels.binding import Pointer, Value, intrinsic
from gpu_ep.kernels.intrinsics import (
    barrier,
    device_function,
    dot,
    evaluate,
    shuffle_xor,
    store,
    thread_in_block,
)
from gpu_ep.kernels.packs import across, gather, lane_numbers, lanes_of
from gpu_ep.kernels.pool_windows import when
from gpu_ep.steps import WARP
from tercet import dtypes
from tercet.formula import Formula


def _rows_of(pack: Value, rows: int) -> list[Value]:
    columns = len(pack.lanes) // rows
    return [Value(pack.dtype, pack.lanes[row * columns : (row + 1) * columns]) for row in range(rows)]


@intrinsic
def matrix_of(builder: ir.IRBuilder, view: Any, batch: tuple[Value, ...]) -> Pointer:
    return add(builder, view.pointer, dot(builder, batch, view.strides[:-2]))


@intrinsic
def element(
    builder: ir.IRBuilder, view: Any, batch: tuple[Value, ...], row: Operand, column: Operand
) -> Value:
    """Rows and columns may be packs."""
    return gather(builder, view.pointer, dot(builder, (*batch, row, column), view.strides))


@intrinsic
def applied(
    builder: ir.IRBuilder, formula: Formula | None, x: Operand, operands: tuple[Any, ...], *position: Any
) -> Value:
    """formula(x, *operands at this batch, row and column), or x if there is no formula."""
    value = convert(builder, x, dtypes.FLOAT32)
    if formula is None:
        return value
    return evaluate(builder, formula, (value, *(element(builder, view, *position) for view in operands)))


@intrinsic
def spread(builder: ir.IRBuilder, column: Value, columns: int) -> Value:
    """The matrix whose every column is this one."""
    return Value(column.dtype, [lane for lane in column.lanes for _ in range(columns)])


@intrinsic
def along_rows(builder: ir.IRBuilder, op: str, matrix: Value, rows: int) -> Value:
    return Value(matrix.dtype, [across(builder, op, row).lanes[0] for row in _rows_of(matrix, rows)])


@intrinsic
def among_threads(builder: ir.IRBuilder, op: str, value: Value, threads: int) -> Value:
    """The value combined over each run of so many threads. All of them get the same bits."""
    while threads := threads // 2:
        value = apply(op, builder, value, shuffle_xor(builder, value, threads))
    return value


@intrinsic
def transposed(builder: ir.IRBuilder, rows: tuple[Value, ...]) -> tuple[Value, ...]:
    return tuple(Value(rows[0].dtype, list(column)) for column in zip(*(row.lanes for row in rows)))


@intrinsic
def plus_dots(builder: ir.IRBuilder, sums: Value, left: tuple[Value, ...], right: tuple[Value, ...]) -> Value:
    """The matrix sums[i, j] + left[i] . right[j], in fused multiply-adds."""

    def step(total: Value, pair: tuple[Value, Value]) -> Value:
        return apply("fma", builder, *pair, total)

    pairs = [zip(lanes_of(a), lanes_of(b)) for a in left for b in right]
    totals = [functools.reduce(step, each, total) for each, total in zip(pairs, lanes_of(sums), strict=True)]
    return Value(sums.dtype, [total.lanes[0] for total in totals])


@intrinsic
def store_rows(
    builder: ir.IRBuilder, target: Pointer, strides: Any, matrix: Value, rows: int, lanes: int, *room: Value
) -> None:
    """Stores, in packs of at most `lanes`, as many of a matrix's rows and columns as there is room for."""
    for row, values in enumerate(_rows_of(matrix, rows)):
        for column in range(0, len(values.lanes), lanes):
            fits = [compare("<", builder, *pair) for pair in zip((row, column), room)]
            with when(builder, fits):
                pack = Value(values.dtype, values.lanes[column : column + lanes])
                store(builder, target, dot(builder, (row, column), strides), pack)


def block_combiner(op: str, threads: int) -> Any:
    """A function that gives each thread of a block the values of all, combined. It needs a slot for each warp."""
    warps = threads // WARP

    @device_function
    def combine(slots: Any, value: Any) -> Any:
        value = among_threads(op, value, WARP)
        if thread_in_block() % WARP == 0:
            slots[thread_in_block() // WARP] = value
        barrier()
        return across(op, gather(slots, lane_numbers(warps)))

    return combine
