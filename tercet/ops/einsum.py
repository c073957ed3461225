"""Einsum: diagonals are views, lone indices are summed, and operands are multiplied in pairs from the left."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tercet import dtypes
from tercet.errors import require
from tercet.formula import Term
from tercet.ops.definition import Call, operator
from tercet.ops.dense import multiply
from tercet.ops.elementwise import only_types
from tercet.ops.reducing import as_type, total, widened
from tercet.ops.trace import Trace
from tercet.primitives import MatMul, Pool, Reduce
from tercet.tensor import Tensor

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Operand(NamedTuple):
    """A tensor with a different label on each axis."""

    tensor: Tensor
    labels: list[str]

    def arranged(self, labels: Sequence[str]) -> Tensor:
        """A view with these axes. Those that it lacks have extent 1, as must any that are left out."""
        axes = dict(zip(self.labels, zip(self.tensor.shape, self.tensor.strides)))
        chosen = [axes.get(label, (1, 0)) for label in labels]
        return self.tensor.view([extent for extent, _ in chosen], [stride for _, stride in chosen])


def _split(term: str) -> tuple[str, bool, str]:
    match = _TERM.fullmatch(term)
    require(match, f"{term!r} is not a valid term of an equation")
    assert match is not None
    return match[1], bool(match[2]), match[3]


def _dots(count: int) -> list[str]:
    """Labels for the axes of an ellipsis, numbered from the right as broadcasting aligns them."""
    return [str(axis) for axis in range(-count, 0)]


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each input's axes, and of the output's."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    require(len(terms) == len(ranks), f"the equation has {len(terms)} terms for {len(ranks)} inputs")
    inputs, most_dots = [], 0
    for term, rank in zip(terms, ranks):
        before, has_dots, after = _split(term)
        dots = rank - len(before + after)
        require(dots >= 0 if has_dots else dots == 0, f"the term {term!r} does not suit rank {rank}")
        inputs.append([*before, *_dots(dots), *after])
        most_dots = max(most_dots, dots)
    counts = Counter(filter(str.isalpha, left))
    if not arrow:
        return inputs, _dots(most_dots) + sorted(label for label in counts if counts[label] == 1)
    before, has_dots, after = _split(right)
    named = before + after
    is_valid = len(set(named)) == len(named) and set(named) <= set(counts)
    require(is_valid, f"the output {right!r} repeats an index, or has one that no input has")
    return inputs, [*before, *_dots(most_dots if has_dots else 0), *after]


def _diagonal(x: Tensor, labels: list[str]) -> _Operand:
    extents: dict[str, int] = {}
    strides: Counter[str] = Counter()
    for label, extent, stride in zip(labels, x.shape, x.strides):
        require(extents.setdefault(label, extent) == extent, f"index {label} repeats on axes of unequal size")
        strides[label] += stride
    return _Operand(x.view(list(extents.values()), list(strides.values())), list(extents))


def _without_units(operand: _Operand) -> _Operand:
    """An axis of extent 1 broadcasts, which is the same as not having the index."""
    labels = [label for label, extent in zip(operand.labels, operand.tensor.shape) if extent != 1]
    return _Operand(operand.arranged(labels), labels)


def _summed(trace: Trace, operand: _Operand, needed: Collection[str]) -> _Operand:
    axes = [axis for axis, label in enumerate(operand.labels) if label not in needed]
    return _without_units(operand._replace(tensor=total(trace, operand.tensor, axes))) if axes else operand


def _contract(
    trace: Trace, a: _Operand, b: _Operand, needed: Collection[str], sizes: dict[str, int]
) -> _Operand:
    a, b = _summed(trace, a, {*needed, *b.labels}), _summed(trace, b, {*needed, *a.labels})
    if a.tensor.dtype != b.tensor.dtype:
        a, b = (operand._replace(tensor=widened(trace, operand.tensor)) for operand in (a, b))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = batch + rows + columns
    if not inner:
        return _Operand(trace.map(Term.__mul__, a.arranged(labels), b.arranged(labels)), labels)

    def matrices(operand: _Operand, down: list[str], across: list[str]) -> Tensor:
        sides = [math.prod(sizes[label] for label in side) for side in (down, across)]
        return trace.reshape(
            operand.arranged(batch + down + across), [*map(sizes.__getitem__, batch), *sides]
        )

    product = multiply(trace, matrices(a, rows, inner), matrices(b, inner, columns))
    return _Operand(trace.reshape(product, [sizes[label] for label in labels]), labels)


@operator("Einsum", needs=(MatMul, Reduce))
@operator("Einsum", needs=(MatMul, Pool), refuses=only_types(dtypes.FLOATS))
def einsum(trace: Trace, call: Call, *inputs: Tensor) -> Tensor:
    terms, output = _parse(call["equation"], [x.rank for x in inputs])
    if inputs[0].dtype in dtypes.INTEGERS and inputs[0].dtype.itemsize < 4:
        inputs = tuple(as_type(trace, x, dtypes.INT32) for x in inputs)
    elif len(inputs) > 2:
        inputs = tuple(widened(trace, x) for x in inputs)
    result, *rest = operands = [_without_units(_diagonal(*pair)) for pair in zip(inputs, terms)]
    sizes: dict[str, int] = {}
    for operand in operands:
        for label, extent in zip(operand.labels, operand.tensor.shape):
            name = label if label.isalpha() else "'...'"
            require(sizes.setdefault(label, extent) == extent, f"the inputs disagree on the size of {name}")
    while rest:
        operand = rest.pop(0)
        result = _contract(
            trace, result, operand, set(output).union(*(later.labels for later in rest)), sizes
        )
    return as_type(trace, _summed(trace, result, output).arranged(output), call.output_types[0])
