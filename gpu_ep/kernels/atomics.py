"""Intrinsics for threads that share a cell of global memory, or that vote within a warp.

A cell is read and swapped as unsigned bits, so that a NaN equals itself.
"""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from gpu_ep.kernels.arithmetic import I32, CudaEmitter, Operand, add, call, convert, lanewise, ptx
from gpu_ep.kernels.binding import Pointer, Value, intrinsic
from gpu_ep.kernels.packs import lanes_of
from tercet import dtypes
from tercet.formula_llvm import element_type

GLOBAL_SPACE = 1
_UINT32 = np.dtype(np.uint32)


@intrinsic
def to_bits(builder: ir.IRBuilder, value: Operand, dtype: np.dtype) -> Value:
    """How memory holds the value as a `dtype`."""
    bits = dtypes.bits_of(dtype)

    def emit(_: np.dtype, scalar: ir.Value) -> ir.Value:
        is_half = dtype in dtypes.HALVES
        return (
            CudaEmitter(builder).narrow(scalar, dtype)
            if is_half
            else builder.bitcast(scalar, element_type(bits))
        )

    return lanewise(builder, emit, (value,), dtypes.computed_as(dtype), bits)


@intrinsic
def from_bits(builder: ir.IRBuilder, bits: Value, dtype: np.dtype) -> Value:
    def emit(_: np.dtype, scalar: ir.Value) -> ir.Value:
        is_half = dtype in dtypes.HALVES
        return (
            CudaEmitter(builder).widen(scalar, dtype)
            if is_half
            else builder.bitcast(scalar, element_type(dtype))
        )

    return lanewise(builder, emit, (bits,), result=dtypes.computed_as(dtype))


def _in_global(builder: ir.IRBuilder, cell: Pointer) -> ir.Value:
    return builder.addrspacecast(cell.address, cell.address.type.pointee.as_pointer(GLOBAL_SPACE))


def _access(builder: ir.IRBuilder, text: str, cell: Pointer, *operands: Operand) -> Value:
    """An instruction on a cell, with operands of its type. `{}` stands for the number of bits."""
    bits = dtypes.bits_of(cell.dtype)
    address = _in_global(builder, cell)
    words = [convert(builder, operand, bits).lanes[0] for operand in operands]
    result = ir.VoidType() if text.startswith("st") else element_type(bits)
    return Value(bits, [ptx(builder, text.format(8 * bits.itemsize), result, address, *words, pure=False)])


@intrinsic
def peek(builder: ir.IRBuilder, pointer: Pointer, offsets: Value) -> Value:
    """The bits at each offset, while other threads may be changing them."""
    cells = [add(builder, pointer, offset) for offset in lanes_of(offsets)]
    words = [_access(builder, "ld.relaxed.gpu.global.b{} $0, [$1];", cell) for cell in cells]
    return Value(words[0].dtype, [word.lanes[0] for word in words])


@intrinsic
def poke(builder: ir.IRBuilder, cell: Pointer, bits: Operand) -> None:
    """A store that other threads may make too."""
    _access(builder, "st.relaxed.gpu.global.b{} [$0], $1;", cell, bits)


@intrinsic
def compare_and_swap(builder: ir.IRBuilder, cell: Pointer, expected: Value, wanted: Value) -> Value:
    """Returns the bits that it found. There is none for single bytes."""
    return _access(builder, "atom.global.cas.b{} $0, [$1], $2, $3;", cell, expected, wanted)


@intrinsic
def fetch_or(builder: ir.IRBuilder, pointer: Pointer, offsets: Value, masks: Value) -> Value:
    """Sets bits at each offset, and returns what was there."""
    pairs = zip(lanes_of(offsets), lanes_of(masks), strict=True)
    words = [
        _access(builder, "atom.global.or.b{} $0, [$1], $2;", add(builder, pointer, o), m) for o, m in pairs
    ]
    return Value(words[0].dtype, [word.lanes[0] for word in words])


@intrinsic
def reduce_into(builder: ir.IRBuilder, op: str, cell: Pointer, value: Value) -> None:
    """An atomic "add", "min" or "max" in the value's type. The thread does not wait for it."""
    kind = "f" if value.dtype.kind == "f" else "s" if value.dtype.kind == "i" and op != "add" else "u"
    address = _in_global(builder, cell)
    text = f"red.global.{op}.{kind}{8 * value.dtype.itemsize} [$0], $1;"
    ptx(builder, text, ir.VoidType(), address, *value.lanes, pure=False)


# The whole warp must make the calls below.


@intrinsic
def ballot(builder: ir.IRBuilder, condition: Value) -> Value:
    """Bit n is the condition of the warp's thread n."""
    flag = builder.trunc(condition.lanes[0], ir.IntType(1))
    returned = ir.LiteralStructType([I32, ir.IntType(1)])
    votes = call(builder, "llvm.nvvm.vote.sync", returned, I32(-1), I32(3), flag)
    return Value(_UINT32, [builder.extract_value(votes, 0)])


@intrinsic
def peers_of(builder: ir.IRBuilder, value: Value) -> Value:
    """Bit n says whether the warp's thread n has the same 32-bit value."""
    (word,) = convert(builder, value, dtypes.INT32).lanes
    return Value(_UINT32, [call(builder, "llvm.nvvm.match.any.sync.i32", I32, I32(-1), word)])


@intrinsic
def warp_barrier(builder: ir.IRBuilder) -> None:
    call(builder, "llvm.nvvm.bar.warp.sync", ir.VoidType(), I32(-1))


@intrinsic
def count_bits(builder: ir.IRBuilder, mask: Value) -> Value:
    return Value(dtypes.INT32, [builder.ctpop(mask.lanes[0])])
