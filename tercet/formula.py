"""Elementwise arithmetic as data, so that it can be fused, printed and compiled for any device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tercet import dtypes

PREDICATES = ("less", "less_equal", "equal")


class Step(NamedTuple):
    """One operation on the results of earlier steps. `dtype` names the type of its result."""

    op: str
    dtype: str
    operands: tuple[int, ...] = ()
    # The position of an input, or a constant's value as text, which keeps -0.0 and NaN comparable.
    detail: str = ""


@dataclass(frozen=True)
class Formula:
    """A straight-line function of some inputs. The last step is its result.

    float16 and bfloat16 values are held as float32: a step of such a type has been rounded to it.
    """

    steps: tuple[Step, ...]

    @staticmethod
    def of(function: Callable[..., Term], types: Sequence[np.dtype]) -> Formula:
        """Record what `function` does to one term for each input."""
        steps: list[Step] = []
        terms = [
            Term.record(steps, Step("input", dtypes.name_of(t), detail=str(i))) for i, t in enumerate(types)
        ]
        result = function(*terms)
        return Formula(tuple(steps[: result.index + 1]))

    @staticmethod
    def constant(value: float, dtype: np.dtype) -> Formula:
        return Formula((_constant(value, dtype),))

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.steps[-1].dtype)

    def __call__(self, *inputs: Term, steps: list[Step] | None = None) -> Term:
        """Apply this formula to terms of another. Without inputs, `steps` is the other's record."""
        record = inputs[0].steps if steps is None else steps
        terms: list[Term] = []
        for step in self.steps:
            if step.op == "input":
                terms.append(inputs[int(step.detail)])
            else:
                operands = tuple(terms[operand].index for operand in step.operands)
                terms.append(Term.record(record, step._replace(operands=operands)))
        return terms[-1]

    def __str__(self) -> str:
        lines = []
        for index, step in enumerate(self.steps):
            arguments = step.detail or ", ".join(f"t{operand}" for operand in step.operands)
            lines.append(f"t{index}: {step.dtype} = {step.op}({arguments})")
        return "\n".join(lines)


def _constant(value: float, dtype: np.dtype) -> Step:
    number = float(np.array(value, dtype)) if dtype in dtypes.FLOATS else int(value)
    return Step("constant", dtypes.name_of(dtype), detail=repr(number))


@dataclass(frozen=True, eq=False)
class Term:
    """A value inside a formula that is being recorded."""

    steps: list[Step]
    index: int

    @staticmethod
    def record(steps: list[Step], step: Step) -> Term:
        steps.append(step)
        return Term(steps, len(steps) - 1)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.steps[self.index].dtype)

    def cast(self, dtype: np.dtype) -> Term:
        if dtype == self.dtype:
            return self
        return Term.record(self.steps, Step("cast", dtypes.name_of(dtype), (self.index,)))

    def bitcast(self, dtype: np.dtype) -> Term:
        """The same bits as a type of the same size. Neither is a 16-bit float, since those are held widened."""
        return Term.record(self.steps, Step("bitcast", dtypes.name_of(dtype), (self.index,)))

    def __add__(self, other: Term | float) -> Term:
        return apply("add", self, other)

    def __sub__(self, other: Term | float) -> Term:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Term:
        return apply("sub", other, self)

    def __mul__(self, other: Term | float) -> Term:
        return apply("mul", self, other)

    def __truediv__(self, other: Term | float) -> Term:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Term:
        return apply("div", other, self)

    def __neg__(self) -> Term:
        return apply("neg", self)

    def __lt__(self, other: Term | float) -> Term:
        return apply("less", self, other)

    def __le__(self, other: Term | float) -> Term:
        return apply("less_equal", self, other)

    def __gt__(self, other: Term | float) -> Term:
        return apply("less", other, self)

    def __ge__(self, other: Term | float) -> Term:
        return apply("less_equal", other, self)

    def __abs__(self) -> Term:
        return apply("abs", self)

    def __and__(self, other: Term | int) -> Term:
        return apply("and", self, other)

    def __or__(self, other: Term | int) -> Term:
        return apply("or", self, other)

    def __xor__(self, other: Term | int) -> Term:
        return apply("xor", self, other)

    def __invert__(self) -> Term:
        return self ^ (1 if self.dtype == dtypes.BOOL else -1)

    def __lshift__(self, count: Term | int) -> Term:
        return apply("shift_left", self, count)

    def __rshift__(self, count: Term | int) -> Term:
        return apply("shift_right", self, count)

    __radd__ = __add__
    __rmul__ = __mul__


def apply(op: str, *operands: Term | float) -> Term:
    """Record `op`. Python numbers take the type of the last operand that is a term."""
    model = [operand for operand in operands if isinstance(operand, Term)][-1]
    dtype = dtypes.computed_as(model.dtype)
    terms = [o if isinstance(o, Term) else Term.record(model.steps, _constant(o, dtype)) for o in operands]
    result = dtypes.BOOL if op in PREDICATES else dtype
    return Term.record(model.steps, Step(op, dtypes.name_of(result), tuple(term.index for term in terms)))


def equal(a: Term, b: Term | float) -> Term:
    return apply("equal", a, b)


def is_nan(x: Term) -> Term:
    return ~equal(x, x)


def maximum(a: Term, b: Term | float) -> Term:
    """NaN if either is."""
    return apply("maximum", a, b)


def minimum(a: Term, b: Term | float) -> Term:
    """NaN if either is."""
    return apply("minimum", a, b)


def where(condition: Term, chosen: Term | float, otherwise: Term | float) -> Term:
    return apply("where", condition, chosen, otherwise)


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """The lowest power comes first."""
    first, *rest = coefficients
    return apply("fma", x, polynomial(x, rest) if rest[1:] else rest[0], first)
