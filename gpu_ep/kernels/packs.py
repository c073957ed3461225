"""Intrinsics for packs whose lanes lie apart in memory. They let a thread issue several loads at once."""

from __future__ import annotations

import functools

from llvmlite import ir

from gpu_ep.kernels.arithmetic import I32, apply
from gpu_ep.kernels.binding import Pointer, Value, intrinsic
from gpu_ep.kernels.intrinsics import index, load
from tercet import dtypes


def lanes_of(pack: Value) -> list[Value]:
    return [Value(pack.dtype, [lane]) for lane in pack.lanes]


@intrinsic
def lane_numbers(builder: ir.IRBuilder, lanes: int) -> Value:
    """The indices 0, 1, 2 and so on."""
    return index(builder, Value(dtypes.INT32, [I32(number) for number in range(lanes)]))


@intrinsic
def across(builder: ir.IRBuilder, op: str, pack: Value) -> Value:
    """The lanes combined by an operation of `tercet.formula`."""
    return functools.reduce(functools.partial(apply, op, builder), lanes_of(pack))


@intrinsic
def load_each(builder: ir.IRBuilder, pointer: Pointer, offsets: Value, lanes: int) -> tuple[Value, ...]:
    """A pack of adjacent elements from each offset."""
    return tuple(load(builder, pointer, offset, lanes) for offset in lanes_of(offsets))


@intrinsic
def gather(builder: ir.IRBuilder, pointer: Pointer, offsets: Value) -> Value:
    """One element from each offset, as a pack."""
    elements = load_each(builder, pointer, offsets, 1)
    return Value(elements[0].dtype, [element.lanes[0] for element in elements])
