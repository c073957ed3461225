"""Maps: order the loops as the result lies, and tile them where an operand lies across it."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from cpu_ep import target
from cpu_ep.launch import Kernel, Launch, Routine, Scratch
from cpu_ep.schedules.context import Axis, Context, ceil_div, loop_nest, padded
from tercet import dtypes
from tercet.formula import Formula
from tercet.primitives import Map
from tercet.tensor import Tensor

BLOCK_ELEMENTS = 8192
# A transposed block's lines stay in L1 until all of each is used.
TRANSPOSE_SIDE = 64
# A square tile must fit in registers.
MAX_TILE_LANES = 8
SLOT_STEP = 5
_COSTLY_STEPS = {
    **dict.fromkeys(("div", "sqrt"), 1),
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "erf"), 2),
    **dict.fromkeys(("mod", "fmod"), 10),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan"), 20),
    **dict.fromkeys(("sinh", "cosh", "asinh", "acosh", "atanh", "pow"), 40),
}


def access_of(rows: Axis, columns: Axis) -> tuple[str, ...]:
    def how(down: int, along: int) -> str:
        if along in (0, 1):
            return "unit" if along else "same"
        return "across" if down == 1 and rows.extent >= MAX_TILE_LANES else "strided"

    return tuple(map(how, rows.strides, columns.strides))


@functools.lru_cache(4096)
def routine_for(formula: Formula, types: tuple[np.dtype, ...], access: tuple[str, ...]) -> Routine:
    lanes = min(target.register_lanes(np.dtype(step.dtype)) for step in formula.steps)
    is_plain = set(access) <= {"unit", "same"}
    return Routine(formula, types, access, lanes if is_plain else min(lanes, MAX_TILE_LANES))


def as_bytes(operands: Sequence[Tensor | Scratch], slots: int) -> tuple[Tensor | Scratch, ...]:
    """Untyped pointers, with spare ones up to `slots`, so that one kernel serves every formula."""
    pointers = [
        Tensor(o.buffer, dtypes.UINT8, (), (), o.byte_offset) if isinstance(o, Tensor) else o.as_bytes()
        for o in operands
    ]
    return (*pointers, *pointers[:1] * (slots - len(pointers)))


def in_bytes(strides: Sequence[int], types: Sequence[np.dtype], slots: int) -> tuple[int, ...]:
    return (*(stride * dtype.itemsize for stride, dtype in zip(strides, types)), *[0] * (slots - len(types)))


def schedule(map_: Map, context: Context | None = None) -> list[Launch]:
    formula, tensors = map_.formula, (map_.y, *map_.operands)
    if map_.is_copy:
        tensors = tuple(tensor.as_bits() for tensor in tensors)
        formula = Formula.of(lambda x: x, [tensors[0].dtype])
    y = tensors[0]
    nest = loop_nest(y.shape, [tensor.strides for tensor in tensors], y.order)
    nest = padded(nest or [Axis(1, (1,) * len(tensors))], 4, len(tensors))
    columns = nest.pop()
    # Rows run along the axis that an operand is contiguous in, if the columns do not.
    across = [
        i
        for i, axis in enumerate(nest)
        if any(s == 1 != abs(t) and t for s, t in zip(axis.strides, columns.strides))
    ]
    rows = nest.pop(across[-1] if across else -1)
    if columns.extent < MAX_TILE_LANES <= rows.extent:
        rows, columns = columns, rows
    access = access_of(rows, columns)
    # Short rows that interleave in memory stay in one block, so that no two threads share their lines.
    interleaved = rows.extent if "strided" in access and rows.extent < MAX_TILE_LANES else 1
    width = min(columns.extent, TRANSPOSE_SIDE if "across" in access else BLOCK_ELEMENTS // interleaved)
    parts = ceil_div(rows.extent, ceil_div(BLOCK_ELEMENTS, width)), ceil_div(columns.extent, width)
    types, slots = tuple(tensor.dtype for tensor in tensors), ceil_div(len(tensors), SLOT_STEP) * SLOT_STEP
    extents = tuple(axis.extent for axis in nest)
    arguments = {
        "routine": routine_for(formula, types, access),
        "pointers": as_bytes(tensors, slots),
        "extents": extents,
        "strides": tuple(in_bytes(axis.strides, types, slots) for axis in nest),
        "inner": tuple((axis.extent, in_bytes(axis.strides, types, slots)) for axis in (rows, columns)),
        "parts": parts,
    }
    moving = sum(t.dtype.itemsize / 24 if how in ("unit", "same") else 0.6 for t, how in zip(tensors, access))
    cycles = y.size * (moving + sum(_COSTLY_STEPS.get(step.op, 0.03) for step in formula.steps))
    return [Launch(Kernel.of("elementwise.blocks"), arguments, math.prod(extents) * math.prod(parts), cycles)]


def copy(source: Tensor, y: Tensor) -> Map:
    """For schedules that stage a tensor in another type or order."""
    return Map("", Formula.of(lambda x: x.cast(y.dtype), [source.dtype]), (source,), y)


def relaid(
    weights: Tensor,
    form: Hashable,
    lay: Callable[[Tensor], tuple[Tensor, list[Map]]],
    context: Context,
    launches: list[Launch],
) -> Tensor:
    """The tensor that `lay` makes: now and for every plan if the weights are constant, or else by `launches`."""
    known = context.packed.setdefault(weights.buffer, {}) if weights.is_constant else {}
    key = (form, weights.offset, weights.shape, weights.strides)
    if key not in known:
        result, maps = lay(weights)
        if weights.is_constant:
            context.evaluate(maps)
        else:
            launches.extend(launch for map_ in maps for launch in schedule(map_))
        known[key] = result
    return known[key]


def zero(y: Tensor) -> Map:
    return Map("", Formula.constant(0, dtypes.computed_as(y.dtype)), (), y)
