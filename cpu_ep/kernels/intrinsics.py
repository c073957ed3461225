"""What kernels are written with: raw pointers and explicit vectors.

`pointer + n` moves by n elements, and `pointer[i]` is one element; nothing is checked. 16-bit floats are read
as float32 and rounded when written. Vectors have the usual operators, and a number beside a vector takes its
type. A vector wider than a register is split by LLVM, which is how kernels unroll.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model

from cpu_ep.kernels.emitter import VectorEmitter
from tercet import dtypes
from tercet.formula_llvm import element_type

# For annotations. Numba infers the real types.
Pointer: TypeAlias = Any
Vector: TypeAlias = Any

# A Python function that kernels call. LLVM inlines it.
helper: Any = register_jitable(_nrt=False, error_model="numpy", forceinline=True, no_cfunc_wrapper=True)
instruction: Any = intrinsic(prefer_literal=True)


class PointerType(types.Type):
    def __init__(self, dtype: np.dtype) -> None:
        self.element, self.held = dtype, dtypes.computed_as(dtype)
        super().__init__(f"pointer_{dtype.name}")


class VectorType(types.Type):
    def __init__(self, dtype: np.dtype, lanes: int) -> None:
        self.held, self.lanes = dtype, lanes
        super().__init__(f"{dtype.name}x{lanes}")


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: PointerType) -> None:
        super().__init__(manager, kind, element_type(kind.element).as_pointer())


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(element_type(kind.held), kind.lanes))


def _scalar(dtype: np.dtype) -> types.Type:
    return numba.from_dtype(dtypes.UINT8 if dtype == dtypes.BOOL else dtype)


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, like: VectorType) -> Any:
    if isinstance(kind, VectorType):
        assert kind == like, f"{kind} is used as {like}"
        return value
    return VectorEmitter(builder, like.lanes).splat(context.cast(builder, value, kind, _scalar(like.held)))


def _stride(kind: Any, value: Any) -> Any:
    return kind.literal_value if isinstance(kind, types.IntegerLiteral) else value


def _overload(
    function: Any, typer: Callable[..., Any], codegen: Callable[..., Any], *patterns: tuple
) -> None:
    """Define an operator by its instructions, which compiles much faster than `numba.extending.overload`."""

    class Template(AbstractTemplate):
        key = function

        def generic(self, args: Any, kws: Any) -> Any:
            matches = any(len(args) == len(p) and all(map(isinstance, args, p)) for p in patterns)
            return typer(*args)(*args) if matches else None

    infer_global(function)(Template)
    for pattern in patterns:
        lower_builtin(function, *pattern)(codegen)


def _vector_operator(op: str, *functions: Any, swapped: bool = False) -> None:
    def like(*kinds: Any) -> VectorType:
        return next(kind for kind in kinds if isinstance(kind, VectorType))

    def typer(*kinds: Any) -> VectorType:
        return (
            VectorType(dtypes.BOOL, like(*kinds).lanes) if op.startswith(("less", "equal")) else like(*kinds)
        )

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = like(*signature.args)
        operands = [_as_vector(context, builder, *pair, kind) for pair in zip(args, signature.args)]
        return VectorEmitter(builder, kind.lanes).op(op, kind.held, *operands[:: -1 if swapped else 1])

    pairs = (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)
    for function in functions:
        _overload(function, typer, codegen, *([(VectorType,)] if op in ("neg", "abs") else pairs))


_vector_operator("add", operator.add, operator.iadd)
_vector_operator("sub", operator.sub, operator.isub)
_vector_operator("mul", operator.mul, operator.imul)
_vector_operator("div", operator.truediv)
_vector_operator("and", operator.and_, operator.iand)
_vector_operator("or", operator.or_, operator.ior)
_vector_operator("less", operator.lt)
_vector_operator("less", operator.gt, swapped=True)
_vector_operator("less_equal", operator.le)
_vector_operator("less_equal", operator.ge, swapped=True)
_vector_operator("equal", operator.eq)
_vector_operator("neg", operator.neg)
_vector_operator("abs", abs)


def _element(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [context.cast(builder, args[1], signature.args[1], types.int64)])


def _get_item(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    emit, element = VectorEmitter(builder, 1), signature.args[0].element
    return emit.lane(emit.from_storage(emit.read(_element(context, builder, signature, args)), element), 0)


def _set_item(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    emit, pointer = VectorEmitter(builder, 1), signature.args[0]
    value = _as_vector(context, builder, args[2], signature.args[2], VectorType(pointer.held, 1))
    emit.write(_element(context, builder, signature, args), emit.to_storage(value, pointer.element))
    return context.get_dummy_value()


def _invert(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.xor(args[0], VectorEmitter(builder, signature.args[0].lanes).constant(1, dtypes.BOOL))


for _add in (operator.add, operator.iadd):
    _overload(_add, lambda pointer, _: pointer, _element, (PointerType, types.Integer))
_overload(operator.getitem, lambda pointer, _: _scalar(pointer.held), _get_item, (PointerType, types.Integer))
_overload(operator.setitem, lambda *_: types.none, _set_item, (PointerType, types.Integer, types.Number))
_overload(operator.invert, lambda mask: mask, _invert, (VectorType,))


def vector_function(op: str) -> Any:
    """A step of `Emitter.op` as a function of vectors and numbers."""

    @instruction
    def function(_: Any, *operands: Any) -> Any:
        kind = next(kind for kind in operands if isinstance(kind, VectorType))

        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = zip(cgutils.unpack_tuple(builder, args[0]), operands)
            vectors = [_as_vector(context, builder, value, own, kind) for value, own in values]
            return VectorEmitter(builder, kind.lanes).op(op, kind.held, *vectors)

        return kind(types.StarArgTuple.from_types(operands)), codegen

    return function


# maximum and minimum give NaN if either operand is.
maximum, minimum, fma, sqrt, power, floor, rint = map(
    vector_function, ("maximum", "minimum", "fma", "sqrt", "pow", "floor", "rint")
)


@instruction
def where(_: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    kind = chosen if isinstance(chosen, VectorType) else otherwise

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        options = [_as_vector(context, builder, *pair, kind) for pair in zip(args[1:], (chosen, otherwise))]
        return VectorEmitter(builder, kind.lanes).op("where", kind.held, args[0], *options)

    return kind(mask, chosen, otherwise), codegen


@instruction
def load(_: Any, pointer: Any, lanes: Any, stride: Any = 1) -> Any:
    """`lanes` elements, `stride` apart. A constant stride of 0 to 4 is read as whole vectors."""
    kind, stride = VectorType(pointer.held, lanes.literal_value), _given(stride)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit = VectorEmitter(builder, kind.lanes)
        return emit.from_storage(emit.read(args[0], _stride(stride, args[2])), pointer.element)

    return kind(pointer, lanes, stride), codegen


@instruction
def load_where(_: Any, pointer: Any, mask: Any) -> Any:
    """Adjacent elements in the lanes of the mask, and 0 in the others, which are not read."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit = VectorEmitter(builder, mask.lanes)
        return emit.from_storage(emit.read_where(*args), pointer.element)

    return VectorType(pointer.held, mask.lanes)(pointer, mask), codegen


