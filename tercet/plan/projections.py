"""Makes one wide product of those that project one input to an attention's query, key and value."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from tercet.formula import Formula, Term
from tercet.plan.bind import Program
from tercet.plan.dataflow import Dataflow, rearranged
from tercet.primitives import Attention, MatMul
from tercet.tensor import Buffer, Tensor

# Shared by every plan. An entry lives as long as the first of its constants does.
_JOINED: WeakKeyDictionary[Buffer, dict[Hashable, Tensor]] = WeakKeyDictionary()


def merge_projections(program: Program) -> Program:
    """For a program whose epilogues are fused. One wide product fills a GPU better than three narrow ones."""
    flow = Dataflow(program)
    for attention in program.primitives:
        if isinstance(attention, Attention):
            by_input: dict[Tensor, dict[str, MatMul]] = {}
            for name in "qkv":
                if product := _projection(flow, attention, getattr(attention, name), program):
                    by_input.setdefault(product.a, {})[name] = product
            if len(products := max(by_input.values(), key=len, default={})) > 1:
                _merge(flow, attention, products)
    return flow.program()


def _projection(flow: Dataflow, attention: Attention, x: Tensor, program: Program) -> MatMul | None:
    """The product that makes x for this alone, from a matrix of weights and perhaps a bias."""
    product, uses = flow.writer(x), sum(tensor.buffer is x.buffer for tensor in attention.reads())
    if not isinstance(product, MatMul) or uses > 1 or not flow.is_private(x, [attention]):
        return None
    sums = [Formula.of(add, [x.dtype] * 2) for add in (Term.__add__, lambda a, b: b + a)]
    only_adds = product.epilogue in (None, *sums)
    shared = [(product.b, 2), *((bias, 1) for bias in product.operands)]
    are_weights = all(tensor.buffer in program.weights and _trailing(tensor, rank) for tensor, rank in shared)
    return product if only_adds and are_weights else None


def _trailing(tensor: Tensor, rank: int) -> Tensor | None:
    """The last axes, if the others only repeat them."""
    repeats = all(n == 1 or not stride for n, stride in zip(tensor.shape[:-rank], tensor.strides))
    return tensor.permute(range(tensor.rank - rank, tensor.rank)) if repeats else None


def _joined(parts: Sequence[Tensor | None], widths: Sequence[int], rank: int) -> Tensor:
    """Constants side by side, with zeros for those that are missing."""
    views = [part and _trailing(part, rank) for part in parts]
    first = next(filter(None, views))
    versions = _JOINED.setdefault(first.buffer, {})
    # Holding the first buffer in its own entry would keep it alive.
    key = (*(view and (id(view.buffer), view.shape, view.strides, view.offset) for view in views), *widths)
    if key not in versions:
        arrays = [
            view.array() if view else np.zeros(width, first.dtype) for view, width in zip(views, widths)
        ]
        versions[key] = Tensor.constant(np.concatenate(arrays, axis=-1))
    return versions[key]


def _merge(flow: Dataflow, attention: Attention, by_name: dict[str, MatMul]) -> None:
    products = list(by_name.values())
    first, widths = min(products, key=flow.position), [product.y.shape[-1] for product in products]
    y = Tensor.empty((*first.y.shape[:-1], sum(widths)), first.y.dtype)
    views: dict = {}
    for number, (name, product) in enumerate(by_name.items()):
        share = y.slice(y.rank - 1, sum(widths[:number]), widths[number])
        views[name] = rearranged(share, product.y, getattr(attention, name))
    if not all(views.values()):
        return
    weights = _joined([product.b for product in products], widths, 2)
    merged = MatMul(first.node, a=first.a, b=weights.broadcast_to(y.shape[:-2] + weights.shape), y=y)
    if any(product.operands for product in products):
        bias = _joined([next(iter(product.operands), None) for product in products], widths, 1)
        addition = Formula.of(Term.__add__, [y.dtype] * 2)
        merged = replace(merged, epilogue=addition, operands=(bias.broadcast_to(y.shape),))
    flow.replace(products, [merged], first)
    flow.replace([attention], [replace(attention, **views)], attention)
