"""QuantizeLinear and DequantizeLinear, per tensor, per axis or in blocks, and DynamicQuantizeLinear."""

from collections.abc import Callable

import ml_dtypes
import numpy as np
import onnx_ir as ir

from tercet import dtypes
from tercet.dtypes import FLOAT32, INT32, UINT8
from tercet.errors import require
from tercet.formula import Term, apply, equal, maximum, minimum, where
from tercet.ops import narrow
from tercet.ops.casts import empty_like
from tercet.ops.definition import Call, LayoutRole, axis_of, operator
from tercet.ops.reducing import pooled, scalar
from tercet.ops.trace import Trace
from tercet.primitives import Pool
from tercet.tensor import Tensor

_PRECISIONS = {int(ir.DataType.from_numpy(dtype)): dtype for dtype in dtypes.FLOATS}


def quantized(scaled: Term, zero: Term | None, dtype: np.dtype, saturate: bool = True) -> Term:
    """Rounds, adds the zero point and saturates. An integer type takes NaN as its lowest value."""
    is_integer = narrow.is_integer(dtype)
    value = apply("rint", scaled) if is_integer else scaled
    if zero is not None:
        value = value + zero.cast(dtypes.computed_as(value.dtype))
    if is_integer:
        limits = ml_dtypes.iinfo(dtype)
        value = where(value > limits.min, minimum(value, limits.max), limits.min).cast(INT32)
    return narrow.encode(value, dtype, saturate)


def centred(x: Term, zero: Term | None = None) -> Term:
    """x less its zero point, as int32 or float32."""
    wide = FLOAT32 if x.dtype in dtypes.FLOATS else INT32
    return x.cast(wide) if zero is None else x.cast(wide) - zero.cast(wide)


def _map_granules(
    trace: Trace, call: Call, function: Callable[..., Term], x: Tensor, scale: Tensor, zero: Tensor | None
) -> Tensor:
    """`function` of each element of x, its scale and, if there is one, its zero point."""
    y = empty_like(x, call.output_types[0])
    parameters = [scale] if zero is None else [scale, zero]
    if all(tensor.size == 1 for tensor in parameters):
        return narrow.map_values(trace, y, function, x, *(tensor.view((), ()) for tensor in parameters))
    require(parameters[-1].shape == scale.shape, "the scale and the zero point must have the same shape")
    axis, block = axis_of(call.get("axis", 1), x.rank), call.get("block_size", 0)
    require(block >= 0, "block_size is negative")
    extent = x.shape[axis]
    if not block:
        require(scale.shape == (extent,), f"the scale must be a scalar or have shape [{extent}]")
        shape = (extent,) + (1,) * (x.rank - 1 - axis)
        return narrow.map_values(trace, y, function, x, *(trace.reshape(t, shape) for t in parameters))

    whole, rest = divmod(extent, block)
    shape = (*x.shape[:axis], whole + bool(rest), *x.shape[axis + 1 :])
    require(scale.shape == shape, f"with blocks of {block}, the scale must have shape {list(shape)}")
    for first, count, length in ((0, whole, block), (whole, 1, rest)):
        if count and length:
            split = (*x.shape[:axis], count, length, *x.shape[axis + 1 :])
            target, source = (
                trace.reshape(t.slice(axis, first * block, count * length), split) for t in (y, x)
            )
            shared = (t.slice(axis, first, count).unsqueeze(axis + 1) for t in parameters)
            narrow.map_values(trace, target, function, source, *shared)
    return y


def _precision_of(call: Call, scale: Tensor) -> np.dtype:
    """The type of the division. Before opset 23 named it, runtimes divided 16-bit floats in float32."""
    if chosen := call.choice("precision", 0, *_PRECISIONS):
        return _PRECISIONS[chosen]
    if scale.dtype == INT32:
        return dtypes.FLOAT64
    return scale.dtype if scale.dtype in dtypes.FLOATS and call.version >= 23 else FLOAT32


@operator("QuantizeLinear", layout_role=LayoutRole.FOLLOWS)
def quantize_linear(trace: Trace, call: Call, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype, precision = call.output_types[0], _precision_of(call, scale)

    def quantize(term: Term, step: Term, offset: Term | None = None) -> Term:
        scaled = (term.cast(precision) / step.cast(precision)).cast(precision)
        return quantized(scaled, offset, dtype, bool(call.get("saturate", 1)))

    return _map_granules(trace, call, quantize, x, scale, zero)


@operator("DequantizeLinear", layout_role=LayoutRole.FOLLOWS)
def dequantize_linear(
    trace: Trace, call: Call, x: Tensor, scale: Tensor, zero: Tensor | None = None
) -> Tensor:
    def dequantize(term: Term, step: Term, offset: Term | None = None) -> Term:
        return centred(term, offset).cast(FLOAT32) * step

    return _map_granules(trace, call, dequantize, x, scale, zero)


@operator("DynamicQuantizeLinear", needs=(Pool,), layout_role=LayoutRole.FOLLOWS)
def dynamic_quantize_linear(trace: Trace, call: Call, x: Tensor) -> list[Tensor]:
    # How far the values reach above and below 0.
    above, below = (
        pooled(trace, "max", side, range(x.rank)).view((), ()) if x.size else scalar(0, FLOAT32)
        for side in (x, trace.map(Term.__neg__, x))
    )

    def scale_of(high: Term, low: Term) -> Term:
        span = maximum(high, 0) + maximum(low, 0)
        return where(equal(span, 0), 1, span / 255)

    scale = trace.map(scale_of, above, below)
    zero = trace.map(lambda low, step: quantized(low / step, None, UINT8), below, scale, dtype=UINT8)
    y = trace.map(
        lambda term, step, offset: quantized(term / step, offset, UINT8), x, scale, zero, dtype=UINT8
    )
    return [y, scale, zero]
