"""Restates an attention's formulas as the scale and the additive mask that a library takes."""

import math
from dataclasses import replace

from tercet import dtypes
from tercet.formula import Formula, Term, where
from tercet.plan.dataflow import with_numbers
from tercet.primitives import Attention, Map, Primitive
from tercet.tensor import Tensor

# A mask's rows start at multiples of this many elements.
MASK_PITCH = 8
# In 16 bits, a mask of more than this magnitude is coarser than the scores that it is added to.
MODERATE_MASK = 16.0
_FLOATS = tuple(map(dtypes.name_of, (dtypes.FLOAT32, *dtypes.HALVES)))


def linear_factor(formula: Formula, may_add: bool) -> float | None:
    """f, if the formula is f times its first input, but for rounding.

    If `may_add`, it may also add anything that does not depend on that input, or choose -inf instead.
    """
    factors: dict[int, float] = {0: 1.0}
    for index, step in enumerate(formula.steps):
        linked = [place for place, operand in enumerate(step.operands) if operand in factors]
        if not linked:
            continue
        others = [formula.steps[operand] for operand in step.operands if operand not in factors]
        number = float(others[-1].detail) if others and others[-1].op == "constant" else math.nan
        factor, form = factors[step.operands[linked[0]]], (step.op, *linked)
        is_mask = form in (("add", 0), ("add", 1), ("sub", 0)) or (
            form in (("where", 1), ("where", 2)) and number == -math.inf
        )
        if form in (("mul", 0), ("mul", 1)):
            factor *= number
        elif form == ("div", 0) and number:
            factor /= number
        elif not (step.op == "cast" or (may_add and is_mask)):
            return None
        if step.dtype not in _FLOATS or not math.isfinite(factor) or not factor:
            return None
        factors[index] = factor
    return factors.get(len(formula.steps) - 1)


def _only_replaces_rows(attention: Attention) -> bool:
    """Whether `weighting` leaves a number as it is, except in rows that can be told from one element."""
    assert attention.weighting
    steps = attention.weighting.steps
    weights = {0}
    for index, step in enumerate(steps):
        linked = weights.intersection(step.operands)
        is_choice = step.op == "where" and step.operands[0] not in weights
        is_nan_test = step.op == "equal" and len(set(step.operands)) == 1
        if linked and (is_choice or step.op == "cast") and step.dtype in _FLOATS:
            weights.add(index)
        elif linked and not is_nan_test:
            return False
    used = {
        steps[operand].detail for step in steps for operand in step.operands if steps[operand].op == "input"
    }
    by_row = all(not x.strides[-1] for i, x in enumerate(attention.operands, 1) if str(i) in used)
    return by_row and len(steps) - 1 in weights


class Masks:
    """The masks of one program. Its layers usually share one."""

    def __init__(self) -> None:
        self._made: dict[tuple[object, ...], Tensor] = {}
        self._positions: dict[tuple[object, ...], int] = {}

    def made_plain(self, attention: Attention, position: int) -> list[Primitive]:
        """The attention, with `plain_scale` and `mask` if it has that form, after any map that makes the mask."""
        scoring, varying = with_numbers(attention.scoring, attention.operands, [dtypes.FLOAT32])
        factor = linear_factor(scoring, may_add=True)
        # A library looks for the largest score before it scales.
        if (
            not factor
            or factor * attention.scale < 0
            or (attention.weighting and not _only_replaces_rows(attention))
        ):
            return [attention]
        plain = replace(attention, plain_scale=factor * attention.scale)
        if linear_factor(scoring, may_add=False):
            return [plain]

        def mask_of(*terms: Term) -> Term:
            mask = attention.scoring(Formula.constant(0, dtypes.FLOAT32)(steps=terms[0].steps), *terms)
            if all(x.dtype in (attention.q.dtype, dtypes.BOOL) for x in varying):
                return mask
            # Rounding would lose a large bias, such as ALiBi's. A NaN has its row computed again.
            return where(mask > MODERATE_MASK, math.nan, mask)

        if not attention.operands:
            return [attention]
        dtype, operands = attention.q.dtype, attention.operands
        for axis in range(attention.q.rank - 2):
            if not any(operand.strides[axis] for operand in operands):
                operands = tuple(operand.slice(axis, 0, 1) for operand in operands)
        formula = Formula.of(lambda *terms: mask_of(*terms).cast(dtype), [x.dtype for x in operands])
        # Layers have their numbers in buffers of their own, so those are compared by value.
        key, steps = with_numbers(formula, operands), []
        # Attentions come in the order of their first products, which need not be the order in which they run.
        if position < self._positions.get(key, math.inf):
            self._positions[key] = position
            *outer, keys = operands[0].shape
            rows = Tensor.empty((*outer, -(-keys // MASK_PITCH) * MASK_PITCH), dtype)
            self._made[key] = rows.slice(len(outer), 0, keys)
            steps.append(Map(attention.node, formula, operands, self._made[key]))
        return [*steps, replace(plain, mask=self._made[key])]
