"""com.microsoft's MatMulNBits: a float matrix times weights of 2, 4 or 8 bits, quantized in blocks."""

import numpy as np
import onnx_ir as ir
from onnx.defs import OpSchema

from tercet import primitives
from tercet.dtypes import FLOAT32, UINT8
from tercet.errors import require
from tercet.graph.nodes import attributes_of
from tercet.ops.definition import Call, operator
from tercet.ops.dense import matmul
from tercet.ops.quantized_products import with_bias
from tercet.ops.schemas import declare
from tercet.ops.trace import Trace
from tercet.tensor import Tensor

_N_BITS = declare(
    "com.microsoft.MatMulNBits",
    "A:T1 B:T2 scales:T1 zero_points?:T3 g_idx?:T4 bias?:T1",
    "Y:T1",
    {"T1": "float float16 bfloat16", "T2": "uint8", "T3": "uint8 float float16 bfloat16", "T4": "int32"},
    K=OpSchema.AttrType.INT,
    N=OpSchema.AttrType.INT,
    block_size=OpSchema.AttrType.INT,
    bits=4,
    accuracy_level=0,
    weight_prepacked=0,
)


def _refuses_n_bits(node: ir.Node) -> str | None:
    attributes = attributes_of(node)
    if missing := [name for name in ("K", "N", "block_size") if name not in attributes]:
        return f"attribute {missing[0]} is missing"
    if attributes["bits"] not in (2, 4, 8):
        return f"bits={attributes['bits']} is not supported; it can be 2, 4, 8"
    if attributes["weight_prepacked"]:
        return "weight_prepacked is not supported"
    return "the input g_idx is not supported" if any(node.inputs[4:5]) else None


def _unpacked(trace: Trace, packed: Tensor, bits: int) -> Tensor:
    """The codes in each row of bytes, lowest bits first."""
    shifts = Tensor.constant(np.arange(0, 8, bits, dtype=UINT8))
    codes = Tensor.empty((*packed.shape, shifts.size), UINT8)
    trace.map_into(
        codes, lambda byte, shift: (byte >> shift) & ((1 << bits) - 1), packed.unsqueeze(2), shifts
    )
    return trace.reshape(codes, (packed.shape[0], packed.shape[1] * shifts.size))


@operator(_N_BITS, refuses=_refuses_n_bits, needs=(primitives.MatMul,))
def matmul_n_bits(
    trace: Trace,
    call: Call,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """The weights are dequantized. `accuracy_level` only permits less precision, so it is not used."""
    depth, width, block, bits = call["K"], call["N"], call["block_size"], call["bits"]
    require(depth > 0 and width > 0, "K and N must be positive")
    require(block >= 16 and block.bit_count() == 1, "block_size must be a power of 2, at least 16")
    require(a.shape[-1:] == (depth,), f"the last dimension of A must be {depth}")
    blocks = -(-depth // block)
    expected = (width, blocks, block * bits // 8)
    is_valid = b.rank == 3 and all(extent in (0, wanted) for extent, wanted in zip(b.shape, expected))
    require(is_valid, f"B must have shape {list(expected)}")
    if not b.size:
        # Empty weights stand for a projection that is left out.
        return with_bias(trace, trace.fill(Tensor.empty((*a.shape[:-1], width), a.dtype)), bias, a.dtype)

    def rows_of(tensor: Tensor, length: int, name: str) -> Tensor:
        require(tensor.shape in ((width, length), (width * length,)), f"{name} needs shape {[width, length]}")
        return trace.reshape(tensor, (width, length))

    def dequantize(packed: Tensor, steps: Tensor, offsets: Tensor | None = None) -> Tensor:
        codes = _unpacked(trace, trace.reshape(packed, (width, packed.size // width)), bits)
        if offsets is None:
            offsets = Tensor.constant(np.full((1, 1), 1 << (bits - 1), UINT8))
        elif offsets.dtype == UINT8:
            offsets = _unpacked(trace, rows_of(offsets, -(-blocks * bits // 8), "zero_points"), bits)
            offsets = offsets.slice(1, 0, blocks)
        else:
            offsets = rows_of(offsets, blocks, "zero_points")
        weights = trace.map(
            lambda code, step, offset: (code.cast(FLOAT32) - offset.cast(FLOAT32)) * step,
            trace.reshape(codes, (width, blocks, block)),
            rows_of(steps, blocks, "scales").unsqueeze(2),
            offsets.unsqueeze(2),
            dtype=a.dtype,
        )
        return trace.reshape(weights, (width, blocks * block))

    weights = trace.once(("dequantized", bits), dequantize, b, scales, *filter(None, [zeros]))
    return with_bias(trace, matmul(trace, call, a, weights.slice(1, 0, depth).permute((1, 0))), bias, a.dtype)
