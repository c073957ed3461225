"""com.microsoft's activations and quantizers, which ONNX has since gained under names of its own."""

import onnx_ir as ir

from tercet.ops.definition import expansion
from tercet.ops.schemas import declare

_FLOATS = {"T": "float float16 bfloat16 double"}
_QUANTIZED = "uint8 int8 uint16 int16 uint4 int4"


def _function(opset: int, inputs: str, body: str) -> str:
    return f'<domain: "", opset_import: ["" : {opset}]> Alias <alpha, axis> ({inputs}) => (y) {{ {body} }}'


@expansion(
    declare("com.microsoft.Gelu", "X:T", "Y:T", _FLOATS),
    declare("com.microsoft.BiasGelu", "A:T B:T", "C:T", _FLOATS),
    declare("com.microsoft.FastGelu", "X:T bias?:T", "Y:T", _FLOATS),
)
def gelu(node: ir.Node) -> str:
    call = 'Gelu <approximate = "tanh">' if node.op_type == "FastGelu" else "Gelu"
    body = f"biased = Add(x, bias) y = {call}(biased)" if any(node.inputs[1:]) else f"y = {call}(x)"
    return _function(20, "x, bias", body)


@expansion(declare("com.microsoft.QuickGelu", "X:T", "Y:T", _FLOATS, alpha=1.702))
def quick_gelu(node: ir.Node) -> str:
    return _function(24, "x", "y = Swish <alpha: float = @alpha> (x)")


@expansion(
    declare(
        "com.microsoft.QuantizeLinear",
        "x:T1 y_scale:T1 y_zero_point?:T2",
        "y:T2",
        {"T1": "float float16", "T2": _QUANTIZED},
        axis=1,
    ),
    declare(
        "com.microsoft.DequantizeLinear",
        "x:T1 x_scale:T2 x_zero_point?:T1",
        "y:T2",
        {"T1": f"{_QUANTIZED} int32", "T2": "float float16"},
        axis=1,
    ),
)
def quantizer(node: ir.Node) -> str:
    return _function(21, "x, scale, zero", f"y = {node.op_type} <axis: int = @axis> (x, scale, zero)")
