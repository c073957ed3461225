"""Products of quantized tensors. Integers are widened to int32, so their sums are exact."""

import numpy as np
import onnx_ir as ir

from tercet import primitives
from tercet.dtypes import FLOAT32, INT32
from tercet.errors import require
from tercet.formula import Term
from tercet.ops import narrow
from tercet.ops.casts import empty_like
from tercet.ops.definition import Call, LayoutRole, expansion, operator
from tercet.ops.dense import conv, matmul
from tercet.ops.quantize import centred, quantized
from tercet.ops.schemas import declare
from tercet.ops.trace import Trace
from tercet.tensor import Tensor

_MATMUL = {"needs": (primitives.MatMul,)}
_CONV = {"needs": (primitives.Conv,), "layout_role": LayoutRole.SENSITIVE}


def _scalar(parameter: Tensor | None) -> Tensor | None:
    if parameter is None:
        return None
    require(parameter.size == 1, f"a scale or zero point of shape {list(parameter.shape)} must be a scalar")
    return parameter.view((), ())


def _along(parameter: Tensor | None, x: Tensor, axis: int) -> Tensor | None:
    """A scale or zero point that is one value, or one for each index of x's `axis`, counted from the end."""
    if parameter is None or parameter.size == 1 or x.rank < -axis:
        return _scalar(parameter)
    extent = x.shape[axis]
    require(parameter.shape == (extent,), f"a scale or zero point must be a scalar or have shape [{extent}]")
    return parameter.view((extent,) + (1,) * (-axis - 1), parameter.strides + (0,) * (-axis - 1))


def _per_line(parameter: Tensor | None, x: Tensor, axis: int) -> Tensor | None:
    """The same for a matrix's rows (-2) or columns (-1), which may differ across the batch too."""
    if x.rank < 2 or parameter is None or parameter.size == 1:
        return _scalar(parameter)
    if parameter.rank == 1:
        return _along(parameter, x, axis)
    require(parameter.shape[-3 - axis] == 1, "a scale or zero point cannot vary along the summed axis")
    parameter.broadcast_to(x.shape)
    return parameter


def _widened(trace: Trace, x: Tensor, zero: Tensor | None) -> Tensor:
    def widen(*operands: Tensor) -> Tensor:
        wide = INT32 if narrow.is_integer(x.dtype) else FLOAT32
        return narrow.map_values(trace, empty_like(x, wide), centred, *operands)

    return trace.once("widened", widen, x, *filter(None, [zero]))


@operator("MatMulInteger", **_MATMUL)
def matmul_integer(
    trace: Trace, call: Call, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    a, b = _widened(trace, a, _per_line(a_zero, a, -2)), _widened(trace, b, _per_line(b_zero, b, -1))
    if a.dtype != b.dtype:
        a, b = (t if t.dtype == FLOAT32 else trace.copy(t, empty_like(t, FLOAT32)) for t in (a, b))
    return matmul(trace, call, a, b)


def _line_scales(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> list[Tensor]:
    """The two scales, laid out to broadcast against the product, from which a vector drops an axis."""
    rows, columns = _per_line(a_scale, a, -2), _per_line(b_scale, b, -1)
    assert rows and columns
    return [
        rows.select(rows.rank - 1, 0) if b.rank == 1 and rows.rank else rows,
        columns.select(columns.rank - 2, 0) if a.rank == 1 and columns.rank > 1 else columns,
    ]


def _requantized(trace: Trace, sums: Tensor, scales: list, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    def requantize(total: Term, zero: Term, factor: Term) -> Term:
        return quantized(total.cast(FLOAT32) * factor, zero, y_zero.dtype)

    divisor, zero = _scalar(y_scale), _scalar(y_zero)
    assert divisor and zero
    factors = trace.map(lambda first, second, last: first * second / last, *scales, divisor, dtype=FLOAT32)
    return narrow.map_values(trace, empty_like(sums, zero.dtype), requantize, sums, zero, factors)


@operator("QLinearMatMul", **_MATMUL)
def qlinear_matmul(trace: Trace, call: Call, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    sums = matmul_integer(trace, call, a, b, a_zero, b_zero)
    return _requantized(trace, sums, _line_scales(a, a_scale, b, b_scale), y_scale, y_zero)


@operator("ConvInteger", **_CONV)
def conv_integer(
    trace: Trace,
    call: Call,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    x, w = _widened(trace, x, _scalar(x_zero)), _widened(trace, w, _along(w_zero, w, -max(w.rank, 1)))
    return conv(trace, call, x, w, bias)


@operator("QLinearConv", **_CONV)
def qlinear_conv(trace: Trace, call: Call, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    sums = conv_integer(trace, call, x, w, x_zero, w_zero, *bias)
    return _requantized(
        trace, sums, [_scalar(x_scale), _along(w_scale, sums, 1 - sums.rank)], y_scale, y_zero
    )


def with_bias(trace: Trace, y: Tensor, bias: Tensor | None, dtype: np.dtype) -> Tensor:
    if bias is None:
        return y if y.dtype == dtype else trace.copy(y, empty_like(y, dtype))
    require(bias.shape == y.shape[-1:], f"the bias must have shape {list(y.shape[-1:])}")
    return trace.map(Term.__add__, y, bias, dtype=dtype)


_BYTES = "int8 uint8"
_TO_FLOAT = declare(
    "com.microsoft.MatMulIntegerToFloat",
    "A:T1 B:T2 a_scale:T3 b_scale:T3 a_zero_point?:T1 b_zero_point?:T2 bias?:T3",
    "Y:T3",
    {"T1": _BYTES, "T2": _BYTES, "T3": "float float16"},
)
_DYNAMIC = declare(
    "com.microsoft.DynamicQuantizeMatMul",
    "A:T1 B:T2 b_scale:T1 b_zero_point?:T2 bias?:T1",
    "Y:T1",
    {"T1": "float", "T2": _BYTES},
)


@operator(_TO_FLOAT, **_MATMUL)
def matmul_integer_to_float(
    trace: Trace,
    call: Call,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = matmul_integer(trace, call, a, b, a_zero, b_zero)
    scales = _line_scales(a, a_scale, b, b_scale)
    y = trace.map(
        lambda total, first, second: total.cast(FLOAT32) * (first * second), sums, *scales, dtype=FLOAT32
    )
    return with_bias(trace, y, bias, a_scale.dtype)


@expansion(_DYNAMIC)
def dynamic_quantize_matmul(node: ir.Node) -> str:
    return """<domain: "", opset_import: ["" : 11, "com.microsoft" : 1]>
    DynamicQuantizeMatMul (x, b, b_scale, b_zero, bias) => (y) {
        a, a_scale, a_zero = DynamicQuantizeLinear(x)
        y = com.microsoft.MatMulIntegerToFloat(a, b, a_scale, b_scale, a_zero, b_zero, bias)
    }"""
