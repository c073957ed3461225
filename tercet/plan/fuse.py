"""Rewrites of a program that save passes over memory."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from tercet.formula import Formula, Term
from tercet.plan.bind import Program
from tercet.plan.dataflow import same_elements, seen_as
from tercet.primitives import Map, Primitive, Product
from tercet.tensor import Buffer, Tensor

# These bound a fused kernel's registers and compile time.
MAX_OPERANDS = 8
MAX_STEPS = 64


def fuse(program: Program, can_fuse: Callable[[Product], bool]) -> Program:
    """Merge each map with the maps or the product whose results it alone reads."""
    readers = Counter(b for p in program.primitives for b in {tensor.buffer for tensor in p.reads()})
    readers.update(tensor.buffer for tensor in program.outputs)
    writers = Counter(tensor.buffer for p in program.primitives for tensor in p.writes())
    kept: dict[int, Primitive] = {}
    written_at: dict[Buffer, int] = {}
    for position, primitive in enumerate(program.primitives):
        waiting = list(primitive.operands) if isinstance(primitive, Map) else []
        while waiting and isinstance(primitive, Map):
            link = waiting.pop(0)
            source = written_at.get(link.buffer)
            if source not in kept or readers[link.buffer] != 1 or writers[link.buffer] != 1:
                continue
            merged = _merge(kept[source], link, primitive)
            if merged and (isinstance(merged, Map) or can_fuse(merged)):
                primitive = merged
                del kept[source]
        kept[position] = primitive
        written_at.update((tensor.buffer, position) for tensor in primitive.writes())
    return replace(program, primitives=list(kept.values()))


def _merge(producer: Primitive, link: Tensor, consumer: Map) -> Map | Product | None:
    """One primitive that does both, if the consumer reads the producer's result element for element."""
    if not isinstance(producer, Map | Product):
        return None
    if isinstance(producer, Product) and link.shape != producer.y.shape:
        consumer = seen_as(consumer, link, producer.y) or consumer
    if not all(same_elements(t, producer.y) for t in consumer.operands if t.buffer is link.buffer):
        return None
    if isinstance(producer, Product) and not same_elements(consumer.y, producer.y):
        return None
    others = [tensor for tensor in consumer.operands if tensor.buffer is not link.buffer]
    operands = tuple(dict.fromkeys([*producer.operands, *others]))
    first = producer.formula if isinstance(producer, Map) else producer.epilogue
    sums = [producer.y.dtype] if isinstance(producer, Product) else []

    def both(*terms: Term) -> Term:
        term_of = dict(zip(operands, terms[len(sums) :]))
        arguments = [*terms[: len(sums)], *(term_of[tensor] for tensor in producer.operands)]
        # The cast keeps the rounding that storing a 16-bit float would have done.
        middle = (first(*arguments, steps=terms[0].steps) if first else terms[0]).cast(link.dtype)
        return consumer.formula(
            *(middle if t.buffer is link.buffer else term_of[t] for t in consumer.operands)
        )

    if not sums and not operands:
        return None
    formula = Formula.of(both, sums + [tensor.dtype for tensor in operands])
    if len(operands) > MAX_OPERANDS or len(formula.steps) > MAX_STEPS:
        return None
    if isinstance(producer, Map):
        return replace(consumer, formula=formula, operands=operands)
    y = replace(producer.y, buffer=consumer.y.buffer)
    return replace(producer, epilogue=formula, operands=operands, y=y)


def elide_copies(program: Program) -> Program:
    """Drop each whole copy of a temporary that is dead afterwards. This is what makes scatter in place."""
    last_use = {t.buffer: i for i, p in enumerate(program.primitives) for t in (*p.reads(), *p.writes())}
    fixed = {tensor.buffer for tensor in (*program.inputs, *program.outputs)}
    successor: dict[Buffer, Buffer] = {}
    written: set[Buffer] = set()
    kept = []
    for position, primitive in enumerate(program.primitives):
        if isinstance(primitive, Map) and primitive.is_copy:
            source, target = primitive.operands[0], primitive.y
            is_dead = last_use[source.buffer] == position and source.buffer not in fixed
            is_whole = same_elements(source, target) and source.fills_buffer() and target.fills_buffer()
            if is_dead and is_whole and not source.is_constant and target.buffer not in written:
                successor[source.buffer] = target.buffer
                written.add(target.buffer)
                continue
        written.update(tensor.buffer for tensor in primitive.writes())
        kept.append(primitive)
    for source_buffer, target_buffer in reversed(successor.items()):
        successor[source_buffer] = successor.get(target_buffer, target_buffer)

    def renamed(tensor: Tensor) -> Tensor:
        return replace(tensor, buffer=successor.get(tensor.buffer, tensor.buffer))

    return replace(program, primitives=[p.with_tensors(renamed) for p in kept] if successor else kept)
