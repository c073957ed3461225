"""Pooling, over windows and over whole planes."""

import math
from typing import Any

from tercet import dtypes
from tercet.errors import require
from tercet.ops.definition import Call, LayoutRole, operator
from tercet.ops.trace import Trace
from tercet.ops.window import per_axis, refuses_high_rank, sliding_window
from tercet.primitives import Pool, Window
from tercet.tensor import Layout, Tensor, order_of

_KINDS: dict[str, Any] = {"MaxPool": "max", "AveragePool": "average", "LpPool": "lp"}


def _exponent(call: Call) -> float:
    p = float(call.get("p", 2))
    require(0 < p < math.inf, f"p is {p:g}; it must be positive")
    return p


def _fill_empty(trace: Trace, kind: str, y: Tensor) -> None:
    trace.fill(y, dtypes.lowest(y.dtype) if kind == "max" else 0)


@operator(*_KINDS, layout_role=LayoutRole.SENSITIVE, refuses=refuses_high_rank)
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


def pool_planes(trace: Trace, kind: Any, layout: Layout, x: Tensor, p: float = 2.0) -> Tensor:
    """Reduce x [N, C, ...] over all but its first two axes."""
    y = Tensor.empty(x.shape[:2] + (1,) * (x.rank - 2), x.dtype, order_of(layout, x.rank))
    plane, order = math.prod(x.shape[2:]), order_of(layout, 3)
    if plane:
        planes = trace.reshape(trace.dense(x, order_of(layout, x.rank)), (*x.shape[:2], plane))
        results = trace.dense(trace.reshape(y, (*x.shape[:2], 1)), order)
        window = Window((plane,), (1,), (1,), (0,), (0,))
        trace.emit(Pool(trace.node, kind, layout, window, trace.dense(planes, order), results, p=p))
    elif kind == "average":
        trace.fill(y, math.nan)
    else:
        _fill_empty(trace, kind, y)
    return y


@operator(*(f"Global{name}" for name in _KINDS), layout_role=LayoutRole.SENSITIVE)
def global_pool(trace: Trace, call: Call, x: Tensor) -> Tensor:
    require(x.rank >= 2, "the input must have a batch axis and a channel axis")
    kind = _KINDS[call.op_type.removeprefix("Global")]
    return pool_planes(trace, kind, call.layout or "NCHW", x, _exponent(call))
