"""Softmax, LogSoftmax and Hardmax."""

from tercet.formula import Term, apply, equal
from tercet.ops.definition import Call, LayoutRole, axis_of, operator
from tercet.ops.gathers import counting
from tercet.ops.reducing import (
    Axes,
    count_over,
    magnitude_sum,
    map_wide,
    pooled,
    reduced,
    shifted_log_sum_exp,
)
from tercet.ops.trace import Trace
from tercet.primitives import Pool, Reduce
from tercet.tensor import Tensor


def _axes(call: Call, x: Tensor) -> range:
    """Before opset 13, every axis from `axis` on is flattened into one."""
    axis = axis_of(call["axis"], x.rank)
    return range(axis, axis + 1 if call.version >= 13 else x.rank)


def softmax_over(trace: Trace, x: Tensor, axes: Axes) -> Tensor:
    powers = map_wide(trace, lambda t, top: apply("exp", t - top), x, pooled(trace, "max", x, axes))
    return trace.map(Term.__truediv__, powers, magnitude_sum(trace, powers, axes), dtype=x.dtype)


@operator("Softmax", needs=(Pool,), layout_role=LayoutRole.FOLLOWS)
def softmax(trace: Trace, call: Call, x: Tensor) -> Tensor:
    return softmax_over(trace, x, _axes(call, x))


@operator("LogSoftmax", needs=(Pool,), layout_role=LayoutRole.FOLLOWS)
def log_softmax(trace: Trace, call: Call, x: Tensor) -> Tensor:
    axes = _axes(call, x)
    top = pooled(trace, "max", x, axes)
    return trace.map(lambda t, m, s: t - m - s, x, top, shifted_log_sum_exp(trace, x, top, axes))


@operator("Hardmax", needs=(Reduce,), layout_role=LayoutRole.FOLLOWS)
def hardmax(trace: Trace, call: Call, x: Tensor) -> Tensor:
    if not x.size:
        return x
    axes = _axes(call, x)
    flat = trace.reshape(x, (*x.shape[: axes.start], count_over(x, axes), *x.shape[axes.stop :]))
    best = reduced(trace, "argmax", flat, [axes.start])
    positions = counting(count_over(x, axes), trailing_axes=x.rank - axes.stop)
    y = Tensor.empty(flat.shape, x.dtype, flat.order)
    return trace.reshape(trace.map_into(y, lambda a, b: equal(a, b).cast(x.dtype), best, positions), x.shape)
