"""Conversions between numeric types, and the tests for special values, which take the narrow types too."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from tercet import dtypes
from tercet.errors import require
from tercet.formula import Term, equal, is_nan, where
from tercet.graph.nodes import dtype_of, inputs_of
from tercet.ops import narrow
from tercet.ops.definition import Call, LayoutRole, expansion, operator
from tercet.ops.trace import Trace, leading_order
from tercet.tensor import Tensor


def empty_like(x: Tensor, dtype: np.dtype) -> Tensor:
    return Tensor.empty(x.shape, dtype, leading_order([x], x.rank))


def _refuses_text(node: ir.Node) -> str | None:
    source, target = (dtype_of(value) == dtypes.STRING for value in (*inputs_of(node), *node.outputs))
    return "kernels do not convert between strings and numbers" if source != target else None


@operator("Cast", since=6, layout_role=LayoutRole.FOLLOWS, refuses=_refuses_text)
def cast(trace: Trace, call: Call, x: Tensor) -> Tensor:
    dtype = call.output_types[0]
    if dtype == call.input_types[0]:
        return x
    saturate, mode = bool(call.get("saturate", 1)), call.choice("round_mode", "up", "down", "nearest")

    def convert(term: Term) -> Term:
        if call.version < 24 and dtype.name.endswith("fnuz") and term.dtype in dtypes.FLOATS:
            # Infinities did not saturate in these types until opset 24.
            term = where(abs(term) < math.inf, term, math.nan)
        return narrow.encode(term, dtype, saturate, mode)

    return narrow.map_values(trace, empty_like(x, dtype), convert, x)


@expansion("CastLike")
def cast_like(node: ir.Node) -> str:
    """As a Cast, it no longer depends on its second input, and so a constant folds."""
    target = inputs_of(node)[1].dtype
    assert target is not None
    return f"""<domain: "", opset_import: ["" : {node.version}]>
    CastLike <saturate, round_mode> (x, like) => (y) {{
        y = Cast <to = {int(target)}, saturate: int = @saturate, round_mode: string = @round_mode> (x)
    }}"""


@operator("BitCast", layout_role=LayoutRole.FOLLOWS)
def bit_cast(trace: Trace, call: Call, x: Tensor) -> Tensor:
    dtype = call.output_types[0]
    width = narrow.width_of(dtype)
    require(width == narrow.width_of(x.dtype), f"{x.dtype} and {dtype} differ in width")
    if dtype == dtypes.BOOL:
        # Kernels rely on a bool being 0 or 1.
        return trace.copy(x.as_bits(), empty_like(x, dtype))
    if width < 8:
        x = trace.map(lambda byte: byte & ((1 << width) - 1), x.as_bits())
    return replace(x, dtype=dtype)


@operator("IsNaN", layout_role=LayoutRole.FOLLOWS)
def detect_nan(trace: Trace, call: Call, x: Tensor) -> Tensor:
    return narrow.map_values(trace, empty_like(x, dtypes.BOOL), is_nan, x)


@operator("IsInf", layout_role=LayoutRole.FOLLOWS)
def detect_infinity(trace: Trace, call: Call, x: Tensor) -> Tensor:
    def detect(term: Term) -> Term:
        positive = equal(term, math.inf) & bool(call["detect_positive"])
        return positive | (equal(term, -math.inf) & bool(call["detect_negative"]))

    return narrow.map_values(trace, empty_like(x, dtypes.BOOL), detect, x)
