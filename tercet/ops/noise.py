"""Random draws. The host makes one fresh key for each call, and a kernel hashes it with each element's position.

So a draw is never folded into a constant, runs on any device, and does not depend on threads or layouts.
"""

import math
import random
import secrets
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from tercet import dtypes
from tercet.dtypes import FLOAT32, UINT64
from tercet.errors import require
from tercet.formula import Term, apply, where
from tercet.graph.nodes import EXTRA_SCHEMAS, attributes_of, constant_of, inputs_of, is_used
from tercet.ops import narrow
from tercet.ops.definition import Call, LayoutRole, expansion, host_operator, operator
from tercet.ops.ranges import counting
from tercet.ops.reducing import scalar
from tercet.ops.schemas import declare
from tercet.ops.trace import Trace
from tercet.tensor import Shape, Tensor

_FLOATS = "float double float16 bfloat16"
_FLOAT8S = "float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz"
_OTHERS = "uint8 uint16 uint32 uint64 int8 int16 int32 int64 string bool complex64 complex128"

# The seed is text, because ONNX gives some as floats and some as integers.
_KEY = declare("tercet.RandomKey", "", "key:K", {"K": "uint64"}, seed="")
_DRAW = declare(
    "tercet.Draw",
    "key:K like?:L",
    "y:T",
    {"K": "uint64", "L": f"{_FLOATS} {_OTHERS}", "T": _FLOATS},
    dtype=1,
    shape=OpSchema.AttrType.INTS,
    normal=0,
    mean=0.0,
    scale=1.0,
    low=0.0,
    high=1.0,
)
_DROP = declare(
    "tercet.Drop",
    "key:K x:T ratio?:R training:B",
    "y:T mask:B",
    {"K": "uint64", "T": f"{_FLOATS} {_FLOAT8S}", "R": f"{_FLOATS} {_FLOAT8S}", "B": "bool"},
)


def _shaped_as(model: onnx.TypeProto, element: int) -> onnx.TypeProto:
    result = onnx.TypeProto()
    result.CopyFrom(model)
    result.tensor_type.elem_type = element
    return result


def _infer_draw(context: Any) -> None:
    shape = context.get_attribute("shape")
    model = context.get_input_type(1) if shape is None else onnx.helper.make_tensor_type_proto(0, shape.ints)
    context.set_output_type(0, _shaped_as(model, context.get_attribute("dtype").i))


def _infer_drop(context: Any) -> None:
    context.set_output_type(0, context.get_input_type(1))
    context.set_output_type(1, _shaped_as(context.get_input_type(1), onnx.TensorProto.BOOL))


EXTRA_SCHEMAS["tercet", "Draw"].set_type_and_shape_inference_function(_infer_draw)
EXTRA_SCHEMAS["tercet", "Drop"].set_type_and_shape_inference_function(_infer_drop)


def _keyed(node: ir.Node, inputs: str, outputs: str, body: str) -> str:
    seed = attributes_of(node).get("seed", "")
    return f"""<domain: "", opset_import: ["" : 22, "tercet" : 1]>
    Random <shape, mean, scale, low, high> ({inputs}) => ({outputs}) {{
        key = tercet.RandomKey <seed = "{seed}"> ()
        {body}
    }}"""


def _output_type(node: ir.Node) -> int:
    return (
        attributes_of(node)["dtype"] if "dtype" in attributes_of(node) else int(inputs_of(node)[0].dtype or 0)
    )


