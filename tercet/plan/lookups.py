"""Lets a chain of rows read an embedding's table itself, in place of the rows that a `Gather` would copy out."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tercet.formula import Formula
from tercet.plan.bind import Program
from tercet.plan.rows import IMPLICIT_INPUTS, Lookup, Reduction, Rows
from tercet.primitives import Gather, Map, Primitive
from tercet.tensor import Buffer, Tensor


def fuse_lookups(program: Program) -> Program:
    sources = _Sources(program)
    primitives = [_with_lookups(p, sources) if isinstance(p, Rows) else p for p in program.primitives]
    return replace(program, primitives=[p for p in primitives if id(p) not in sources.absorbed])


class _Sources:
    def __init__(self, program: Program) -> None:
        self.absorbed: set[int] = set()
        self._reads = Counter(tensor.buffer for p in program.primitives for tensor in p.reads())
        self._reads.update(tensor.buffer for tensor in program.outputs)
        self._writers: dict[Buffer, list[Primitive]] = {}
        for primitive in program.primitives:
            for tensor in primitive.writes():
                self._writers.setdefault(tensor.buffer, []).append(primitive)

    def of(self, tensor: Tensor) -> Primitive | None:
        """The primitive that computes a tensor for one reader alone, if it could as well be run later."""
        writers = self._writers.get(tensor.buffer, [])
        if len(writers) != 1 or self._reads[tensor.buffer] != 1:
            return None
        is_settled = all(len(self._writers.get(t.buffer, [])) <= 1 for t in writers[0].reads())
        return writers[0] if is_settled else None


def _with_lookups(rows: Rows, sources: _Sources) -> Rows:
    operands, lookups = list(rows.operands), []
    for number, operand in enumerate(rows.operands):
        gather = sources.of(operand)
        if not isinstance(gather, Gather) or not _reads_whole_slices(operand, rows.row_rank, gather):
            continue
        index, given = _index_of(gather, sources)
        pitch = gather.x.shape[2]
        steps = [
            stride // pitch if axis < rows.row_rank else 0 for axis, stride in enumerate(operand.strides)
        ]
        within = [0 if axis < rows.row_rank else stride for axis, stride in enumerate(operand.strides)]
        operands[number] = replace(gather.x, dtype=operand.dtype).view(operand.shape, within)
        lookups.append(Lookup(number, _shifted(index, 0, IMPLICIT_INPUTS + len(operands)), gather))
        operands += [flat.view(operand.shape, [step * flat.strides[0] for step in steps]) for flat in given]
        sources.absorbed.add(id(gather))

    def with_room(formula: Formula) -> Formula:
        return _shifted(formula, IMPLICIT_INPUTS + len(rows.operands), len(operands) - len(rows.operands))

    return replace(
        rows,
        operands=tuple(operands),
        reductions=tuple(Reduction(op, with_room(formula)) for op, formula in rows.reductions),
        formulas=tuple(map(with_room, rows.formulas)),
        lookups=tuple(lookups),
    )


def _reads_whole_slices(operand: Tensor, row_rank: int, gather: Gather) -> bool:
    """Whether each row is one gathered slice. Every slice must be among them, or its index would go unchecked."""
    outer, count, inner = gather.y.shape
    row = operand.view(operand.shape[row_rank:], operand.strides[row_rank:])
    walked = [(n, stride) for n, stride in zip(operand.shape[:row_rank], operand.strides) if stride]
    return (
        outer == 1
        and (operand.dtype.itemsize, operand.offset) == (gather.y.dtype.itemsize, gather.y.offset)
        and row.size == inner
        and row.is_dense()
        and math.prod(n for n, _ in walked) == count
        and all(stride > 0 and stride % inner == 0 for _, stride in walked)
    )


def _index_of(gather: Gather, sources: _Sources) -> tuple[Formula, Sequence[Tensor]]:
    """The indices as a formula of tensors with one axis. That takes in a map which only prepares them."""
    indices, source = gather.indices, sources.of(gather.indices)
    if isinstance(source, Map) and source.y.reshaped(indices.shape) == indices:
        flat = [view for operand in source.operands if (view := operand.reshaped(indices.shape))]
        if len(flat) == len(source.operands) and source.formula.dtype == indices.dtype:
            sources.absorbed.add(id(source))
            return source.formula, flat
    return Formula.of(lambda index: index, [indices.dtype]), [indices]


def _shifted(formula: Formula, first: int, distance: int) -> Formula:
    """The formula with its inputs from `first` on moved along."""
    return Formula(
        tuple(
            step._replace(detail=str(int(step.detail) + distance))
            if step.op == "input" and int(step.detail) >= first
            else step
            for step in formula.steps
        )
    )
