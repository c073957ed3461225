"""Pooling, and the reductions that are a global pool in disguise."""

import math
from typing import Any

from tercet import dtypes
from tercet.errors import require
from tercet.ops.definition import Call, LayoutRole, axes_of, integers, operator
from tercet.ops.elementwise import only_types
from tercet.ops.trace import Trace
from tercet.ops.window import per_axis, sliding_window
from tercet.primitives import Pool, Window
from tercet.tensor import Layout, Tensor, order_of

_KINDS: dict[str, Any] = {"MaxPool": "max", "AveragePool": "average", "LpPool": "lp"}


def _exponent(call: Call) -> float:
    p = float(call.get("p", 2))
    require(0 < p < math.inf, f"p is {p:g}; it must be positive")
    return p


def _fill_empty(trace: Trace, kind: str, y: Tensor) -> None:
    trace.fill(y, dtypes.lowest(y.dtype) if kind == "max" else 0)


@operator(*_KINDS, layout_role=LayoutRole.SENSITIVE)
def pool(trace: Trace, call: Call, x: Tensor) -> list[Tensor]:
    kind, layout = _KINDS[call.op_type], call.layout or "NCHW"
    require(call.get("kernel_shape"), "attribute kernel_shape is missing")
    kernel = per_axis(call, "kernel_shape", max(x.rank - 2, 1), 1)
    window, extents = sliding_window(call, x.shape[2:], kernel)
    order = order_of(layout, x.rank)
    y = Tensor.empty(x.shape[:2] + extents, x.dtype, order)
    indices = Tensor.empty(y.shape, dtypes.INT64, order) if call.wants(1) else None
    options = (bool(call.choice("storage_order", 0, 1)), bool(call.get("count_include_pad")), _exponent(call))
    if x.size:
        trace.emit(Pool(call.label, kind, layout, window, trace.dense(x, order), y, indices, *options))
    else:
        _fill_empty(trace, kind, y)
        if indices:
            trace.fill(indices, -1)
    return [y, indices] if indices else [y]


def _pool_planes(trace: Trace, call: Call, kind: Any, layout: Layout, x: Tensor) -> Tensor:
    """Reduce x [N, C, ...] over all but its first two axes."""
    y = Tensor.empty(x.shape[:2] + (1,) * (x.rank - 2), x.dtype, order_of(layout, x.rank))
    plane, order = math.prod(x.shape[2:]), order_of(layout, 3)
    if plane:
        planes = trace.reshape(trace.dense(x, order_of(layout, x.rank)), (*x.shape[:2], plane))
        results = trace.dense(trace.reshape(y, (*x.shape[:2], 1)), order)
        window = Window((plane,), (1,), (1,), (0,), (0,))
        trace.emit(
            Pool(call.label, kind, layout, window, trace.dense(planes, order), results, p=_exponent(call))
        )
    elif kind == "average":
        trace.fill(y, math.nan)
    else:
        _fill_empty(trace, kind, y)
    return y


@operator(*(f"Global{name}" for name in _KINDS), layout_role=LayoutRole.SENSITIVE)
def global_pool(trace: Trace, call: Call, x: Tensor) -> Tensor:
    require(x.rank >= 2, "the input must have a batch axis and a channel axis")
    return _pool_planes(trace, call, _KINDS[call.op_type.removeprefix("Global")], call.layout or "NCHW", x)


@operator("ReduceMean", "ReduceMax", deciding_inputs=(1,), refuses=only_types(dtypes.FLOATS, 1))
def reduce(trace: Trace, call: Call, x: Tensor, axes: Tensor | None = None) -> Tensor:
    """Exporters write global pooling this way. The pool's layout is whichever needs no copy."""
    given = integers(axes) if axes else call.get("axes")
    if not given and call.get("noop_with_empty_axes"):
        return x
    chosen = axes_of(given or range(x.rank), x.rank)
    reduced, kept = [axis for axis in x.order if axis in chosen], [a for a in x.order if a not in chosen]
    first = min((x.order.index(axis) for axis in reduced if x.shape[axis] != 1), default=x.rank)
    outer = [axis for axis in kept if x.order.index(axis) < first]
    groups = (outer, kept[len(outer) :], reduced)
    grouped = trace.reshape(
        x.permute(kept + reduced), [math.prod(x.shape[a] for a in group) for group in groups]
    )
    kind = "average" if call.op_type == "ReduceMean" else "max"
    y = _pool_planes(trace, call, kind, "NHWC" if grouped.shape[1] > 1 else "NCHW", grouped)
    y = trace.reshape(y, [x.shape[axis] for axis in kept]).permute([kept.index(a) for a in sorted(kept)])
    for axis in sorted(reduced) if call["keepdims"] else ():
        y = y.unsqueeze(axis)
    return y
