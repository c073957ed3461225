"""Reads a product's epilogue as what the libraries can add to a call: a bias, a residual and an activation."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpu_ep.descriptors import POINTWISE, Epilogue, FlashAttention
from gpu_ep.schedules import map as maps
from gpu_ep.schedules.context import ALIGNMENT, Context
from gpu_ep.steps import LibraryCall, Step
from tercet import dtypes
from tercet.formula import Formula, maximum
from tercet.formula import Step as FormulaStep
from tercet.plan.dataflow import with_numbers
from tercet.primitives import Map, Product
from tercet.tensor import Tensor

RELU = Formula.of(lambda x: maximum(x, 0), [dtypes.FLOAT32])
_TYPES = (dtypes.FLOAT32, *dtypes.HALVES)


class Parts(NamedTuple):
    """The bias is a vector."""

    bias: Tensor
    residual: Tensor | None
    activation: Formula | None


def parts_of(
    product: Product, channel_axis: int, suits_as_residual: Callable[[Tensor], bool]
) -> Parts | None:
    """None if there is no epilogue, or no library could take it."""
    y = product.y
    if product.epilogue is None or y.dtype not in _TYPES:
        return None
    # A single number is a bias if it can be, and else part of the activation.
    operands, split = product.operands, _split(product.epilogue, y.dtype)
    if split is None:
        formula, operands = with_numbers(product.epilogue, product.operands, [y.dtype])
        split = _split(formula, y.dtype)
    if split is None or any(operand.dtype != y.dtype for operand in operands):
        return None
    positions, activation = split
    bias = residual = None
    for addend in (operands[position - 1] for position in positions):
        if bias is None and (bias := _per_channel(addend, channel_axis)):
            continue
        if residual or not suits_as_residual(addend):
            return None
        residual = addend
    # cuDNN's fused engines all take a bias, and `gpu_ep.routines` tries activations out through it.
    return Parts(bias or Tensor.constant(np.zeros(y.shape[channel_axis], y.dtype)), residual, activation)


def _per_channel(tensor: Tensor, axis: int) -> Tensor | None:
    others = [other for other in range(tensor.rank) if other != axis]
    return None if any(tensor.shape[a] > 1 and tensor.strides[a] for a in others) else tensor.permute([axis])


def _split(formula: Formula, dtype: np.dtype) -> tuple[list[int], Formula | None] | None:
    """The inputs that are added to the first, and the float32 function of that total which follows."""
    # A library keeps its float32 sums until the end, so casts between the steps only lose accuracy.
    harmless = (dtypes.name_of(dtype), "float32")
    totals: dict[int, list[int]] = {}
    total = 0
    for index, step in enumerate(formula.steps):
        if step.op == "input":
            totals[index] = [int(step.detail)]
        elif step.op in ("add", "cast") and step.dtype in harmless and totals.keys() >= set(step.operands):
            totals[index] = sorted(position for operand in step.operands for position in totals[operand])
            if len(set(totals[index])) < len(totals[index]):
                del totals[index]
        total = index if 0 in totals.get(index, ()) else total

    steps = [FormulaStep("input", "float32", detail="0")]
    places = {index: 0 for index in totals if totals[index] == totals[total]}
    for index, step in enumerate(formula.steps):
        if index in totals:
            continue
        if not places.keys() >= set(step.operands) or step.dtype not in (*harmless, "bool"):
            return None
        operands = tuple(places[operand] for operand in step.operands)
        if step.op == "cast" and step.dtype == "bool":
            return None
        if step.op == "cast" and steps[operands[0]].dtype == "float32":
            places[index] = operands[0]
        elif step.op == "constant" or _is_pointwise(step.op, [steps[operand] for operand in operands]):
            places[index] = len(steps)
            steps.append(step._replace(operands=operands, dtype="bool" if step.op == "less" else "float32"))
        else:
            return None
    last = places.get(len(formula.steps) - 1)
    if last is None or steps[last].op == "constant":
        return None
    return totals[total][1:], Formula(tuple(steps[: last + 1])) if last else None


def _is_pointwise(op: str, operands: list[FormulaStep]) -> bool:
    """cuDNN keeps a NaN only through its Relu, so a maximum or a minimum must be a clip."""
    is_number = [operand.op == "constant" for operand in operands]
    is_condition = [operand.dtype == "bool" for operand in operands]
    is_typed = is_condition == [op == "where", False, False][: len(operands)]
    is_clip = op not in ("maximum", "minimum") or is_number == [False, True]
    return op in POINTWISE and is_typed and is_clip and not all(is_number)


def with_epilogue(
    plain: LibraryCall, product: Product, parts: Parts | None, context: Context, **extras: Any
) -> tuple[LibraryCall, list[Step]]:
    """The call that does the product's epilogue too, and the steps that must come before it."""
    if product.epilogue is None:
        return plain, []
    assert parts and not isinstance(plain.descriptor, FlashAttention)
    afterwards = Map(product.node, product.epilogue, (product.y, *product.operands), product.y)
    bias, moving_bias = maps.dense(parts.bias, (0,), context, ALIGNMENT)
    epilogue = Epilogue(parts.residual is not None, parts.activation)
    fused = replace(
        plain,
        descriptor=plain.descriptor._replace(epilogue=epilogue, **extras),
        operands=(*plain.operands, bias, *filter(None, [parts.residual])),
        otherwise=lambda: [plain, *maps.schedule(afterwards, context)],
    )
    return fused, moving_bias
