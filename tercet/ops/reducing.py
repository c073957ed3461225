"""Reductions over any axes, for lowerings to build on. Each keeps the reduced axes, with an extent of 1.

Floats go through a global pool wherever one can do the work, because every provider has that.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from tercet import dtypes
from tercet.formula import Term, apply, equal, where
from tercet.ops.pooling import pool_planes
from tercet.ops.trace import Trace
from tercet.primitives import Reduce
from tercet.tensor import Order, Tensor

Axes = Collection[int]


def scalar(value: float, dtype: np.dtype) -> Tensor:
    """A number as an operand, so that its value does not make another kernel."""
    return Tensor.constant(np.array(value, dtype))


def as_type(trace: Trace, x: Tensor, dtype: np.dtype) -> Tensor:
    return x if x.dtype == dtype else trace.map(lambda term: term.cast(dtype), x, dtype=dtype)


def widened(trace: Trace, x: Tensor) -> Tensor:
    return as_type(trace, x, dtypes.computed_as(x.dtype))


def map_wide(trace: Trace, function: Callable[..., Term], x: Tensor, *others: Tensor) -> Tensor:
    """A map whose result is not rounded to 16 bits."""
    return trace.map(function, x, *others, dtype=dtypes.computed_as(x.dtype))


def count_over(x: Tensor, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def around(trace: Trace, x: Tensor, axes: range) -> Tensor:
    """x as [everything before these axes, the axes, everything after], in row-major order."""
    return trace.reshape(
        x, [count_over(x, part) for part in (range(axes.start), axes, range(axes.stop, x.rank))]
    )


def around_in_order(trace: Trace, x: Tensor, axis: int, order: Order) -> Tensor:
    """The same around one axis, with the axes taken in another order, such as that of memory."""
    place = order.index(axis)
    return around(trace, x.permute(order), range(place, place + 1))


def _over(trace: Trace, x: Tensor, axes: Axes, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """`reduce` takes [outer, n, inner] to [outer, inner]. That is a view if the axes are adjacent in memory."""
    order = x.order
    first = next((i for i, axis in enumerate(order) if axis in axes and x.shape[axis] != 1), x.rank)
    outer, inner = ([axis for axis in part if axis not in axes] for part in (order[:first], order[first:]))
    groups = (outer, [axis for axis in order if axis in axes], inner)
    walk = [axis for group in groups for axis in group]
    y = reduce(trace.reshape(x.permute(walk), [count_over(x, group) for group in groups]))
    y = trace.reshape(y, [1 if axis in axes else x.shape[axis] for axis in walk])
    return y.permute([walk.index(axis) for axis in range(x.rank)])


def _pool(trace: Trace, kind: str, x: Tensor, p: float = 2.0) -> Tensor:
    return pool_planes(trace, kind, "NHWC" if x.shape[2] > 1 else "NCHW", x.permute((0, 2, 1)), p)


def pooled(trace: Trace, kind: str, x: Tensor, axes: Axes, p: float = 2.0) -> Tensor:
    if count_over(x, axes) == 1 and kind != "lp":
        return x
    return _over(trace, x, axes, lambda grouped: _pool(trace, kind, grouped, p))


def magnitude_sum(trace: Trace, x: Tensor, axes: Axes) -> Tensor:
    """For floats that are never negative, this is the cheapest way to a sum."""
    return pooled(trace, "lp", x, axes, 1.0)


def shifted_log_sum_exp(trace: Trace, x: Tensor, top: Tensor, axes: Axes) -> Tensor:
    """log(sum(exp(x - top))). The terms that are exactly 1 are counted apart, or they would drown small ones."""
    wide = dtypes.computed_as(x.dtype)
    small = map_wide(trace, lambda t, m: where(equal(t - m, 0), 0, apply("exp", t - m)), x, top)
    rest = magnitude_sum(trace, small, axes)
    ties = magnitude_sum(trace, map_wide(trace, lambda t, m: equal(t - m, 0).cast(wide), x, top), axes)
    return trace.map(lambda r, n: apply("log1p", r + (n - 1)), rest, ties)


def reduced(trace: Trace, kind: Any, x: Tensor, axes: Axes, select_last: bool = False) -> Tensor:
    """Through the `Reduce` primitive. An empty set gives the identity; "argmax" and "argmin" have none."""

    def reduce(grouped: Tensor) -> Tensor:
        outer, count, inner = grouped.shape
        y = Tensor.empty((outer, inner), dtypes.INT64 if kind.startswith("arg") else x.dtype)
        if count:
            trace.emit(Reduce(trace.node, kind, trace.dense(grouped), y, select_last))
        elif kind in ("max", "min"):
            least, most = (0, 1) if x.dtype == dtypes.BOOL else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
            trace.fill(y, least if kind == "max" else most)
        else:
            trace.fill(y, kind == "prod")
        return y

    return _over(trace, x, axes, reduce)


def total(trace: Trace, x: Tensor, axes: Axes) -> Tensor:
    """The sum, as `dtypes.computed_as` says. It needs `Pool` for floats and `Reduce` for integers."""
    if x.dtype in dtypes.FLOATS:
        return pooled(trace, "sum", widened(trace, x), axes)
    return reduced(trace, "sum", x, axes) if count_over(x, axes) != 1 else x
