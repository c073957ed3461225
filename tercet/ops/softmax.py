"""Softmax, LogSoftmax and Hardmax."""

import numpy as np

from tercet.formula import Term, apply
from tercet.ops.definition import Call, LayoutRole, axis_of, operator
from tercet.ops.reducing import Axes, count_over, magnitude_sum, map_wide, pooled, reduced
from tercet.ops.trace import Trace
from tercet.primitives import Pool, Reduce
from tercet.tensor import Tensor


def _axes(call: Call, x: Tensor) -> range:
    """Before opset 13, every axis from `axis` on is flattened into one."""
    axis = axis_of(call["axis"], x.rank)
    return range(axis, axis + 1 if call.version >= 13 else x.rank)


def _exponentials(trace: Trace, x: Tensor, axes: Axes) -> tuple[Tensor, Tensor, Tensor]:
    """The maximum, exp(x - maximum), and the sum of those."""
    top = pooled(trace, "max", x, axes)
    powers = map_wide(trace, lambda t, m: apply("exp", t - m), x, top)
    return top, powers, magnitude_sum(trace, powers, axes)


def softmax_over(trace: Trace, x: Tensor, axes: Axes) -> Tensor:
    _, powers, sums = _exponentials(trace, x, axes)
    return trace.map(Term.__truediv__, powers, sums, dtype=x.dtype)


@operator("Softmax", needs=(Pool,), layout_role=LayoutRole.FOLLOWS)
def softmax(trace: Trace, call: Call, x: Tensor) -> Tensor:
    return softmax_over(trace, x, _axes(call, x))


@operator("LogSoftmax", needs=(Pool,), layout_role=LayoutRole.FOLLOWS)
def log_softmax(trace: Trace, call: Call, x: Tensor) -> Tensor:
    top, _, sums = _exponentials(trace, x, _axes(call, x))
    return trace.map(lambda t, m, s: t - m - s, x, top, trace.map(lambda s: apply("log", s), sums))


@operator("Hardmax", needs=(Reduce,))
def hardmax(trace: Trace, call: Call, x: Tensor) -> Tensor:
    if not x.size:
        return x
    axes = _axes(call, x)
    count = count_over(x, axes)
    flat = trace.reshape(
        x, (count_over(x, range(axes.start)), count, count_over(x, range(axes.stop, x.rank)))
    )
    positions = Tensor.constant(np.arange(count, dtype=np.int64)[:, None])
    best = reduced(trace, "argmax", flat, [1])
    y = trace.map(lambda a, b: apply("equal", a, b).cast(x.dtype), best, positions, dtype=x.dtype)
    return trace.reshape(y, x.shape)
