"""What kernels are written with, beside Python's operators (see `arithmetic`).

A kernel calls these without their first parameter, `builder`. Lane counts, sizes and axes must be constants
of the kernel's factory or module. A dtype is a name or a `static(dtype)`.

An index is an int32, or an int64 in a launch that needs it. A pack is a few numbers in registers, and a
pack of one lane is a scalar. `x[i]` reads or writes memory, or reads a lane; `x + i` moves a pointer.
Loads widen 16-bit floats to float32, and stores convert to the pointer's type.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda

from gpu_ep.kernels.arithmetic import (
    I32,
    CudaEmitter,
    Operand,
    add,
    apply,
    call,
    common_dtype,
    compare,
    convert,
    divide_with_rest,
    lanewise,
    ptx,
    width_of,
)
from gpu_ep.kernels.binding import Pointer, Value, index_dtype, intrinsic, overloads
from gpu_ep.kernels.binding import static as static
from gpu_ep.steps import VECTOR_BYTES, WARP
from tercet import dtypes
from tercet.formula import Formula
from tercet.formula_llvm import element_type

SHARED_SPACE = 3


def device_function(function: Callable[..., Any]) -> Any:
    """A helper that kernels call. It is inlined, which is also what lets it compile without a driver."""
    return cuda.jit(device=True, inline="always")(function)


# Threads


def _special(register: str, builder: ir.IRBuilder, axis: int = 0) -> Value:
    value = call(builder, f"llvm.nvvm.read.ptx.sreg.{register}.{'xyz'[axis]}", I32)
    return convert(builder, Value(dtypes.INT32, [value]), index_dtype())


# Each takes an axis, 0 by default.
thread_in_block = intrinsic(functools.partial(_special, "tid"))
block_size = intrinsic(functools.partial(_special, "ntid"))
block_index = intrinsic(functools.partial(_special, "ctaid"))
block_count = intrinsic(functools.partial(_special, "nctaid"))


@intrinsic
def thread_index(builder: ir.IRBuilder, axis: int = 0) -> Value:
    """The thread's position in the whole grid."""
    first = apply("mul", builder, block_index(builder, axis), block_size(builder, axis))
    return add(builder, first, thread_in_block(builder, axis))


@intrinsic
def barrier(builder: ir.IRBuilder) -> None:
    call(builder, "llvm.nvvm.barrier0", ir.VoidType())


def _shuffle(mode: int, builder: ir.IRBuilder, value: Value, lane: Operand) -> Value:
    (source,) = convert(builder, lane, dtypes.INT32).lanes
    returned = ir.LiteralStructType([I32, ir.IntType(1)])

    def word(bits: ir.Value) -> ir.Value:
        operands = (I32(-1), I32(mode), bits, source, I32(WARP - 1))
        return builder.extract_value(call(builder, "llvm.nvvm.shfl.sync.i32", returned, *operands), 0)

    def emit(dtype: np.dtype, scalar: ir.Value) -> ir.Value:
        if dtype.itemsize < 4:
            return builder.trunc(word(builder.zext(scalar, I32)), scalar.type)
        return _join(builder, [word(part) for part in _split(builder, scalar, I32)], scalar.type)

    return lanewise(builder, emit, (value,))


# (value, n): the value of the warp's thread n, this + n, or this ^ n. The whole warp must make the call.
shuffle = intrinsic(functools.partial(_shuffle, 0))
shuffle_down = intrinsic(functools.partial(_shuffle, 2))
shuffle_xor = intrinsic(functools.partial(_shuffle, 3))


# Numbers and packs


@intrinsic
def cast(builder: ir.IRBuilder, value: Operand, dtype: str | np.dtype) -> Value:
    return convert(builder, value, np.dtype(dtype))


@intrinsic
def index(builder: ir.IRBuilder, value: Operand) -> Value:
    return convert(builder, value, index_dtype())


@intrinsic
def index_type(builder: ir.IRBuilder) -> np.dtype:
    return index_dtype()


@intrinsic
def full(builder: ir.IRBuilder, value: Operand, dtype: str | np.dtype, lanes: int) -> Value:
    return convert(builder, value, np.dtype(dtype), lanes)


@intrinsic
def with_lane(builder: ir.IRBuilder, pack: Value, lane: Operand, value: Operand) -> Value:
    """The pack with one lane replaced."""
    numbers = Value(dtypes.INT32, [I32(number) for number in range(len(pack.lanes))])
    return where(builder, compare("==", builder, numbers, lane), convert(builder, value, pack.dtype), pack)


