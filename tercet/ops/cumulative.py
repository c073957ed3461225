"""Running totals along one axis."""

from typing import Any

from tercet.errors import require
from tercet.ops.definition import Call, LayoutRole, axis_of, integers, operator
from tercet.ops.reducing import around_in_order
from tercet.ops.trace import Trace
from tercet.primitives import Accumulate
from tercet.tensor import Tensor

_KINDS: dict[str, Any] = {"CumSum": "sum", "CumProd": "prod", "LogCumSumExp": "logsumexp"}


@operator(*_KINDS, deciding_inputs=(1,), needs=(Accumulate,), layout_role=LayoutRole.FOLLOWS)
def cumulative(trace: Trace, call: Call, x: Tensor, given: Tensor | None = None) -> Tensor:
    require(given is None or given.size == 1, "axis must be a scalar")
    axis = axis_of(integers(given)[0] if given else call["axis"], x.rank)
    if not x.size:
        return x
    y, length, kind = Tensor.empty(x.shape, x.dtype, x.order), x.shape[axis], _KINDS[call.op_type]
    source, target = (trace.dense(around_in_order(trace, tensor, axis, x.order)) for tensor in (x, y))
    if call.choice("reverse", 0, 1):
        source, target = (tensor.slice(1, length - 1, length, -1) for tensor in (source, target))
    if call.choice("exclusive", 0, 1):
        trace.fill(target.slice(1, 0, 1), kind == "prod")
        source, target = source.slice(1, 0, length - 1), target.slice(1, 1, length - 1)
    trace.emit(Accumulate(call.label, kind, source, target))
    return y
