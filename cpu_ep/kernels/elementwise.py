"""Formulas over strided tensors: elementwise operators, copies, transposes and the GEMM's epilogue.

Pointers and strides come as tuples, with the result first. `access` says how each lies along a row:
"unit" (adjacent), "same" (one value), "strided", or "across" (adjacent from row to row instead).
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils

from cpu_ep.kernels.emitter import VectorEmitter
from cpu_ep.kernels.intrinsics import advance, helper, instruction, locate
from tercet.formula import Formula

_CONSTANT_STRIDES = {"unit": 1, "same": 0}


def _evaluator(formula: Formula, access: tuple[str, ...], rows: int, lanes: int) -> Any:
    """Evaluates the formula on `rows` vectors. "across" operands go through a transpose if that is square."""

    @instruction
    def evaluate(_: Any, pointers: Any, row_strides: Any, column_strides: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            emit = VectorEmitter(builder, lanes)
            operands = []
            for how, kind, pointer, down, along in zip(
                access, pointers, *(cgutils.unpack_tuple(builder, arg) for arg in args)
            ):
                turned = how == "across" and rows == lanes
                starts = [emit.step(pointer, along if turned else down, row) for row in range(rows)]
                operands.append(
                    (kind.element, starts, 1 if turned else _CONSTANT_STRIDES.get(how, along), turned)
                )
            tiles = []
            for dtype, starts, stride, turned in operands[1:]:
                tile = [emit.from_storage(emit.read(start, stride), dtype) for start in starts]
                tiles.append(emit.transpose(tile) if turned else tile)
            results = [emit.formula(formula, [tile[row] for tile in tiles]) for row in range(rows)]
            dtype, starts, stride, turned = operands[0]
            for start, result in zip(starts, emit.transpose(results) if turned else results):
                emit.write(start, emit.to_storage(result, dtype), stride)
            return context.get_dummy_value()

        return types.none(pointers, row_strides, column_strides), codegen

    return evaluate


def block_mapper(formula: Formula, access: tuple[str, ...], lanes: int) -> Any:
    """A helper that evaluates the formula on a block of rows and columns.

    The last vector or tile is moved back to fit, so some results are written twice.
    """
    tile_rows = lanes if "across" in access else 1
    on_tile, on_element = _evaluator(formula, access, tile_rows, lanes), _evaluator(formula, access, 1, 1)

    @helper
    def map_block(pointers: Any, rows: int, row_strides: Any, columns: int, column_strides: Any) -> None:
        if rows >= tile_rows and columns >= lanes:
            for row in range(0, rows, tile_rows):
                start = advance(pointers, row_strides, min(row, rows - tile_rows))
                for column in range(0, columns, lanes):
                    on_tile(
                        advance(start, column_strides, min(column, columns - lanes)),
                        row_strides,
                        column_strides,
                    )
        else:
            for row in range(rows):
                start = advance(pointers, row_strides, row)
                for column in range(columns):
                    on_element(advance(start, column_strides, column), row_strides, column_strides)

    return map_block


def blocks(formula: Formula, access: tuple[str, ...], lanes: int) -> Callable[..., None]:
    map_block = block_mapper(formula, access, lanes)

    def kernel(
        first: int, last: int, pointers: Any, extents: Any, strides: Any, inner: Any, parts: Any
    ) -> None:
        """An item is one block of the two inner loops, each cut into near-equal parts."""
        (rows, row_strides), (columns, column_strides) = inner
        row_parts, column_parts = parts
        for item in range(first, last):
            column_part, row_part = item % column_parts, item // column_parts % row_parts
            start = locate(pointers, extents, strides, item // (column_parts * row_parts))
            top, bottom = cut(rows, row_parts, row_part), cut(rows, row_parts, row_part + 1)
            left, right = cut(columns, column_parts, column_part), cut(columns, column_parts, column_part + 1)
            start = advance(advance(start, row_strides, top), column_strides, left)
            map_block(start, bottom - top, row_strides, right - left, column_strides)

    return kernel


@helper
def cut(extent: int, parts: int, part: int) -> int:
    """Where a part starts. Long parts start on a multiple of 16, which keeps vectors aligned."""
    start = extent // parts * part + min(part, extent % parts)
    return start & -16 if part < parts and extent >= 32 * parts else start
