"""Maps: elementwise operators, copies and transposes. `cpu_ep.formulas` compiles what is done to each block.

Pointers and strides come as tuples that count bytes, with the result first.
"""

from collections.abc import Callable
from typing import Any

from cpu_ep.kernels.intrinsics import advance, call, helper, locate


def blocks() -> Callable[..., None]:
    def kernel(
        first: int, last: int, routine: int, pointers: Any, extents: Any, strides: Any, inner: Any, parts: Any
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
            call(routine, start, bottom - top, row_strides, right - left, column_strides)

    return kernel


@helper
def cut(extent: int, parts: int, part: int) -> int:
    """Where a part starts. Long parts start on a multiple of 16, which keeps vectors aligned."""
    start = extent // parts * part + min(part, extent % parts)
    return start & -16 if part < parts and extent >= 32 * parts else start