@instruction
def store(_: Any, pointer: Any, vector: Any, stride: Any = 1) -> Any:
    assert vector.held == pointer.held, f"{vector} is stored through {pointer}"
    stride = _given(stride)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit = VectorEmitter(builder, vector.lanes)
        emit.write(args[0], emit.to_storage(args[1], pointer.element), _stride(stride, args[2]))
        return context.get_dummy_value()

    return types.none(pointer, vector, stride), codegen


def _given(argument: Any) -> Any:
    return argument if isinstance(argument, types.Type) else types.literal(argument)


@instruction
def gather(_: Any, pointer: Any, offsets: Any, lanes: Any) -> Any:
    """pointer[offsets[i]] in lane i, where `offsets` points at integers."""
    kind = VectorType(pointer.held, lanes.literal_value)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit = VectorEmitter(builder, kind.lanes)
        return emit.from_storage(emit.gather(args[0], args[1], args[0].type.pointee), pointer.element)

    return kind(pointer, offsets, lanes), codegen


@instruction
def gather_pairs(_: Any, pointer: Any, offsets: Any, lanes: Any) -> Any:
    """pointer[offsets[i]] and the element after it, as two vectors, for one load in each lane."""
    kind = VectorType(pointer.held, lanes.literal_value)
    both, pair = types.UniTuple(kind, 2), ir.IntType(16 * pointer.element.itemsize)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit = VectorEmitter(builder, kind.lanes)
        packed = emit.gather(args[0], args[1], pair)
        mixed = builder.bitcast(packed, ir.VectorType(args[0].type.pointee, 2 * kind.lanes))
        halves = [emit.shuffle(mixed, mixed, range(first, 2 * kind.lanes, 2)) for first in (0, 1)]
        return context.make_tuple(builder, both, [emit.from_storage(h, pointer.element) for h in halves])

    return both(pointer, offsets, lanes), codegen


