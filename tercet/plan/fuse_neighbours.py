"""Merges pools and scatters with the maps beside them, for a provider whose kernels can take those."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tercet import dtypes
from tercet.formula import Formula
from tercet.plan.bind import Program
from tercet.plan.dataflow import Dataflow, same_elements, seen_as, with_numbers
from tercet.primitives import Map, Pool, Primitive, Scatter
from tercet.tensor import Tensor


def fuse_neighbours(program: Program, can_fuse: Callable[[Primitive], bool]) -> Program:
    """For a program whose maps are fused with one another already."""
    flow = Dataflow(program)
    for primitive in program.primitives:
        for absorb in _ABSORBERS.get(type(primitive), ()):
            if (found := absorb(flow, primitive, program)) and can_fuse(found[0]):
                merged, absorbed = found
                flow.replace([primitive, absorbed], [merged], max(primitive, absorbed, key=flow.position))
                primitive = merged
    return flow.program()


def _stored(primitive: Map) -> Formula:
    """The formula, with the rounding that storing its result does."""
    types = [operand.dtype for operand in primitive.operands]
    return (
        Formula.of(lambda *x: primitive.formula(*x).cast(primitive.y.dtype), types)
        if types
        else primitive.formula
    )


def _unary(primitive: Map, program: Program) -> tuple[Formula, Tensor] | None:
    """The map as a function of one operand. Numbers that come from shapes would each need their own kernel."""
    formula, operands = with_numbers(_stored(primitive), primitive.operands)
    numbers: Sequence[Tensor] = [operand for operand in primitive.operands if operand not in operands]
    is_unary = len(operands) == 1 and all(number.buffer in program.weights for number in numbers)
    return (formula, operands[0]) if is_unary else None


def _laid_like(tensor: Tensor, model: Tensor) -> Tensor | None:
    """The tensor with the very strides of `model`, if it lies the same way."""
    view = replace(tensor, strides=model.strides)
    return view if same_elements(view, tensor) else None


def _with_prologue(flow: Dataflow, pool: Pool, program: Program) -> tuple[Pool, Map] | None:
    feeder = flow.feeding_map(pool.x, pool)
    view = feeder and seen_as(feeder, feeder.y, pool.x)
    unary = view and _unary(view, program)
    x = unary and _laid_like(unary[1], pool.x)
    if not (feeder and unary and x) or dtypes.computed_as(x.dtype) != dtypes.computed_as(pool.x.dtype):
        return None
    return replace(pool, x=x, prologue=unary[0]), feeder


def _with_epilogue(flow: Dataflow, pool: Pool, program: Program) -> tuple[Pool, Primitive] | None:
    after = flow.following_map(pool.y)
    unary = after and _unary(after, program)
    y = after and _laid_like(after.y, pool.y)
    if not (unary and y) or pool.indices:
        return None
    formula = Formula.of(lambda x: unary[0](x.cast(pool.y.dtype)), [dtypes.computed_as(pool.y.dtype)])
    return replace(pool, y=y, epilogue=formula), flow.readers(pool.y)[0]


def _with_updates(flow: Dataflow, scatter: Scatter, program: Program) -> tuple[Scatter, Map] | None:
    feeder, dtype = flow.feeding_map(scatter.updates, scatter), scatter.updates.dtype
    if not (feeder and feeder.operands) or feeder.y.dtype.itemsize != dtype.itemsize or dtype.kind == "c":
        return None
    operands = tuple(operand.permute(feeder.y.order) for operand in feeder.operands)
    return replace(scatter, prologue=_stored(feeder), operands=operands), feeder


_ABSORBERS: dict[type, tuple[Callable[..., tuple[Primitive, Primitive] | None], ...]] = {
    Pool: (_with_prologue, _with_epilogue),
    Scatter: (_with_updates,),
}