@expansion("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def random_tensor(node: ir.Node) -> str:
    passed = ", ".join(f"{name}: float = @{name}" for name in ("mean", "scale", "low", "high"))
    chosen = f"dtype = {_output_type(node)}, normal = {int('Normal' in node.op_type)}"
    return _keyed(
        node, "like", "y", f"y = tercet.Draw <{chosen}, shape: ints = @shape, {passed}> (key, like)"
    )


@expansion("Bernoulli")
def bernoulli(node: ir.Node) -> str:
    body = f"""draw = tercet.Draw <dtype = 11> (key, p)
        chance = Cast <to = 11> (p)
        hit = Less(draw, chance)
        y = Cast <to = {_output_type(node)}> (hit)"""
    return _keyed(node, "p", "y", body)


def _may_train(node: ir.Node) -> bool:
    flag = node.inputs[2] if len(node.inputs) > 2 else None
    return flag is not None and ((value := constant_of(flag)) is None or bool(value.any()))


def _refuses_mask(node: ir.Node) -> str | None:
    return "it may draw a mask" if _may_train(node) or any(map(is_used, node.outputs[1:])) else None


@operator("Dropout", since=7, layout_role=LayoutRole.FOLLOWS, refuses=_refuses_mask)
def dropout(trace: Trace, call: Call, x: Tensor, *_: Tensor | None) -> Tensor:
    return x


@expansion("Dropout")
def dropout_with_mask(node: ir.Node) -> str:
    require((node.version or 0) >= 7, "Dropout is supported from opset 7")
    if _may_train(node):
        return _keyed(node, "x, ratio, training", "y, mask", "y, mask = tercet.Drop(key, x, ratio, training)")
    mask_type = int(inputs_of(node)[0].dtype or 0) if (node.version or 0) < 10 else onnx.TensorProto.BOOL
    return f"""<domain: "", opset_import: ["" : 22]>
    Dropout (x, ratio, training) => (y, mask) {{
        y = Identity(x)
        one = Constant <value_int = 1> ()
        kept = Cast <to = {mask_type}> (one)
        shape = Shape(x)
        mask = Expand(kept, shape)
    }}"""


@host_operator(_KEY)
def random_key(call: Call) -> int:
    """With a seed, every session yields the same series of keys."""
    if not call["seed"]:
        return secrets.randbits(64)
    if "series" not in call.memo:
        call.memo.setdefault("series", random.Random(call["seed"]))
    return call.memo["series"].getrandbits(64)


def _mixed(state: Term) -> Term:
    """The output function of SplitMix64 (Steele, Lea and Flood)."""
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)


def _hashes(trace: Trace, key: Tensor, shape: Shape) -> Tensor:
    require(key.size == 1, "the key must be a scalar")
    y = Tensor.empty(shape, UINT64)
    positions = counting(trace, y.size).view(y.shape, y.strides)
    return trace.map_into(
        y, lambda i, start: _mixed(start + i.cast(UINT64) * 0x9E3779B97F4A7C15), positions, key.view((), ())
    )


def _uniform(hashed: Term, dtype: np.dtype) -> Term:
    """In [0, 1), with no more bits than `dtype` holds, so that it never rounds up to 1."""
    bits = ml_dtypes.finfo(dtype).nmant + 1
    whole = (hashed >> (64 - bits)).cast(dtypes.INT32 if bits < 32 else dtypes.INT64)
    return whole.cast(dtypes.computed_as(dtype)) * 2.0**-bits


def _normal(hashed: Term, dtype: np.dtype) -> Term:
    """By the Box-Muller transform."""
    first, second = (_uniform(word, dtypes.computed_as(dtype)) for word in (hashed, _mixed(hashed)))
    return apply("sqrt", apply("log", 1 - first) * -2) * apply("cos", second * math.tau)


@operator(_DRAW)
def draw(trace: Trace, call: Call, key: Tensor, like: Tensor | None = None) -> Tensor:
    dtype = call.output_types[0]

    def value(hashed: Term) -> Term:
        if call["normal"]:
            return _normal(hashed, dtype) * call["scale"] + call["mean"]
        return _uniform(hashed, dtype) * (call["high"] - call["low"]) + call["low"]

    return trace.map(value, _hashes(trace, key, like.shape if like else tuple(call["shape"])), dtype=dtype)


@operator(_DROP, deciding_inputs=(2, 3))
def drop(
    trace: Trace, call: Call, key: Tensor, x: Tensor, ratio: Tensor | None, training: Tensor
) -> list[Tensor]:
    require(
        training.size == 1 and (ratio is None or ratio.size == 1), "ratio and training_mode must be scalars"
    )
    if not training.array().item():
        return [x, scalar(True, dtypes.BOOL).broadcast_to(x.shape)]
    share = 0.5 if ratio is None else float(ratio.array().item())
    require(0 <= share < 1, f"ratio is {share}; it must be in [0, 1)")
    hashes, threshold = _hashes(trace, key, x.shape), scalar(share, FLOAT32)
    mask = trace.map(
        lambda hashed, least: _uniform(hashed, FLOAT32) >= least, hashes, threshold, dtype=dtypes.BOOL
    )

    def scaled(term: Term, kept: Term, gain: Term) -> Term:
        return narrow.encode(term * where(kept, gain, 0), x.dtype)

    gain = scalar(1 / (1 - share), x.dtype if x.dtype == dtypes.FLOAT64 else FLOAT32)
    return [narrow.map_values(trace, Tensor.empty(x.shape, x.dtype), scaled, x, mask, gain), mask]
