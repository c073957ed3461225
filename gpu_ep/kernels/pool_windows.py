"""How a thread reduces windows, whether they are in global or in shared memory.

A position is a pack of five indices (see `Axes`), so one expression does the arithmetic of every axis.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from gpu_ep.kernels.arithmetic import Operand, add, apply, compare, convert, ptx, quotient
from gpu_ep.kernels.binding import Pointer, Value, index_dtype, intrinsic, static
from gpu_ep.kernels.intrinsics import device_function, dot, index, inside, store, where
from gpu_ep.kernels.pool_reducers import NOWHERE, Partial, combine, finish, nothing, reinterpreted, tap
from gpu_ep.schedules.pool_arguments import Reducer
from tercet import dtypes

IMAGE, DEPTH, ROW, COLUMN, CHANNEL = range(5)
SPATIAL = (DEPTH, ROW, COLUMN)
# A partial result and an average's divisor.
Result = tuple[Partial, Operand]


@intrinsic
def vector(builder: ir.IRBuilder, numbers: Sequence[Operand]) -> Value:
    return Value(index_dtype(), [index(builder, number).lanes[0] for number in numbers])


def scalars(pack: Value) -> list[Value]:
    return [Value(pack.dtype, [lane]) for lane in pack.lanes]


@intrinsic
def offset_of(builder: ir.IRBuilder, position: Value, strides: tuple[Operand, ...]) -> Value:
    return dot(builder, scalars(position), strides)


def _all(builder: ir.IRBuilder, conditions: Sequence[Value]) -> Value:
    return functools.reduce(functools.partial(apply, "and", builder), conditions)


def when(builder: ir.IRBuilder, conditions: Sequence[Value]) -> Any:
    """A context whose code runs if all the conditions hold."""
    if not conditions:
        return contextlib.nullcontext()
    return builder.if_then(builder.trunc(_all(builder, conditions).lanes[0], ir.IntType(1)))


def _moved(builder: ir.IRBuilder, pointer: Pointer, nbytes: ir.Value) -> Pointer:
    moved = add(builder, reinterpreted(builder, pointer, dtypes.UINT8), Value(dtypes.INT64, [nbytes]))
    return reinterpreted(builder, moved, pointer.dtype)


def _in_bytes(builder: ir.IRBuilder, count: Value, stride: Operand, itemsize: int) -> ir.Value:
    """count * stride elements. Hidden from LLVM, which would scale each tap's sum of offsets anew."""
    if isinstance(stride, Value):
        count, stride = apply("mul", builder, count, stride), 1
    if not stride:
        return ir.IntType(64)(0)
    operation = "wide.s32" if count.dtype == dtypes.INT32 else "lo.s64"
    return ptx(builder, f"mul.{operation} $0, $1, {stride * itemsize};", ir.IntType(64), *count.lanes)


def counted_taps(builder: ir.IRBuilder, geometry: Any, axis: int, start: Value, dtype: Any) -> Value:
    """The share of one axis in an average's divisor, for the window that starts here."""
    begin, dilation = geometry.counted_begin[axis], geometry.dilations[axis]
    length, count = apply("sub", builder, geometry.counted_end[axis], begin), index(builder, 0)
    for offset in range(0, geometry.kernel[axis] * dilation, dilation):
        position = add(builder, apply("sub", builder, start, begin), offset)
        count = add(builder, count, index(builder, inside(builder, position, length)))
    return convert(builder, apply("maximum", builder, count, 1), dtype)


