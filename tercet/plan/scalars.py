"""Works out on the host the single numbers that depend on shapes alone, such as an attention's scale."""

from dataclasses import replace

from tercet import registry
from tercet.plan.bind import Program
from tercet.plan.dataflow import Dataflow
from tercet.primitives import Map, Primitive
from tercet.tensor import Buffer


def fold_scalars(program: Program) -> Program:
    flow, known = Dataflow(program), set[Buffer]()
    folded: list[Primitive] = []
    kept = []
    for primitive in program.primitives:
        if (
            isinstance(primitive, Map)
            and primitive.y.buffer.nbytes == primitive.y.dtype.itemsize
            and all(operand.is_constant or operand.buffer in known for operand in primitive.operands)
            and flow.is_private(primitive.y, flow.readers(primitive.y))
        ):
            folded.append(primitive)
            known.add(primitive.y.buffer)
        else:
            kept.append(primitive)
    if folded:
        registry.host_provider().evaluate(folded)
    return replace(program, primitives=kept)
