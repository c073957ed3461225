"""Maps: order the loops as the result lies, and tile them where an operand lies across it."""

import math
from collections.abc import Sequence

import numpy as np

from cpu_ep import target
from cpu_ep.launch import Kernel, Launch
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
_COSTLY_STEPS = {"exp": 2, "div": 1, "sqrt": 1, "mod": 10, "log": 20, "tanh": 30, "erf": 30, "pow": 40}


def access_of(rows: Axis, columns: Axis) -> tuple[str, ...]:
    def how(down: int, along: int) -> str:
        if along in (0, 1):
            return "unit" if along else "same"
        return "across" if down == 1 and rows.extent >= MAX_TILE_LANES else "strided"

    return tuple(map(how, rows.strides, columns.strides))


def lanes_for(formula: Formula, access: Sequence[str]) -> int:
    lanes = min(target.register_lanes(np.dtype(step.dtype)) for step in formula.steps)
    return lanes if set(access) <= {"unit", "same"} else min(lanes, MAX_TILE_LANES)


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
    width = min(
        columns.extent,
        TRANSPOSE_SIDE
        if "across" in access
        else BLOCK_ELEMENTS // (rows.extent if "strided" in access and rows.extent < MAX_TILE_LANES else 1),
    )
    parts = ceil_div(rows.extent, ceil_div(BLOCK_ELEMENTS, width)), ceil_div(columns.extent, width)
    extents, strides = zip(*nest)
    kernel = Kernel.of("elementwise.blocks", formula=formula, access=access, lanes=lanes_for(formula, access))
    arguments = {
        "pointers": tensors,
        "extents": extents,
        "strides": strides,
        "inner": (rows, columns),
        "parts": parts,
    }
    moving = sum(t.dtype.itemsize / 24 if how in ("unit", "same") else 0.6 for t, how in zip(tensors, access))
    cycles = y.size * (moving + sum(_COSTLY_STEPS.get(step.op, 0.03) for step in formula.steps))
    return [Launch(kernel, arguments, math.prod(extents) * math.prod(parts), cycles)]


def copy(source: Tensor, y: Tensor) -> Map:
    """For schedules that stage a tensor in another type or order."""
    return Map("", Formula.of(lambda x: x.cast(y.dtype), [source.dtype]), (source,), y)


def zero(y: Tensor) -> Map:
    return Map("", Formula.constant(0, dtypes.computed_as(y.dtype)), (), y)