def halved(offsets: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Rising offsets, cut where they pass a power of two, so that windows that overlap share their halves."""
    bit = (offsets[0] ^ offsets[-1]).bit_length() - 1
    middle = sum(offset >> bit == offsets[0] >> bit for offset in offsets)
    return offsets[:middle], offsets[middle:]


def taps_of(geometry: Any, axis: int, output: int) -> tuple[int, ...]:
    """The offsets of a window's taps, from the start of the window that is `output` places before it."""
    first, dilation = output * geometry.strides[axis], geometry.dilations[axis]
    return tuple(range(first, first + geometry.kernel[axis] * dilation, dilation))


@intrinsic
def _unrolled(
    builder: ir.IRBuilder,
    structure: tuple[Reducer, tuple[int, ...], int],
    geometry: Any,
    source: Pointer,
    strides: tuple[Operand, ...],
    low: Value,
    high: Value,
    start: Value,
) -> tuple[Result, ...]:
    """Straight-line code for a patch of windows, which share their loads and partial results.

    A box of taps is halved along its outermost axis first, which separates the axes and keeps window order.
    """
    reducer, patch, lanes = structure
    starts, lows, spans = scalars(start), scalars(low), scalars(apply("sub", builder, high, low))
    dtype = dtypes.computed_as(source.dtype)

    @functools.cache
    def along(axis: int, offset: int) -> tuple[ir.Value, Value, Value]:
        wanted = add(builder, apply("sub", builder, starts[axis], lows[axis]), offset)
        nearest = apply("minimum", builder, apply("maximum", builder, wanted, 0), spans[axis])
        place = apply("mul", builder, add(builder, nearest, lows[axis]), geometry.index_strides[axis])
        step = _in_bytes(builder, nearest, strides[axis], source.dtype.itemsize)
        return step, place, compare("==", builder, nearest, wanted)

    @functools.cache
    def reduced(box: tuple[tuple[int, ...], ...]) -> Partial:
        for axis, offsets in enumerate(box):
            if len(offsets) > 1:
                halves = [(*box[:axis], half, *box[axis + 1 :]) for half in halved(offsets)]
                return combine(builder, reducer, *map(reduced, halves))
        steps, places, flags = zip(*(along(axis, offset) for axis, (offset,) in zip(SPATIAL, box)))
        pointer = functools.reduce(functools.partial(_moved, builder), steps, source)
        place = functools.reduce(functools.partial(add, builder), places)
        return tap(builder, reducer, pointer, lanes, place, _all(builder, flags) if reducer.masked else None)

    @functools.cache
    def count(axis: int, output: int) -> Value:
        first = add(builder, starts[axis], output * geometry.strides[axis])
        return counted_taps(builder, geometry, axis, first, dtype)

    results = []
    for output in itertools.product(*map(range, patch)):
        divisor: Operand = math.prod(geometry.kernel)
        if reducer.counted:
            divisor = functools.reduce(functools.partial(apply, "mul", builder), map(count, SPATIAL, output))
        results.append((reduced(tuple(taps_of(geometry, *each) for each in zip(SPATIAL, output))), divisor))
    return tuple(results)


@intrinsic
def _taps_before(builder: ir.IRBuilder, distance: Value, geometry: Any) -> Value:
    """Along each axis, how many taps of a window are less than `distance` from its start."""
    dilations = vector(builder, geometry.dilations)
    reach = apply("maximum", builder, apply("sub", builder, add(builder, distance, dilations), 1), 0)
    counts = [quotient(builder, *pair) for pair in zip(scalars(reach), geometry.dilations)]
    return apply("minimum", builder, vector(builder, counts), vector(builder, geometry.kernel))


def window_reader(reducer: Reducer, patch: tuple[int, ...] | None, lanes: int) -> Any:
    """A function that gives the results of the patch of outputs from `first` on.

    `source` holds the input from `low` to `high`, and nothing beyond is read. With no patch, there is one
    output, and the window is walked in loops whose bounds leave out the padding.
    """
    structure, how = static((reducer, patch, lanes)), static(reducer)

    @device_function
    def unrolled(geometry: Any, source: Any, strides: Any, low: Any, high: Any, first: Any) -> Any:
        start = first * vector(geometry.strides) - vector(geometry.pads)
        image = source + offset_of((start - low) * vector((1, 0, 0, 0, 1)), strides)
        return _unrolled(structure, geometry, image, strides, low, high, start)

    @device_function
    def looped(geometry: Any, source: Any, strides: Any, low: Any, high: Any, first: Any) -> Any:
        start = first * vector(geometry.strides) - vector(geometry.pads)
        begin, end = _taps_before(low - start, geometry), _taps_before(high + 1 - start, geometry)
        total = nothing(how, source, lanes)
        for depth in range(begin[DEPTH], end[DEPTH]):
            for row in range(begin[ROW], end[ROW]):
                # Summing each row by itself keeps the rounding error of a large window small.
                line = nothing(how, source, lanes)
                for column in range(begin[COLUMN], end[COLUMN]):
                    at = start + vector((0, depth, row, column, 0)) * vector(geometry.dilations)
                    place = offset_of(at * vector((0, 1, 1, 1, 0)), geometry.index_strides)
                    line = combine(how, line, tap(how, source + offset_of(at - low, strides), lanes, place))
                total = combine(how, total, line)
        counts = _taps_before(vector(geometry.counted_end) - start, geometry)
        counts -= _taps_before(vector(geometry.counted_begin) - start, geometry)
        return ((total, max(counts[DEPTH] * counts[ROW] * counts[COLUMN], 1)),)

    return unrolled if patch else looped


@intrinsic
def write_patch(
    builder: ir.IRBuilder,
    structure: tuple[Reducer, tuple[int, ...] | None],
    geometry: Any,
    targets: tuple[Pointer, ...],
    strides: tuple[Operand, ...],
    origin: Value,
    first: Value,
    end: Value,
    results: tuple[Result, ...],
) -> None:
    """Stores those results of the patch at `first` that come before `end`.

    `targets` are where the values, and perhaps the indices, have the output `origin`.
    """
    reducer, patch = structure
    corner = offset_of(builder, apply("sub", builder, first, origin), strides)
    room, firsts = scalars(apply("sub", builder, end, first)), scalars(first)
    for output, ((total, place), divisor) in zip(itertools.product(*map(range, patch or (1, 1, 1))), results):
        packs = [finish(builder, reducer, total, divisor)]
        if reducer.indexed:
            channels = add(builder, firsts[CHANNEL], vector(builder, range(len(place.lanes))))
            planes = dot(builder, (firsts[IMAGE], channels), geometry.index_strides[::CHANNEL])
            is_empty = compare("==", builder, place, NOWHERE) if reducer.masked else 0
            packs.append(where(builder, is_empty, NOWHERE, add(builder, planes, place)))
        fits = [compare("<", builder, step, room[axis]) for axis, step in zip(SPATIAL, output) if step]
        offset = add(builder, corner, dot(builder, output, strides[DEPTH:CHANNEL]))
        with when(builder, fits):
            store(builder, targets, offset, tuple(packs))
