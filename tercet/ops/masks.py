"""Operators that choose between two values by an element's position."""

from collections.abc import Callable

import numpy as np

from tercet import dtypes
from tercet.dtypes import INT64
from tercet.errors import require
from tercet.formula import Term, apply, where
from tercet.ops.definition import Call, axis_of, operator
from tercet.ops.gathers import counting
from tercet.ops.trace import Trace
from tercet.tensor import Tensor


def choose_into(
    trace: Trace, y: Tensor, test: Callable[..., Term], tested: list[Tensor], yes: Tensor, no: Tensor
) -> Tensor:
    """y = where(test(*tested), yes, no), for elements of any type."""
    target = y
    if y.dtype not in dtypes.ARITHMETIC:
        target, yes, no = y.as_bits(), yes.as_bits(), no.as_bits()
        tested = [t.unsqueeze(t.rank) for t in tested] if target.rank > y.rank else tested
    trace.map_into(target, lambda a, b, *terms: where(test(*terms), a, b), yes, no, *tested)
    return y


def _diagonals(rows: int, columns: int) -> Tensor:
    """column - row, as a view of one short table."""
    table = Tensor.constant(np.arange(-rows, columns, dtype=INT64))
    return table.view((rows, columns), (-1, 1), rows)


@operator("Trilu")
def trilu(trace: Trace, call: Call, x: Tensor, k: Tensor | None = None) -> Tensor:
    require(x.rank >= 2, "the input must have at least two axes")
    require(k is None or k.size == 1, "k must be a scalar")
    shift = k.view((), ()) if k else Tensor.constant(np.zeros((), INT64))
    diagonals, y = _diagonals(*x.shape[-2:]), Tensor.empty(x.shape, x.dtype)
    ordered = [shift, diagonals] if call["upper"] else [diagonals, shift]
    return choose_into(trace, y, Term.__le__, ordered, x, Tensor.constant(np.zeros((), x.dtype)))


@operator("EyeLike", reads_only_shape=True)
def eye_like(trace: Trace, call: Call, x: Tensor) -> Tensor:
    require(x.rank == 2, "the input must be a matrix")
    diagonals = _diagonals(*x.shape)
    assert diagonals.buffer.data is not None
    ones = Tensor.constant((diagonals.buffer.data == call["k"]).astype(call.output_types[0]))
    return ones.view(x.shape, diagonals.strides, diagonals.offset)


@operator("OneHot", deciding_inputs=(1,))
def one_hot(trace: Trace, call: Call, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    axis = axis_of(call["axis"], indices.rank + 1)
    require(depth.size == 1 and 1 <= depth.array().item() < np.inf, "depth must be one positive number")
    require(values.size == 2, "values must hold an off value and an on value")
    count, values = int(depth.array().item()), trace.reshape(values, (2,))
    y = Tensor.empty((*indices.shape[:axis], count, *indices.shape[axis:]), values.dtype)
    if not y.size:
        return y

    def is_hot(index: Term, position: Term, size: Term) -> Term:
        if index.dtype.kind == "u":
            return apply("equal", index.cast(INT64), position)
        whole = index.cast(INT64)
        return apply("equal", where(whole < 0, whole + size, whole), position)

    positions = counting(count, trailing_axes=indices.rank - axis)
    tested = [indices.unsqueeze(axis), positions, Tensor.constant(np.array(count, INT64))]
    return choose_into(trace, y, is_hot, tested, values.select(0, 1), values.select(0, 0))
