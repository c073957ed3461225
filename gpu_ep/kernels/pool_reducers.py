"""The arithmetic of each kind of pooling, as intrinsics that take a `Reducer`.

A partial result is a pair: a pack of values and, for MaxPool's indices, the place of each in its plane.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir

from gpu_ep.kernels.arithmetic import F32, I16, I32, CudaEmitter, Operand, add, apply, compare, convert, ptx
from gpu_ep.kernels.binding import Pointer, Value, index_dtype, intrinsic
from gpu_ep.kernels.intrinsics import evaluate, load, where
from gpu_ep.schedules.pool_arguments import Reducer
from tercet import dtypes
from tercet.formula_llvm import element_type

Partial = tuple[Value, Value]
# Larger or fractional exponents go through the maths library.
MAX_MULTIPLIED_EXPONENT = 16
NOWHERE = -1
PAIR = ir.VectorType(I16, 2)


@intrinsic
def nothing(builder: ir.IRBuilder, reducer: Reducer, source: Pointer, lanes: int) -> Partial:
    """The result of no taps."""
    identity = dtypes.lowest(reducer.half or source.dtype) if reducer.kind == "max" else 0
    if reducer.half:
        identity = int(np.array(identity, reducer.half).view(source.dtype))
    values = convert(builder, identity, dtypes.computed_as(source.dtype), lanes)
    return values, convert(builder, NOWHERE, index_dtype(), lanes)


def reinterpreted(builder: ir.IRBuilder, pointer: Pointer, dtype: np.dtype) -> Pointer:
    return Pointer(dtype, builder.bitcast(pointer.address, element_type(dtype).as_pointer()))


def paired(builder: ir.IRBuilder, halves: Value) -> Value:
    """16-bit lanes as half as many words, so that one instruction serves two."""
    words = []
    for low, high in zip(halves.lanes[::2], halves.lanes[1::2]):
        pair = builder.insert_element(builder.insert_element(PAIR(ir.Undefined), low, I32(0)), high, I32(1))
        words.append(builder.bitcast(pair, I32))
    return Value(dtypes.INT32, words)


def unpaired(builder: ir.IRBuilder, words: Value) -> Value:
    """Taken apart as a vector, since an instruction can name half a register but a shift costs one more."""
    pairs = [builder.bitcast(word, PAIR) for word in words.lanes]
    return Value(
        np.dtype(np.uint16), [builder.extract_element(pair, I32(i)) for pair in pairs for i in (0, 1)]
    )


@intrinsic
def tap(
    builder: ir.IRBuilder,
    reducer: Reducer,
    source: Pointer,
    lanes: int,
    place: Operand = 0,
    wanted: Any = None,
) -> Partial:
    """The result of the pack at `source`, or `nothing` if it is not `wanted`. It is read either way."""
    is_paired = source.dtype.itemsize == 2 and lanes > 1 and not (reducer.indexed or reducer.prologue)
    blank, _ = nothing(builder, reducer, source, lanes)
    if is_paired:
        values = load(builder, reinterpreted(builder, source, dtypes.INT32), 0, lanes // 2)
        blank = paired(builder, blank) if reducer.half else convert(builder, 0, dtypes.INT32)
    else:
        values = load(builder, source, 0, lanes)
    if reducer.prologue:
        values = evaluate(builder, reducer.prologue, (values,))
    if wanted is not None:
        values, place = where(builder, wanted, values, blank), where(builder, wanted, place, NOWHERE)
    if is_paired:
        values = unpaired(builder, values)
    if is_paired and not reducer.half:
        values = Value(
            dtypes.FLOAT32, [CudaEmitter(builder).widen(half, source.dtype) for half in values.lanes]
        )
    if reducer.kind == "lp":
        base = values if reducer.p % 2 == 0 else apply("abs", builder, values)
        if reducer.p in range(MAX_MULTIPLIED_EXPONENT + 1):
            values = functools.reduce(functools.partial(apply, "mul", builder), [base] * int(reducer.p))
        else:
            values = apply("pow", builder, base, reducer.p)
    return values, convert(builder, place, index_dtype(), lanes)


def _larger_halves(builder: ir.IRBuilder, half: np.dtype, a: Value, b: Value) -> Value:
    """The maximum of 16-bit floats is exact, so it needs no widening and takes two lanes at a time."""
    name = "f16" if half == dtypes.FLOAT16 else "bf16"
    if len(a.lanes) == 1:
        return Value(a.dtype, [ptx(builder, f"max.NaN.{name} $0, $1, $2;", I16, *a.lanes, *b.lanes)])
    pairs = zip(paired(builder, a).lanes, paired(builder, b).lanes)
    words = [ptx(builder, f"max.NaN.{name}x2 $0, $1, $2;", I32, *pair) for pair in pairs]
    return unpaired(builder, Value(dtypes.INT32, words))


@intrinsic
def combine(builder: ir.IRBuilder, reducer: Reducer, earlier: Partial, later: Partial) -> Partial:
    (a, place), (b, later_place) = earlier, later
    if reducer.half:
        return _larger_halves(builder, reducer.half, a, b), place
    if not reducer.indexed:
        return apply("maximum" if reducer.kind == "max" else "add", builder, a, b), place
    stays = apply("or", builder, compare(">=", builder, a, b), compare("!=", builder, a, a))
    if reducer.masked:
        stays = apply("and", builder, stays, compare("!=", builder, place, NOWHERE))
    return where(builder, stays, a, b), where(builder, stays, place, later_place)


@intrinsic
def across_lanes(builder: ir.IRBuilder, reducer: Reducer, partial: Partial) -> Partial:
    """All the lanes of a pack combined into one."""
    while middle := len(partial[0].lanes) // 2:
        sides: Any = [[Value(v.dtype, v.lanes[i : i + middle]) for v in partial] for i in (0, middle)]
        partial = combine(builder, reducer, *sides)
    return partial


@intrinsic
def fold(
    builder: ir.IRBuilder, reducer: Reducer, source: Pointer, offsets: Value, end: Value | None, lanes: int
) -> Partial:
    """The packs at those of the rising `offsets` that are below `end`, if there is one, as the first must be.

    The others read the first again, so that no load is in a branch and all are in flight together.
    """
    first, *others = (Value(offsets.dtype, [lane]) for lane in offsets.lanes)
    partials = [tap(builder, reducer, add(builder, source, first), lanes)]
    for offset in others:
        wanted = end and compare("<", builder, offset, end)
        pointer = add(builder, source, where(builder, wanted, offset, first) if wanted else offset)
        # A maximum does not mind the same pack twice.
        partials.append(tap(builder, reducer, pointer, lanes, 0, None if reducer.kind == "max" else wanted))
    return functools.reduce(functools.partial(combine, builder, reducer), partials)


@intrinsic
def finish(builder: ir.IRBuilder, reducer: Reducer, total: Value, count: Operand) -> Value:
    """An output, from the values of a partial result and an average's divisor."""
    result = _pooled(builder, reducer, total, count)
    return evaluate(builder, reducer.epilogue, (result,)) if reducer.epilogue else result


def _pooled(builder: ir.IRBuilder, reducer: Reducer, total: Value, count: Operand) -> Value:
    if reducer.kind == "lp" and reducer.p != 1:
        return (
            apply("sqrt", builder, total) if reducer.p == 2 else apply("pow", builder, total, 1 / reducer.p)
        )
    if reducer.kind != "average":
        return total
    (divisor,) = convert(builder, count, total.dtype).lanes
    if total.dtype == dtypes.FLOAT32 and isinstance(count, Value):
        # Within one unit in the last place, where a division takes ten instructions and a branch.
        reciprocal = ptx(builder, "rcp.approx.ftz.f32 $0, $1;", F32, divisor)
    else:
        reciprocal = builder.fdiv(divisor.type(1), divisor)
    return apply("mul", builder, total, Value(total.dtype, [reciprocal]))
