"""Intrinsics for the kernels of `rows`. They unroll a `Chain` over the few packs that a thread has at a time."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from llvmlite import ir

from gpu_ep.kernels.arithmetic import add, apply, compare, convert
from gpu_ep.kernels.binding import Value, intrinsic
from gpu_ep.kernels.intrinsics import checked_index, evaluate, index, read, unravel, where, write
from gpu_ep.kernels.packs import across, lane_numbers
from gpu_ep.schedules.rows import Chain
from gpu_ep.schedules.teams import TURNS
from tercet import dtypes
from tercet.formula import Formula
from tercet.plan.rows import IMPLICIT_INPUTS, Reduction


class Turn(NamedTuple):
    """One pack of a row."""

    is_inside: Value
    coordinates: tuple[Value, ...]
    # The inputs of a formula, but for the totals.
    inputs: tuple[Value, ...]


@intrinsic
def look_up(builder: ir.IRBuilder, operands: Any, row: tuple[Value, ...]) -> tuple[Any, ...]:
    """The operands' views, with those of tables moved on to the slice that this row's index gives."""
    views = list(operands.views)
    for table in operands.tables:
        start = (*row, *[0] * (len(views[0].strides) - len(row)))
        # Loads that the formula does not use are compiled away.
        inputs = (*[index(builder, 0)] * IMPLICIT_INPUTS, *read(builder, operands.views, start, 1))
        chosen = checked_index(builder, evaluate(builder, table.formula, inputs), table.extent, table.status)
        view = views[table.operand]
        offset = apply("mul", builder, chosen, table.pitch)
        views[table.operand] = view._replace(pointer=add(builder, view.pointer, offset))
    return tuple(views)


@intrinsic
def fetch(
    builder: ir.IRBuilder, chain: Chain, teams: Any, operands: Any, row: tuple[Value, ...], first: Value
) -> tuple[Turn, ...]:
    """The thread's packs from `first` on. Past the end it reads the last again, so no load is in a branch."""
    lanes = 1 if chain.columns else chain.lanes
    length = convert(builder, apply("mul", builder, teams.length, lanes), dtypes.INT64)
    turns = []
    for turn in range(TURNS):
        wanted = add(builder, first, apply("mul", builder, teams.size, turn))
        pack = apply("minimum", builder, wanted, add(builder, teams.length, -1))
        coordinates = (*row, *unravel(builder, pack, teams.row_extents))
        positions = add(builder, apply("mul", builder, pack, lanes), lane_numbers(builder, lanes))
        values = read(builder, operands, coordinates, chain.lanes)
        inputs = (convert(builder, positions, dtypes.INT64), length, *values)
        turns.append(Turn(compare("<", builder, wanted, teams.length), coordinates, inputs))
    return tuple(turns)


def _value(builder: ir.IRBuilder, formula: Formula, turn: Turn, totals: tuple[Value, ...]) -> Value:
    return evaluate(builder, formula, (*turn.inputs, *totals))


@intrinsic
def identity(builder: ir.IRBuilder, reduction: Reduction, lanes: int) -> Value:
    return convert(builder, reduction.identity, reduction.formula.dtype, lanes)


@intrinsic
def combine(builder: ir.IRBuilder, reduction: Reduction, a: Value, b: Value) -> Value:
    return apply(reduction.op, builder, a, b)


@intrinsic
def reduce_turns(
    builder: ir.IRBuilder, chain: Chain, turns: tuple[Turn, ...], totals: tuple[Value, ...]
) -> Value:
    """The thread's share of the first reduction that is not among `totals`."""
    reduction = chain.reductions[len(totals)]
    shares = []
    for turn in turns:
        values = convert(
            builder, _value(builder, reduction.formula, turn, totals), reduction.formula.dtype, chain.lanes
        )
        share = values if chain.columns else across(builder, reduction.op, values)
        shares.append(where(builder, turn.is_inside, share, identity(builder, reduction, 1)))
    return functools.reduce(functools.partial(combine, builder, reduction), shares)


def _write_if(
    builder: ir.IRBuilder, is_wanted: Value, view: Any, turn: Turn, value: Value, lanes: int
) -> None:
    with builder.if_then(builder.trunc(is_wanted.lanes[0], ir.IntType(1))):
        write(builder, view, turn.coordinates, Value(value.dtype, value.lanes[:lanes]), lanes)


@intrinsic
def write_elements(
    builder: ir.IRBuilder,
    chain: Chain,
    views: Any,
    turns: tuple[Turn, ...],
    totals: tuple[Value, ...],
    is_real: Value,
) -> None:
    for turn in turns:
        is_wanted = apply("and", builder, is_real, turn.is_inside)
        for formula, view in zip(chain.elements, views, strict=True):
            _write_if(builder, is_wanted, view, turn, _value(builder, formula, turn, totals), chain.lanes)


@intrinsic
def write_summaries(
    builder: ir.IRBuilder,
    chain: Chain,
    views: Any,
    turns: tuple[Turn, ...],
    totals: tuple[Value, ...],
    is_wanted: Value,
) -> None:
    lanes = chain.lanes if chain.columns else 1
    for formula, view in zip(chain.summaries, views, strict=True):
        _write_if(builder, is_wanted, view, turns[0], _value(builder, formula, turns[0], totals), lanes)