@intrinsic
def where(builder: ir.IRBuilder, condition: Operand, chosen: Operand, otherwise: Operand) -> Value:
    """A choice without a branch, lane by lane."""
    dtype, lanes = common_dtype(chosen, otherwise), width_of(condition, chosen, otherwise)
    flags = convert(builder, condition, dtypes.BOOL, lanes).lanes
    options = [convert(builder, option, dtype, lanes).lanes for option in (chosen, otherwise)]
    return Value(dtype, [CudaEmitter(builder).op("where", dtype, *lane) for lane in zip(flags, *options)])


@intrinsic
def rounded_product(builder: ir.IRBuilder, a: Operand, b: Operand) -> Value:
    """a * b on floats, which is never fused with an addition, so it gives the same bits as on the CPU."""

    def emit(dtype: np.dtype, x: ir.Value, y: ir.Value) -> ir.Value:
        return ptx(builder, f"mul.rn.f{8 * dtype.itemsize} $0, $1, $2;", x.type, x, y)

    return lanewise(builder, emit, (a, b))


@intrinsic
def inside(builder: ir.IRBuilder, position: Operand, extent: Operand) -> Value:
    """0 <= position < extent, in one comparison."""
    unsigned = dtypes.bits_of(common_dtype(position, extent))
    return compare("<", builder, convert(builder, position, unsigned), convert(builder, extent, unsigned))


@intrinsic
def unravel(builder: ir.IRBuilder, flat: Value, extents: tuple[Operand, ...]) -> tuple[Value, ...]:
    """The coordinates of a row-major position. `extents` leaves out the outermost axis."""
    inner: list[Value] = []
    for extent in reversed(extents):
        flat, coordinate = divide_with_rest(builder, flat, extent)
        inner.insert(0, coordinate)
    return (flat, *inner)


@intrinsic
def dot(builder: ir.IRBuilder, position: tuple[Operand, ...], strides: tuple[Operand, ...]) -> Value:
    terms = [apply("mul", builder, *pair) for pair in zip(position, strides, strict=True)]
    return functools.reduce(functools.partial(add, builder), terms, index(builder, 0))


@intrinsic
def evaluate(builder: ir.IRBuilder, formula: Formula, inputs: tuple[Value, ...]) -> Value:
    lanes = width_of(*inputs)
    packs = [convert(builder, value, value.dtype, lanes).lanes for value in inputs]
    results = [CudaEmitter(builder).formula(formula, [pack[lane] for pack in packs]) for lane in range(lanes)]
    return Value(dtypes.computed_as(formula.dtype), results)


# Memory


def _bits(kind: ir.Type) -> int:
    return kind.width if isinstance(kind, ir.IntType) else 32 if kind == ir.FloatType() else 64


def _split(builder: ir.IRBuilder, whole: ir.Value, part: ir.IntType) -> list[ir.Value]:
    """The bits of a scalar in equal parts, the lowest first."""
    bits = builder.bitcast(whole, ir.IntType(_bits(whole.type)))
    shifts = range(0, bits.type.width, part.width)
    return [builder.trunc(builder.lshr(bits, bits.type(shift)), part) for shift in shifts]


def _join(builder: ir.IRBuilder, parts: list[ir.Value], whole: ir.Type) -> ir.Value:
    bits = ir.IntType(_bits(whole))
    placed = [
        builder.shl(builder.zext(part, bits), bits(i * part.type.width)) for i, part in enumerate(parts)
    ]
    return builder.bitcast(functools.reduce(builder.or_, placed), whole)


