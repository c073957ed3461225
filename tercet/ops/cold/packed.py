"""DequantizePacked. Its GGUF formats and their codebooks are left to onnx.reference."""

import numpy as np
import onnx_ir as ir

from tercet.graph.nodes import inputs_of
from tercet.ops.cold.adapter import cold, reference
from tercet.ops.definition import Call, operator
from tercet.ops.trace import Trace
from tercet.tensor import Tensor


@cold("DequantizePacked")
def dequantize_packed(call: Call, x: np.ndarray) -> np.ndarray:
    return reference(call, x)[0]


def _refuses_variables(node: ir.Node) -> str | None:
    return "its input is not a constant" if inputs_of(node)[0].const_value is None else None


@operator("DequantizePacked", refuses=_refuses_variables)
def dequantize_weights(trace: Trace, call: Call, x: Tensor) -> Tensor:
    """Weights, which are its usual input, are decoded once and not on every run."""

    def decode(packed: Tensor) -> Tensor:
        with np.errstate(all="ignore"):
            return Tensor.constant(dequantize_packed(call, packed.array()))

    return trace.once((call["format"], *call["shape"], call["output_dtype"]), decode, x)
