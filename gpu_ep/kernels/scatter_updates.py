"""How scatter kernels get their updates: from memory, or computed on the spot from a map's operands."""

from typing import Any

import numpy as np
from llvmlite import ir

from gpu_ep.kernels.arithmetic import CudaEmitter, convert
from gpu_ep.kernels.binding import Pointer, Value, intrinsic
from gpu_ep.kernels.intrinsics import dot, evaluate, load, unravel
from gpu_ep.kernels.packs import lanes_of
from tercet import dtypes
from tercet.formula_llvm import element_type


@intrinsic
def update_at(builder: ir.IRBuilder, source: Any, offset: Value, lanes: int) -> Value:
    """A pack of adjacent updates. `source` is a pointer or a `Computed`."""
    if isinstance(source, Pointer):
        return load(builder, source, offset, lanes)
    position = unravel(builder, dot(builder, (offset, source.start), (1, 1)), source.extents)
    inputs = [
        load(builder, view.pointer, dot(builder, position, view.strides), lanes if view.step else 1)
        for view in source.operands
    ]
    result = evaluate(builder, source.formula, tuple(inputs))
    return _reinterpreted(
        builder, convert(builder, result, result.dtype, lanes), source.formula.dtype, source.dtype
    )


def _reinterpreted(builder: ir.IRBuilder, value: Value, have: np.dtype, wanted: np.dtype) -> Value:
    """What storing the value as one type and loading it as the other would give."""
    if have == wanted:
        return value
    emitter = CudaEmitter(builder)
    stored = [emitter.narrow(lane, have) if have in dtypes.HALVES else lane for lane in value.lanes]
    bits = [builder.bitcast(lane, element_type(wanted)) for lane in stored]
    return Value(
        dtypes.computed_as(wanted), [emitter.widen(b, wanted) if wanted in dtypes.HALVES else b for b in bits]
    )


@intrinsic
def packs_at(builder: ir.IRBuilder, source: Any, offsets: Value, lanes: int) -> tuple[Value, ...]:
    return tuple(update_at(builder, source, offset, lanes) for offset in lanes_of(offsets))


@intrinsic
def elements_at(builder: ir.IRBuilder, source: Any, offsets: Value) -> Value:
    """One update from each offset, as a pack."""
    elements = packs_at(builder, source, offsets, 1)
    return Value(elements[0].dtype, [element.lanes[0] for element in elements])