def _accesses(builder: ir.IRBuilder, first: Pointer, lanes: int) -> tuple[list[ir.Value], int]:
    """Vector pointers that cover a pack, and the size of each. Narrow elements travel in 32-bit words."""
    if lanes & (lanes - 1):
        raise TypeError(f"a pack in memory has a power of two of lanes, not {lanes}")
    itemsize = first.dtype.itemsize
    size = min(lanes * itemsize, VECTOR_BYTES)
    word = element_type(first.dtype) if itemsize >= 4 else ir.IntType(8 * min(size, 4))
    start = builder.bitcast(first.address, ir.VectorType(word, 8 * size // _bits(word)).as_pointer())
    return [builder.gep(start, [I32(i)], inbounds=True) for i in range(lanes * itemsize // size)], size


@intrinsic
def load(builder: ir.IRBuilder, pointer: Any, offset: Operand, lanes: int = 1) -> Any:
    """Adjacent elements as a pack. The address must be a multiple of the pack's size, or else of 16.

    A tuple of pointers gives a tuple of packs.
    """
    if isinstance(pointer, tuple):
        return tuple(load(builder, each, offset, lanes) for each in pointer)
    dtype = pointer.dtype
    addresses, size = _accesses(builder, add(builder, pointer, offset), lanes)
    vectors = [builder.load(address, align=size) for address in addresses]
    values = [builder.extract_element(v, I32(i)) for v in vectors for i in range(v.type.count)]
    if dtype.itemsize < 4:
        values = [part for word in values for part in _split(builder, word, element_type(dtype))]
    if dtype in dtypes.HALVES:
        values = [CudaEmitter(builder).widen(bits, dtype) for bits in values]
    return Value(dtypes.computed_as(dtype), values)


@overloads(operator.setitem)
@intrinsic
def store(builder: ir.IRBuilder, pointer: Any, offset: Operand, value: Any) -> None:
    """Writes every lane of `value`, aligned as for `load`. A tuple of pointers takes a tuple of packs."""
    if isinstance(pointer, tuple):
        for each, pack in zip(pointer, value, strict=True):
            store(builder, each, offset, pack)
        return
    dtype = pointer.dtype
    is_single = isinstance(value, Value) and value.dtype == dtypes.FLOAT32
    values = convert(builder, value, dtypes.computed_as(dtype) if is_single else dtype).lanes
    if dtype in dtypes.HALVES:
        values = [CudaEmitter(builder).narrow(single, dtype) for single in values]
    addresses, size = _accesses(builder, add(builder, pointer, offset), len(values))
    kind = addresses[0].type.pointee
    if dtype.itemsize < 4:
        share = kind.element.width // (8 * dtype.itemsize)
        values = [_join(builder, values[i : i + share], kind.element) for i in range(0, len(values), share)]
    words = iter(values)
    for address in addresses:
        vector = kind(ir.Undefined)
        for position in range(kind.count):
            vector = builder.insert_element(vector, next(words), I32(position))
        builder.store(vector, address, align=size)


@overloads(operator.getitem)
def _item(builder: ir.IRBuilder, source: Pointer | Value, position: Operand) -> Value:
    if isinstance(source, Pointer):
        return load(builder, source, position)
    chosen = Value(source.dtype, source.lanes[:1])
    for number, lane in enumerate(source.lanes[1:], 1):
        chosen = where(builder, compare("==", builder, position, number), Value(source.dtype, [lane]), chosen)
    return chosen


@intrinsic
def read(builder: ir.IRBuilder, views: tuple[Any, ...], position: tuple[Operand, ...], lanes: int) -> Any:
    """For each `View`, the pack at a position. A view that repeats one element gives a scalar."""
    return tuple(
        load(builder, v.pointer, dot(builder, position, v.strides), lanes if v.step else 1) for v in views
    )


@intrinsic
def write(builder: ir.IRBuilder, view: Any, position: tuple[Operand, ...], value: Value, lanes: int) -> None:
    store(
        builder,
        view.pointer,
        dot(builder, position, view.strides),
        convert(builder, value, value.dtype, lanes),
    )


@intrinsic
def shared(builder: ir.IRBuilder, dtype: Any, size: int) -> Any:
    """A pointer to `size` elements that the block shares, aligned to 16. A tuple of dtypes gives a tuple."""
    if isinstance(dtype, tuple):
        return tuple(shared(builder, each, size) for each in dtype)
    element, module = element_type(np.dtype(dtype)), builder.module
    kind = ir.ArrayType(element, size)
    memory = ir.GlobalVariable(module, kind, f"tile{len(module.globals)}", SHARED_SPACE)
    memory.linkage, memory.align, memory.initializer = "internal", VECTOR_BYTES, kind(ir.Undefined)
    first = builder.bitcast(memory, element.as_pointer(SHARED_SPACE))
    return Pointer(np.dtype(dtype), builder.addrspacecast(first, element.as_pointer()))


@intrinsic
def report_bad_index(builder: ir.IRBuilder, status: Pointer, bad: Value) -> None:
    """Records an index in a slot from `Context.status`. Keeping the largest makes the message repeatable."""
    for offset, word in enumerate((1, bad)):
        operands = (add(builder, status, offset).address, *convert(builder, word, dtypes.INT64).lanes)
        ptx(builder, "red.max.u64 [$0], $1;", ir.VoidType(), *operands, pure=False)


@intrinsic
def checked_index(builder: ir.IRBuilder, given: Value, extent: Value, status: Pointer) -> Value:
    """An index that may count from the end, counted from the start.

    A bad one is reported and gives 0: the run fails, but the kernels after this one need something defined to read.
    """
    chosen = where(builder, compare("<", builder, given, 0), add(builder, given, extent), given)
    is_good = inside(builder, chosen, extent)
    with builder.if_then(builder.not_(builder.trunc(is_good.lanes[0], ir.IntType(1))), likely=False):
        report_bad_index(builder, status, given)
    return index(builder, where(builder, is_good, chosen, 0))
