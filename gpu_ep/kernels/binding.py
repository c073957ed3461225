"""Makes kernel values and intrinsics known to Numba.

Numba widens int32 + int32 to int64, and 0.5 * float32 to float64. Kernels therefore compute on types of
their own, and Numba's int64 and float64 are left to stand for Python numbers, which take the type of
whatever they meet.

An intrinsic is one function that emits LLVM for `Value`s and `Pointer`s. Its result type is found by
running it once on undefined values, so it needs no typing rule.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.core.imputils import Registry as LoweringRegistry
from numba.cuda.descriptor import cuda_target
from numba.cuda.extending import models, register_model
from numba.cuda.typing.templates import AbstractTemplate, Registry, signature

from gpu_ep.compiler import Parameter
from tercet import dtypes
from tercet.formula_llvm import element_type

_index: ContextVar[np.dtype] = ContextVar("index")
_typing, _lowering = Registry(), LoweringRegistry("tercet")


def index_dtype() -> np.dtype:
    """int32 or int64, for the kernel that is being compiled."""
    return _index.get()


@contextlib.contextmanager
def compiling(index: np.dtype) -> Iterator[None]:
    """Hands Numba the intrinsics that have been defined so far, and sets the type of indices."""
    for context, registry in ((cuda_target.typing_context, _typing), (cuda_target.target_context, _lowering)):
        context.refresh()
        context.install_registry(registry)
    token = _index.set(index)
    try:
        yield
    finally:
        _index.reset(token)


@dataclass(frozen=True)
class Value:
    """A scalar, or a pack of several lanes. 16-bit floats are held as float32, and a bool as a byte."""

    dtype: np.dtype
    lanes: list[ir.Value]
    # A Python number that is not a literal, such as the counter of `range(3)`.
    weak: bool = False
    # The multiplier and shift of a `Divisor`.
    magic: tuple[ir.Value, ...] = ()


@dataclass(frozen=True)
class Pointer:
    dtype: np.dtype
    address: ir.Value


@dataclass(frozen=True)
class Counter:
    """The state of a `range` loop: where the next value is kept, the end and the step."""

    dtype: np.dtype
    fields: list[ir.Value]


class NumberType(types.Type):
    def __init__(self, dtype: np.dtype, lanes: int = 1, is_divisor: bool = False) -> None:
        self.element, self.lanes, self.is_divisor = dtype, lanes, is_divisor
        super().__init__(f"{'divisor_' * is_divisor}{dtype.name}x{lanes}")

    def unify(self, context: Any, other: types.Type) -> NumberType | None:
        """The type of a variable that is given both this and `other`."""
        if isinstance(other, NumberType) and (self.lanes == other.lanes or 1 in (self.lanes, other.lanes)):
            return NumberType(promoted(self.element, other.element), max(self.lanes, other.lanes))
        if isinstance(other, types.Integer) or (isinstance(other, types.Float) and self.element.kind == "f"):
            return NumberType(self.element, self.lanes)
        return None


def promoted(*candidates: np.dtype) -> np.dtype:
    """A float over an integer, then the widest, then signed over unsigned."""
    return max(candidates, key=lambda dtype: (dtype.kind == "f", dtype.itemsize, "bui".find(dtype.kind)))


class PointerType(types.Type):
    def __init__(self, dtype: np.dtype) -> None:
        self.element = dtype
        super().__init__(f"{dtype.name}_pointer")


class CounterType(types.SimpleIteratorType):
    def __init__(self, dtype: np.dtype) -> None:
        self.element = dtype
        super().__init__(f"{dtype.name}_counter", NumberType(dtype))


class StaticType(types.Type):
    def __init__(self, value: Hashable) -> None:
        self.value = value
        super().__init__("static")

    @property
    def key(self) -> str:
        return repr(self.value)


class static:
    """Wraps a Python object, such as a dtype or a formula, for a kernel to hand to an intrinsic."""

    def __init__(self, value: Hashable) -> None:
        self._numba_type_ = StaticType(value)


@register_model(NumberType)
class _NumberModel(models.StructModel):
    def __init__(self, manager: Any, number: NumberType) -> None:
        name = "uint8" if number.element == dtypes.BOOL else number.element.name
        fields = range(3 if number.is_divisor else number.lanes)
        super().__init__(manager, number, [(f"lane{i}", getattr(types, name)) for i in fields])


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: PointerType) -> None:
        super().__init__(manager, pointer, element_type(pointer.element).as_pointer())


@register_model(CounterType)
class _CounterModel(models.PrimitiveModel):
    def __init__(self, manager: Any, counter: CounterType) -> None:
        number = element_type(counter.element)
        super().__init__(manager, counter, ir.LiteralStructType([number.as_pointer(), number, number]))


@register_model(StaticType)
class _StaticModel(models.StructModel):
    def __init__(self, manager: Any, static: StaticType) -> None:
        super().__init__(manager, static, [])


@_lowering.lower_constant(StaticType)
def _static_constant(context: Any, builder: ir.IRBuilder, static: StaticType, value: Any) -> ir.Value:
    return context.get_constant_undef(static)


@_lowering.lower("iternext", CounterType)
@iternext_impl(RefType.UNTRACKED)
def _count(context: Any, builder: ir.IRBuilder, call: Any, arguments: Any, result: Any) -> None:
    slot, stop, step = cgutils.unpack_tuple(builder, arguments[0], 3)
    current = builder.load(slot)
    result.set_valid(builder.icmp_signed("<", current, stop))
    result.yield_(cgutils.make_anonymous_struct(builder, [current]))
    builder.store(builder.add(current, step), slot)


def parameter_type(parameter: Parameter) -> types.Type:
    if parameter.kind == "tuple":
        return _tuple_type([parameter_type(item) for item in parameter.items], parameter.detail)
    if parameter.kind in ("number", "divisor"):
        return NumberType(parameter.detail, is_divisor=parameter.kind == "divisor")
    if parameter.kind == "none":
        return types.none
    return (PointerType if parameter.kind == "pointer" else StaticType)(parameter.detail)


def _tuple_type(items: list[types.Type], python_class: type) -> types.Type:
    return types.BaseTuple.from_types(items, python_class)


def unwrap(builder: ir.IRBuilder, kind: types.Type, value: ir.Value) -> Any:
    """A Numba value as intrinsics see it. Literals and static objects become Python objects again."""
    if isinstance(kind, NumberType):
        fields = cgutils.unpack_tuple(builder, value, len(value.type.elements))
        return Value(kind.element, fields[: kind.lanes], magic=tuple(fields[kind.lanes :]))
    if isinstance(kind, PointerType):
        return Pointer(kind.element, value)
    if isinstance(kind, StaticType):
        return kind.value
    if isinstance(kind, types.BaseTuple):
        items = [unwrap(builder, item, builder.extract_value(value, i)) for i, item in enumerate(kind)]
        return kind.instance_class(*items) if isinstance(kind, types.BaseNamedTuple) else tuple(items)
    if isinstance(kind, types.Literal):
        return kind.literal_value
    if isinstance(kind, types.Boolean):
        return Value(dtypes.BOOL, [builder.zext(value, ir.IntType(8))])
    if isinstance(kind, types.Integer | types.Float):
        return Value(np.dtype(kind.name), [value], weak=True)
    if kind == types.none:
        return None
    raise TypeError(f"an intrinsic cannot take {kind}")


def _type_of(result: Any) -> types.Type:
    if isinstance(result, tuple):
        return _tuple_type([_type_of(item) for item in result], type(result))
    if isinstance(result, Value):
        is_condition = result.dtype == dtypes.BOOL and len(result.lanes) == 1
        return types.boolean if is_condition else NumberType(result.dtype, len(result.lanes))
    if isinstance(result, Pointer | Counter):
        return (PointerType if isinstance(result, Pointer) else CounterType)(result.dtype)
    return types.none if result is None else StaticType(result)


def wrap(context: Any, builder: ir.IRBuilder, result: Any) -> ir.Value:
    kind = _type_of(result)
    if isinstance(result, tuple):
        return context.make_tuple(builder, kind, [wrap(context, builder, item) for item in result])
    if kind == types.boolean:
        return builder.trunc(result.lanes[0], ir.IntType(1))
    if isinstance(result, Value | Counter):
        return cgutils.make_anonymous_struct(
            builder, result.lanes if isinstance(result, Value) else result.fields
        )
    return result.address if isinstance(result, Pointer) else context.get_constant_undef(kind)


@functools.cache
def _result_type(emit: Callable[..., Any], kinds: tuple[types.Type, ...], index: np.dtype) -> types.Type:
    parameters = [cuda_target.target_context.get_value_type(kind) for kind in kinds]
    scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), parameters), "scratch")
    builder = ir.IRBuilder(scratch.append_basic_block())
    return _type_of(emit(builder, *(unwrap(builder, *pair) for pair in zip(kinds, scratch.args))))


def _define(function: Callable[..., Any], emit: Callable[..., Any], applies: Callable[..., bool]) -> None:
    def lower(context: Any, builder: ir.IRBuilder, call: Any, values: Any) -> ir.Value:
        return wrap(
            context, builder, emit(builder, *(unwrap(builder, *pair) for pair in zip(call.args, values)))
        )

    class Template(AbstractTemplate):
        key = function
        prefer_literal = True

        def generic(self, kinds: tuple[types.Type, ...], keywords: dict) -> Any:
            if keywords or not applies(*kinds):
                return None
            return signature(_result_type(emit, tuple(kinds), index_dtype()), *kinds)

        def get_impl_key(self, call: Any) -> Hashable:
            return lower

    _typing.register_global(function, types.Function(Template))
    _lowering.lower(lower, types.VarArg(types.Any))(lower)


def intrinsic(emit: Callable[..., Any]) -> Any:
    """Lets kernels call `emit(builder, ...)`, without the builder and with positional arguments only."""
    _define(emit, emit, lambda *kinds: True)
    return emit


def overloads(*functions: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Like `intrinsic`, for operators and builtins that are given one of our types. Tuples stay Numba's."""

    def applies(*kinds: types.Type) -> bool:
        is_ours = any(isinstance(kind, NumberType | PointerType | StaticType) for kind in kinds)
        return is_ours and not isinstance(kinds[0], types.BaseTuple)

    def register(emit: Callable[..., Any]) -> Any:
        for function in functions:
            _define(function, emit, applies)
        return emit

    return register


def converts(emit: Callable[[ir.IRBuilder, Any, np.dtype, int], Value]) -> Any:
    """Registers how a value becomes one of the type and lanes that its variable has been given."""

    def lower(
        context: Any, builder: ir.IRBuilder, source: types.Type, target: NumberType, value: ir.Value
    ) -> Any:
        return wrap(
            context, builder, emit(builder, unwrap(builder, source, value), target.element, target.lanes)
        )

    for source in (NumberType, types.Integer, types.IntegerLiteral, types.Float):
        _lowering.lower_cast(source, NumberType)(lower)
    return emit