@instruction
def splat(_: Any, value: Any, dtype: Any, lanes: Any) -> Any:
    kind = VectorType(np.dtype(dtype.dtype.name), lanes.literal_value)
    return kind(value, dtype, lanes), lambda context, builder, _, args: _as_vector(
        context, builder, args[0], value, kind
    )


@instruction
def iota(_: Any, dtype: Any, lanes: Any) -> Any:
    """0, 1, 2 and so on."""
    kind = VectorType(np.dtype(dtype.dtype.name), lanes.literal_value)
    constant = ir.Constant(ir.VectorType(element_type(kind.held), kind.lanes), list(range(kind.lanes)))
    return kind(dtype, lanes), lambda *_: constant


@instruction
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    kind = VectorType(np.dtype(dtype.dtype.name), vector.lanes)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return VectorEmitter(builder, kind.lanes).cast(args[0], vector.held, kind.held)

    return kind(vector, dtype), codegen


@instruction
def reduce_lanes(_: Any, vector: Any, op: Any) -> Any:
    """The lanes combined pairwise by "add" or "maximum", as a vector of one."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, lanes = args[0], vector.lanes
        while lanes := lanes // 2:
            emit = VectorEmitter(builder, lanes)
            halves = [emit.shuffle(value, value, range(start, start + lanes)) for start in (0, lanes)]
            value = emit.op(op.literal_value, vector.held, *halves)
        return value

    return VectorType(vector.held, 1)(vector, op), codegen


@instruction
def every(_: Any, mask: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits, word = VectorEmitter(builder, mask.lanes).flags(args[0]), ir.IntType(mask.lanes)
        return builder.icmp_unsigned("==", builder.bitcast(bits, word), word(-1))

    return types.boolean(mask), codegen


@instruction
def local(_: Any, dtype: Any, count: Any) -> Any:
    """Room for `count` elements on the stack. Indexed only by constants, it lives in registers."""
    kind = PointerType(np.dtype(dtype.dtype.name))

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            room = builder.alloca(ir.ArrayType(element_type(kind.element), count.literal_value))
            room.align = 64
        return builder.bitcast(room, context.get_value_type(kind))

    return kind(dtype, count), codegen


@instruction
def prefetch(_: Any, pointer: Any) -> Any:
    """Start fetching this cache line. The address need not be valid."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flag, address = ir.IntType(32), builder.bitcast(args[0], cgutils.voidptr_t)
        VectorEmitter(builder, 1).call("llvm.prefetch.p0", ir.VoidType(), address, flag(0), flag(3), flag(1))
        return context.get_dummy_value()

    return types.none(pointer), codegen


@instruction
def call(_: Any, address: Any, *arguments: Any) -> Any:
    """Call a C function of int64 arguments. A tuple is passed as the address of a copy."""
    kinds = [kind if isinstance(kind, types.BaseTuple) else types.int64 for kind in arguments]

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        values = [
            value if value.type == word else builder.ptrtoint(cgutils.alloca_once_value(builder, value), word)
            for value in cgutils.unpack_tuple(builder, args[1])
        ]
        builder.call(
            builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [word] * len(kinds)).as_pointer()),
            values,
        )
        return context.get_dummy_value()

    return types.none(types.int64, types.BaseTuple.from_types(kinds)), codegen


@instruction
def advance(_: Any, pointers: Any, strides: Any, steps: Any) -> Any:
    """A tuple of pointers, each moved by `steps` of its own stride."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(cgutils.unpack_tuple(builder, args[0]), cgutils.unpack_tuple(builder, args[1]))
        moved = [builder.gep(pointer, [builder.mul(stride, args[2])]) for pointer, stride in pairs]
        return context.make_tuple(builder, pointers, moved)

    return pointers(pointers, strides, types.int64), codegen


@helper
def locate(pointers: Any, extents: Any, strides: Any, index: int) -> Any:
    """The pointers at this row-major position of a loop nest. `strides` has a tuple for each axis."""
    for axis in range(len(extents) - 1, 0, -1):
        pointers = advance(pointers, strides[axis], index % extents[axis])
        index //= extents[axis]
    return advance(pointers, strides[0], index)
