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

from gpu_ep.kernels.arithmetic import Operand, add, apply, compare, convert, quotient
from gpu_ep.kernels.binding import Pointer, Value, index_dtype, intrinsic, static
from gpu_ep.kernels.intrinsics import device_function, dot, index, inside, store, where
from gpu_ep.kernels.pool_reducers import NOWHERE, Partial, combine, either, finish, nothing, tap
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


def _divisor(builder: ir.IRBuilder, geometry: Any, starts: Sequence[Value], dtype: Any) -> Value:
    """The number of counted taps in the window that starts here."""
    counts = []
    for axis, start in zip(SPATIAL, starts):
        begin, dilation = geometry.counted_begin[axis], geometry.dilations[axis]
        length = apply("sub", builder, geometry.counted_end[axis], begin)
        taps = vector(builder, range(0, geometry.kernel[axis] * dilation, dilation))
        flags = inside(builder, add(builder, apply("sub", builder, start, begin), taps), length)
        count = functools.reduce(functools.partial(add, builder), scalars(index(builder, flags)))
        counts.append(convert(builder, apply("maximum", builder, count, 1), dtype))
    return functools.reduce(functools.partial(apply, "mul", builder), counts)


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

    A box of taps is halved along its outermost axis, where the offsets pass a power of two. Windows that
    overlap thus arrive at the same halves, which makes the reduction separable and keeps it in window order.
    """
    reducer, patch, lanes = structure
    starts, lows, highs = scalars(start), scalars(low), scalars(high)

    @functools.cache
    def along(axis: int, offset: int) -> tuple[Value, Value, Value]:
        wanted = add(builder, starts[axis], offset)
        nearest = apply("minimum", builder, apply("maximum", builder, wanted, lows[axis]), highs[axis])
        step = apply("mul", builder, apply("sub", builder, nearest, lows[axis]), strides[axis])
        place = apply("mul", builder, nearest, geometry.index_strides[axis])
        return step, place, compare("==", builder, nearest, wanted)

    @functools.cache
    def reduced(box: tuple[tuple[int, ...], ...]) -> Partial:
        for axis, offsets in enumerate(box):
            if len(offsets) > 1:
                bit = (offsets[0] ^ offsets[-1]).bit_length() - 1
                middle = sum(offset >> bit == offsets[0] >> bit for offset in offsets)
                halves = [(*box[:axis], half, *box[axis + 1 :]) for half in (offsets[:middle], offsets[middle:])]
                return combine(builder, reducer, *map(reduced, halves))
        steps, places, flags = zip(*(along(axis, offset) for axis, (offset,) in zip(SPATIAL, box)))
        total = functools.partial(functools.reduce, functools.partial(add, builder))
        partial = tap(builder, reducer, total(steps, source), lanes, total(places))
        if reducer.masked:
            return either(builder, _all(builder, flags), partial, nothing(builder, reducer, source, lanes))
        return partial

    def taps(axis: int, output: int) -> tuple[int, ...]:
        first, dilation = output * geometry.strides[axis], geometry.dilations[axis]
        return tuple(range(first, first + geometry.kernel[axis] * dilation, dilation))

    results = []
    for output in itertools.product(*map(range, patch)):
        box = tuple(map(taps, SPATIAL, output))
        divisor: Operand = math.prod(geometry.kernel)
        if reducer.counted:
            corner = [add(builder, starts[axis], offsets[0]) for axis, offsets in zip(SPATIAL, box)]
            divisor = _divisor(builder, geometry, corner, dtypes.computed_as(source.dtype))
        results.append((reduced(box), divisor))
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
