"""Python's operators on the numbers and packs of a kernel.

A result has the type of the wider operand, and a Python number takes the type of the other one. A scalar
meets every lane of a pack. `//` and `%` are for integers that are not negative; `min` and `max` propagate
NaN; `range` counts upwards.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils

from gpu_ep.kernels.binding import Counter, Pointer, Value, converts, index_dtype, overloads, promoted
from gpu_ep.kernels.trigonometry import TRIGONOMETRY
from tercet import dtypes
from tercet.formula_llvm import Emitter, element_type

Operand = Value | int | float
I16, I32, F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()
_CONSTRAINTS = {"i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}


def ptx(
    builder: ir.IRBuilder, text: str, result: ir.Type, *operands: ir.Value, pure: bool = True
) -> ir.Value:
    """Inline PTX, in which $0 is the result, if there is one, and the operands follow."""
    constraints = [] if result == ir.VoidType() else ["=" + _CONSTRAINTS[str(result)]]
    constraints += [_CONSTRAINTS.get(str(operand.type), "l") for operand in operands]
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    code = ir.InlineAsm(kind, text, ",".join(constraints + ["~{memory}"] * (not pure)), side_effect=not pure)
    return builder.call(code, operands, attrs=("readnone", "nounwind") if pure else ())


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    """Calls a function of NVVM or libdevice."""
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


class CudaEmitter(Emitter):
    """Scalar arithmetic. A GPU has no vector unit for a pack to use, so packs go lane by lane."""

    def math(self, op: str, dtype: np.dtype, *operands: ir.Value) -> ir.Value:
        if op in TRIGONOMETRY and dtype == dtypes.FLOAT32:
            return self.formula(TRIGONOMETRY[op], operands)
        name = f"__nv_{'fabs' if op == 'abs' else op}{'f' if dtype == dtypes.FLOAT32 else ''}"
        return call(self.builder, name, element_type(dtype), *operands)

    def widen(self, bits: ir.Value, dtype: np.dtype) -> ir.Value:
        if dtype == dtypes.FLOAT16:
            return ptx(self.builder, "cvt.f32.f16 $0, $1;", F32, bits)
        return self.builder.bitcast(self.builder.shl(self.builder.zext(bits, I32), I32(16)), F32)

    def narrow(self, value: ir.Value, dtype: np.dtype) -> ir.Value:
        return ptx(
            self.builder, f"cvt.rn.{'f16' if dtype == dtypes.FLOAT16 else 'bf16'}.f32 $0, $1;", I16, value
        )

    def extreme(self, symbol: str, dtype: np.dtype, a: ir.Value, b: ir.Value) -> ir.Value:
        if dtype != dtypes.FLOAT32:
            return super().extreme(symbol, dtype, a, b)
        return ptx(self.builder, f"{'max' if symbol == '>' else 'min'}.NaN.f32 $0, $1, $2;", F32, a, b)


def width_of(*operands: Operand) -> int:
    return max((len(operand.lanes) for operand in operands if isinstance(operand, Value)), default=1)


def common_dtype(*operands: Operand) -> np.dtype:
    strong = [o.dtype for o in operands if isinstance(o, Value) and not o.weak]
    if any(o.dtype.kind == "f" if isinstance(o, Value) else isinstance(o, float) for o in operands):
        strong.append(dtypes.FLOAT32)
    return promoted(*strong) if strong else index_dtype()


@converts
def convert(builder: ir.IRBuilder, operand: Operand, dtype: np.dtype, lanes: int | None = None) -> Value:
    """The operand rounded to `dtype`, and repeated to fill `lanes` if it is a scalar."""
    emitter = CudaEmitter(builder)
    if isinstance(operand, Value):
        values = [emitter.cast(lane, operand.dtype, dtype) for lane in operand.lanes]
    else:
        values = [emitter.constant(operand, dtype)]
    if lanes and len(values) not in (1, lanes):
        raise TypeError(f"a pack of {len(values)} lanes meets one of {lanes}")
    return Value(dtypes.computed_as(dtype), values * ((lanes or len(values)) // len(values)))


def lanewise(
    builder: ir.IRBuilder,
    emit: Callable[..., ir.Value],
    operands: Sequence[Operand],
    dtype: np.dtype | None = None,
    result: np.dtype | None = None,
) -> Value:
    """`emit(dtype, *scalars)` for each lane of the operands, which are first brought to one type."""
    dtype, lanes = dtype or common_dtype(*operands), width_of(*operands)
    columns = zip(*(convert(builder, operand, dtype, lanes).lanes for operand in operands))
    return Value(result or dtype, [emit(dtype, *column) for column in columns])


def apply(op: str, builder: ir.IRBuilder, *operands: Operand) -> Value:
    """An operation of `tercet.formula`."""
    return lanewise(builder, functools.partial(CudaEmitter(builder).op, op), operands)


def as_index(builder: ir.IRBuilder, operand: Operand) -> ir.Value:
    (lane,) = convert(builder, operand, common_dtype(operand)).lanes
    if isinstance(operand, Value) and operand.dtype.kind == "u" and operand.dtype.itemsize < 8:
        return builder.zext(lane, ir.IntType(64))
    return lane


@overloads(operator.add, operator.iadd)
def add(builder: ir.IRBuilder, a: Operand | Pointer, b: Operand) -> Any:
    if isinstance(a, Pointer):
        return Pointer(a.dtype, builder.gep(a.address, [as_index(builder, b)], inbounds=True))
    return apply("add", builder, a, b)


@overloads(operator.truediv, operator.itruediv)
def _divide(builder: ir.IRBuilder, a: Operand, b: Operand) -> Value:
    return lanewise(builder, lambda _, x, y: builder.fdiv(x, y), (a, b), common_dtype(a, b, 1.0))


@overloads(operator.floordiv, operator.ifloordiv)
def quotient(builder: ir.IRBuilder, a: Operand, b: Operand) -> Value:
    if common_dtype(a, b).kind == "f":
        raise TypeError("// and % are for integers")
    if not (isinstance(b, Value) and b.magic):
        return lanewise(builder, lambda _, x, y: builder.udiv(x, y), (a, b))
    if common_dtype(a, b) != b.dtype:
        raise TypeError("a Divisor divides indices: convert the dividend with `index`")
    multiplier, shift = b.magic

    def multiply_and_shift(dtype: np.dtype, n: ir.Value) -> ir.Value:
        high = ptx(builder, f"mul.hi.u{8 * dtype.itemsize} $0, $1, $2;", n.type, n, multiplier)
        return builder.lshr(builder.add(high, n), shift)

    return lanewise(builder, multiply_and_shift, (a,), b.dtype)


@overloads(divmod)
def divide_with_rest(builder: ir.IRBuilder, a: Operand, b: Operand) -> tuple[Value, Value]:
    whole = quotient(builder, a, b)
    return whole, apply("sub", builder, a, apply("mul", builder, whole, b))


@overloads(operator.mod, operator.imod)
def _rest(builder: ir.IRBuilder, a: Operand, b: Operand) -> Value:
    return divide_with_rest(builder, a, b)[1]


@overloads(operator.lshift, operator.ilshift)
def _shift_left(builder: ir.IRBuilder, a: Operand, b: Operand) -> Value:
    return lanewise(builder, lambda _, x, y: builder.shl(x, y), (a, b))


@overloads(operator.rshift, operator.irshift)
def _shift_right(builder: ir.IRBuilder, a: Operand, b: Operand) -> Value:
    return lanewise(builder, lambda t, x, y: (builder.ashr if t.kind == "i" else builder.lshr)(x, y), (a, b))


@overloads(operator.invert)
def _invert(builder: ir.IRBuilder, a: Value) -> Value:
    return apply("xor", builder, a, 1 if a.dtype == dtypes.BOOL else -1)


def compare(symbol: str, builder: ir.IRBuilder, a: Operand, b: Operand) -> Value:
    def emit(dtype: np.dtype, x: ir.Value, y: ir.Value) -> ir.Value:
        return builder.zext(CudaEmitter(builder).compare(symbol, dtype, x, y), ir.IntType(8))

    return lanewise(builder, emit, (a, b), result=dtypes.BOOL)


@overloads(bool)
def _is_set(builder: ir.IRBuilder, a: Operand) -> Value:
    return compare("!=", builder, a, 0)


@overloads(math.isnan)
def _is_nan(builder: ir.IRBuilder, a: Value) -> Value:
    return compare("!=", builder, a, a)


@overloads(math.isfinite)
def _is_finite(builder: ir.IRBuilder, a: Value) -> Value:
    return compare("<", builder, apply("abs", builder, a), math.inf)


@overloads(range)
def _range(builder: ir.IRBuilder, *bounds: Operand) -> Counter:
    dtype = common_dtype(*bounds)
    full = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    start, stop, step = (convert(builder, bound, dtype).lanes[0] for bound in full)
    return Counter(dtype, [cgutils.alloca_once_value(builder, start), stop, step])


# math.floor and math.ceil keep the type of their operand, and so does round, which rounds ties to even.
_OPERATIONS: dict[str, tuple[Callable[..., Any], ...]] = {
    "sub": (operator.sub, operator.isub),
    "mul": (operator.mul, operator.imul),
    "and": (operator.and_, operator.iand),
    "or": (operator.or_, operator.ior),
    "xor": (operator.xor, operator.ixor),
    "neg": (operator.neg,),
    "pow": (operator.pow, math.pow),
    "maximum": (max,),
    "minimum": (min,),
    "abs": (abs,),
    "rint": (round,),
    **{name: (getattr(math, name),) for name in ("sqrt", "floor", "ceil", "exp", "log")},
}
_COMPARISONS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">=": "ge", ">": "gt"}

for _op, _functions in _OPERATIONS.items():
    overloads(*_functions)(functools.partial(apply, _op))
for _symbol, _name in _COMPARISONS.items():
    overloads(getattr(operator, _name))(functools.partial(compare, _symbol))
