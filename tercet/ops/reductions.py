"""The Reduce operators, ArgMax and ArgMin."""

import math
from collections.abc import Callable

from tercet import dtypes
from tercet.errors import require
from tercet.formula import Term, apply, where
from tercet.ops.definition import Call, LayoutRole, axes_of, axis_of, integers, operator
from tercet.ops.elementwise import only_types
from tercet.ops.reducing import (
    Axes,
    as_type,
    count_over,
    magnitude_sum,
    map_wide,
    pooled,
    reduced,
    scalar,
    shifted_log_sum_exp,
    total,
)
from tercet.ops.trace import Trace
from tercet.primitives import Pool, Primitive, Reduce
from tercet.tensor import Tensor

Reduction = Callable[[Trace, Tensor, Axes], Tensor]


def _float_min(trace: Trace, x: Tensor, axes: Axes) -> Tensor:
    return trace.map(Term.__neg__, pooled(trace, "max", trace.map(Term.__neg__, x), axes))


def _log_sum_exp(trace: Trace, x: Tensor, axes: Axes) -> Tensor:
    top = pooled(trace, "max", x, axes)
    # Subtracting an infinite maximum would make NaN of an infinite result.
    shift = trace.map(lambda m: where(abs(m) < math.inf, m, 0), top)
    return trace.map(Term.__add__, shifted_log_sum_exp(trace, x, shift, axes), shift)


def _integer_mean(trace: Trace, x: Tensor, axes: Axes) -> Tensor:
    wide = dtypes.INT64 if x.dtype.kind == "i" else dtypes.UINT64
    sums = total(trace, as_type(trace, x, wide), axes)
    return trace.map(Term.__truediv__, sums, scalar(count_over(x, axes), wide))


def _squares(trace: Trace, x: Tensor) -> Tensor:
    return map_wide(trace, lambda t: t * t, x)


def _through_float64(reduction: Reduction) -> Reduction:
    return lambda trace, x, axes: reduction(trace, as_type(trace, x, dtypes.FLOAT64), axes)


_OF_FLOATS: dict[str, Reduction] = {
    "ReduceSum": total,
    "ReduceMean": lambda trace, x, axes: pooled(trace, "average", x, axes),
    "ReduceMax": lambda trace, x, axes: pooled(trace, "max", x, axes),
    "ReduceMin": _float_min,
    "ReduceL1": magnitude_sum,
    "ReduceL2": lambda trace, x, axes: pooled(trace, "lp", x, axes),
    "ReduceSumSquare": lambda trace, x, axes: magnitude_sum(trace, _squares(trace, x), axes),
    "ReduceLogSum": lambda trace, x, axes: trace.map(lambda s: apply("log", s), total(trace, x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}
_OF_OTHERS: dict[str, Reduction] = {
    "ReduceSum": total,
    "ReduceMean": _integer_mean,
    "ReduceMax": lambda trace, x, axes: reduced(trace, "max", x, axes),
    "ReduceMin": lambda trace, x, axes: reduced(trace, "min", x, axes),
    "ReduceProd": lambda trace, x, axes: reduced(trace, "prod", x, axes),
    "ReduceL1": lambda trace, x, axes: total(trace, trace.map(Term.__abs__, x), axes),
    "ReduceSumSquare": lambda trace, x, axes: total(trace, _squares(trace, x), axes),
    **{name: _through_float64(_OF_FLOATS[name]) for name in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")},
}


def _as_asked(call: Call, y: Tensor, axes: Axes) -> Tensor:
    return y if call["keepdims"] else y.permute([axis for axis in range(y.rank) if axis not in axes])


def _define(reductions: dict[str, Reduction], types: tuple, needs: tuple[type[Primitive], ...]) -> None:
    @operator(
        *reductions,
        deciding_inputs=(1,),
        refuses=only_types(types, 1),
        needs=needs,
        layout_role=LayoutRole.REDUCES,
    )
    def reduce(trace: Trace, call: Call, x: Tensor, axes: Tensor | None = None) -> Tensor:
        given = integers(axes) if axes else call.get("axes")
        chosen = axes_of(given or ([] if call.get("noop_with_empty_axes") else range(x.rank)), x.rank)
        y = reductions[call.op_type](trace, x, chosen)
        return _as_asked(call, as_type(trace, y, x.dtype), chosen)


_define(_OF_FLOATS, dtypes.FLOATS, (Pool,))
_define(_OF_OTHERS, dtypes.ARITHMETIC, (Reduce, Pool))


@operator("ArgMax", "ArgMin", needs=(Reduce,), layout_role=LayoutRole.REDUCES)
def arg_extreme(trace: Trace, call: Call, x: Tensor) -> Tensor:
    axis = axis_of(call["axis"], x.rank)
    require(x.shape[axis], f"axis {axis} is empty")
    y = reduced(trace, call.op_type.lower(), x, [axis], bool(call.get("select_last_index")))
    return _as_asked(call, y, [axis])
