"""The primitive that a chain of maps and reductions over the same rows becomes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple, Self

import numpy as np

from tercet import dtypes
from tercet.formula import Formula, Step, Term, apply, equal, is_nan, where
from tercet.primitives import Gather, Map, Pool, Primitive, Reduce
from tercet.tensor import Buffer, Shape, Tensor, collapse

# A formula's inputs before the operands.
IMPLICIT_INPUTS = 2
Combiner = Literal["add", "mul", "maximum", "minimum"]
_COMBINERS: dict[str, Combiner] = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


class Reduction(NamedTuple):
    """Combines a formula's values over a row, in any order, in the formula's type of 32 or 64 bits."""

    op: Combiner
    formula: Formula

    @property
    def identity(self) -> float:
        dtype = self.formula.dtype
        if self.op == "minimum":
            return math.inf if dtype.kind == "f" else int(np.iinfo(dtype).max)
        return dtypes.lowest(dtype) if self.op == "maximum" else int(self.op == "mul")


class Lookup(NamedTuple):
    """For each row, an operand is moved on to the slice of `gather.x` that `formula` indexes, as a `Gather` has it."""

    operand: int
    # It uses only operands that have one value for the row and are not looked up themselves.
    formula: Formula
    gather: Gather


@dataclass(frozen=True)
class Rows(Primitive):
    """For each row: its reductions, one after another, and then results[i] = formulas[i], element by element.

    All tensors have one shape and any strides. Its first `row_rank` axes number the rows, and the others run
    along a row. A result with stride 0 along a row has one value for the row.

    A formula's inputs are an element's position in its row and the row's length, both int64, then the operands,
    then the totals of the reductions. A reduction uses only the totals before its own.
    """

    row_rank: int
    operands: tuple[Tensor, ...]
    reductions: tuple[Reduction, ...]
    formulas: tuple[Formula, ...]
    results: tuple[Tensor, ...]
    lookups: tuple[Lookup, ...] = ()

    written = ("results",)

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(super().with_tensors(change), results=tuple(map(change, self.results)))


class Stage(NamedTuple):
    """A map or a reduction, with each tensor viewed so that row-major order goes through it row by row."""

    primitive: Map | Pool | Reduce
    operands: tuple[Tensor, ...]
    y: Tensor


def along_rows(summary: Tensor, length: int) -> Tensor:
    """One value for each row, repeated along it."""
    return summary.view((*summary.shape, length), (*summary.strides, 0))


def reduction_stage(primitive: Primitive) -> tuple[Stage, int] | None:
    """The stage and the length of its rows, if the primitive reduces whole rows."""
    if isinstance(primitive, Reduce):
        x, length = primitive.x.permute((0, 2, 1)), primitive.x.shape[1]
    elif isinstance(primitive, Pool) and primitive.is_global and _is_plain(primitive):
        x, length = primitive.x, math.prod(primitive.x.shape[2:])
    else:
        return None
    return Stage(primitive, (x,), along_rows(primitive.y, length)), length


def _is_plain(pool: Pool) -> bool:
    return not (pool.indices or pool.prologue or pool.epilogue)


def common_shape(tensors: Sequence[Tensor], length: int) -> tuple[Shape, int] | None:
    """The fewest axes that every tensor can be viewed with, and how many of them number the rows."""
    cuts = {1, length, tensors[0].size}
    for tensor in tensors:
        extents, _ = collapse(tensor.shape, tensor.strides)
        cuts.update(math.prod(extents[axis:]) for axis in range(len(extents)))
    sizes = sorted(cuts, reverse=True)
    if any(outer % inner for outer, inner in pairwise(sizes)):
        return None
    shape = tuple(outer // inner for outer, inner in pairwise(sizes))
    return shape, sizes.index(length)


def as_rows(stages: Sequence[Stage], length: int, is_needed: Callable[[Buffer], bool]) -> Rows:
    """One primitive for stages that have a common shape, and read one another element for element."""
    made = {stage.y.buffer for stage in stages}
    outside = [tensor for stage in stages for tensor in stage.operands if tensor.buffer not in made]
    written = [stage.y for stage in stages if is_needed(stage.y.buffer)]
    layout = common_shape([*outside, *written], length)
    assert layout is not None
    shape, row_rank = layout

    def viewed(tensor: Tensor) -> Tensor:
        view = tensor.reshaped(shape)
        assert view is not None
        return view

    operands = tuple(dict.fromkeys(map(viewed, outside)))
    recorder = _Recorder([operand.dtype for operand in operands], length)
    given = dict(zip(operands, recorder.operands))
    computed: dict[Buffer, Term] = {}
    for primitive, inputs, y in stages:
        terms = [computed[t.buffer] if t.buffer in made else given[viewed(t)] for t in inputs]
        # The cast keeps the rounding that storing a 16-bit float would have done.
        computed[y.buffer] = recorder.result_of(primitive, terms).cast(y.dtype)
    formulas = tuple(_formula_of(computed[y.buffer]) for y in written)
    node = next(stage.primitive.node for stage in stages if not isinstance(stage.primitive, Map))
    return Rows(node, row_rank, operands, tuple(recorder.reductions), formulas, tuple(map(viewed, written)))


class _Recorder:
    """Records all the stages as one list of steps, in which each total is a further input."""

    def __init__(self, types: Sequence[np.dtype], length: int) -> None:
        self.reductions: list[Reduction] = []
        self._steps: list[Step] = []
        self._inputs = 0
        self._position, self._length, *self.operands = map(self._input, (dtypes.INT64, dtypes.INT64, *types))
        self._position_type = dtypes.INT32 if length <= np.iinfo(np.int32).max else dtypes.INT64

    def _input(self, dtype: np.dtype) -> Term:
        self._inputs += 1
        return Term.record(self._steps, Step("input", dtypes.name_of(dtype), detail=str(self._inputs - 1)))

    def _total(self, op: Combiner, term: Term) -> Term:
        wide = dtypes.computed_as(term.dtype)
        term = term.cast(wide if wide.itemsize >= 4 else dtypes.INT32)
        self.reductions.append(Reduction(op, _formula_of(term)))
        return self._input(term.dtype)

    def result_of(self, primitive: Map | Pool | Reduce, terms: list[Term]) -> Term:
        if isinstance(primitive, Map):
            return primitive.formula(*terms, steps=self._steps)
        (x,) = terms
        if isinstance(primitive, Reduce) and primitive.kind.startswith("arg"):
            best = self._total(_COMBINERS[primitive.kind.removeprefix("arg")], x)
            is_best = equal(x.cast(best.dtype), best) | is_nan(x)
            position = self._position.cast(self._position_type)
            if primitive.select_last:
                return self._total("maximum", where(is_best, position, 0))
            return self._total("minimum", where(is_best, position, self._length.cast(position.dtype)))
        if primitive.kind == "average":
            total = self._total("add", x)
            return total / self._length.cast(total.dtype)
        if isinstance(primitive, Pool) and primitive.kind == "lp":
            return self._norm(x, primitive.p)
        return self._total(_COMBINERS[primitive.kind], x)

    def _norm(self, x: Term, p: float) -> Term:
        if p == 1:
            return self._total("add", abs(x))
        if p == 2:
            return apply("sqrt", self._total("add", x * x))
        return apply("pow", self._total("add", apply("pow", abs(x), p)), 1 / p)


def _formula_of(result: Term) -> Formula:
    """Only the steps that the result depends on."""
    used = {result.index}
    for index in range(result.index, -1, -1):
        if index in used:
            used.update(result.steps[index].operands)
    renumbered = {old: new for new, old in enumerate(sorted(used))}
    steps = (result.steps[old] for old in renumbered)
    return Formula(tuple(s._replace(operands=tuple(renumbered[i] for i in s.operands)) for s in steps))
