"""Finds a product, a softmax and a product among primitives, and makes one `Attention` of them.

Every spelling of attention lowers to that chain, so operators and exporters' subgraphs are found alike.
"""

import math
from collections.abc import Callable, Sequence

from tercet import dtypes
from tercet.formula import Formula, Term, apply
from tercet.plan.attention_masks import Masks, linear_factor
from tercet.plan.bind import Program
from tercet.plan.dataflow import Dataflow, rearranged, with_numbers
from tercet.plan.fuse import MAX_OPERANDS, MAX_STEPS
from tercet.primitives import Attention, Map, MatMul, Pool, Primitive
from tercet.tensor import Tensor

_TYPES = (dtypes.FLOAT32, *dtypes.HALVES)


def fuse_attention(
    program: Program, can_fuse: Callable[[Attention], bool], wants_mask: Callable[[Attention], bool]
) -> Program:
    """For a program that is not fused yet. Where `wants_mask`, it fills in `plain_scale` and `mask` if it can."""
    flow, masks, taken = Dataflow(program), Masks(), set[int]()
    for first in program.primitives:
        if isinstance(first, MatMul) and id(first) not in taken and (found := _match(flow, first)):
            attention, parts = found
            if can_fuse(attention):
                last = max(parts, key=flow.position)
                new = (
                    masks.made_plain(attention, flow.position(last)) if wants_mask(attention) else [attention]
                )
                flow.replace(parts, new, last)
                taken.update(map(id, parts))
    return flow.program()


def _match(flow: Dataflow, first: MatMul) -> tuple[Attention, list[Primitive]] | None:
    """The attention that starts with this product, and the primitives that it replaces."""
    scoring, scores = _chain(flow, first.y)
    if not (softmax := _softmax(flow, scores)):
        return None
    probabilities = softmax[-1].writes()[0]
    weighting, weights = _chain(flow, probabilities)
    second = next(iter(flow.readers(weights)), None)
    if (
        not isinstance(second, MatMul)
        or not _is_whole(second.a, first.y)
        or second.b.buffer is weights.buffer
    ):
        return None
    parts: list[Primitive] = [first, *scoring, *softmax, *weighting, second]
    inner = [tensor for part in parts[:-1] for tensor in part.writes()]
    if second.a.buffer is not weights.buffer or not all(flow.is_private(tensor, parts) for tensor in inner):
        return None

    shape = max((tensor.shape for tensor in (first.y, scores, weights, second.a)), key=len)
    shape = (1,) * (4 - len(shape)) + shape
    made = {tensor.buffer for tensor in inner}
    given = {
        t: t.reshaped(shape) for each in (*scoring, *weighting) for t in each.operands if t.buffer not in made
    }
    q, q_scale = _unwrapped(flow, first.a, first, parts)
    k, k_scale = _unwrapped(flow, first.b, first, parts)
    v, _ = _unwrapped(flow, second.b, second, parts, may_scale=False)
    y = _destination(flow, second.y, parts)
    k = k.permute((*range(k.rank - 2), k.rank - 1, k.rank - 2))
    matrices = [view for tensor in (q, k, v, y) if (view := tensor.reshaped(shape[:-2] + tensor.shape[-2:]))]
    operands = tuple(view for view in given.values() if view)
    if len(matrices) < 4 or not len(given) == len(operands) <= MAX_OPERANDS:
        return None
    before, after = _composed(first.y, scoring, list(given)), _composed(probabilities, weighting, list(given))
    is_wide = any(tensor.dtype not in _TYPES for tensor in (*matrices, first.y, scores, weights))
    if is_wide or v.buffer in made or len(before.steps) + len(after.steps) > MAX_STEPS:
        return None
    only_rounds = all(step.op == "input" or _is_float_cast(step.op, step.dtype) for step in after.steps)
    q, k, v, y = matrices
    attention = Attention(
        softmax[0].node,
        q=q,
        k=k,
        v=v,
        y=y,
        scale=q_scale * k_scale,
        scoring=before,
        weighting=None if only_rounds and after.steps[-1].detail in ("", "0") else after,
        operands=operands,
    )
    return attention, parts


def _is_float_cast(op: str, dtype: str) -> bool:
    return op == "cast" and dtype in map(dtypes.name_of, _TYPES)


def _is_whole(tensor: Tensor, like: Tensor) -> bool:
    """Whether it is a row-major buffer of as many matrices, of the same size."""
    is_alike = (tensor.size, tensor.shape[-2:]) == (like.size, like.shape[-2:])
    return is_alike and tensor.is_dense() and tensor.fills_buffer()


def _chain(flow: Dataflow, start: Tensor) -> tuple[list[Map], Tensor]:
    """The maps that work on `start` element for element until something else reads it, and their result."""
    maps: list[Map] = []
    made = {start.buffer: start}
    while len(maps) < MAX_STEPS:
        readers = [
            r for tensor in made.values() for r in flow.readers(tensor) if not any(r is m for m in maps)
        ]
        reader = min(readers, key=flow.position, default=None)
        if not isinstance(reader, Map):
            break
        if not all(
            _is_whole(t, start) for t in (reader.y, *(t for t in reader.operands if t.buffer in made))
        ):
            break
        maps.append(reader)
        made[reader.y.buffer] = reader.y
    return maps, maps[-1].y if maps else start


def _softmax(flow: Dataflow, scores: Tensor) -> list[Primitive] | None:
    """The four primitives of a softmax along the last axis."""
    top = _normalising(flow, scores, "max", lambda x, top: apply("exp", x - top))
    total = top and _normalising(flow, top[1].y, "lp", Term.__truediv__)
    return [*top, *total] if top and total else None


def _normalising(
    flow: Dataflow, x: Tensor, kind: str, function: Callable[..., Term]
) -> tuple[Pool, Map] | None:
    """The two readers of x, if one reduces its rows and the other is function(x, that row's result)."""
    readers = sorted(flow.readers(x), key=flow.position)
    pool, after = readers if len(readers) == 2 else (None, None)
    if not (isinstance(pool, Pool) and isinstance(after, Map) and len(after.operands) == 2):
        return None
    (elements, summary), rows = after.operands, (x.size // x.shape[-1], x.shape[-1])
    by_row = summary.reshaped(rows) if _is_whole(elements, x) and _is_whole(after.y, x) else None
    is_match = (
        (pool.kind, pool.is_global, pool.indices) == (kind, True, None)
        and (kind != "lp" or pool.p == 1)
        and pool.x.shape == (rows[0], 1, rows[1])
        and (elements.buffer, summary.buffer) == (x.buffer, pool.y.buffer)
        and by_row is not None
        and by_row.strides[1] == 0
        and by_row.select(1, 0).is_dense()
        and x.dtype in _TYPES
        and after.formula == Formula.of(function, [x.dtype, summary.dtype])
    )
    return (pool, after) if is_match else None


def _composed(start: Tensor, maps: Sequence[Map], operands: Sequence[Tensor]) -> Formula:
    def function(first: Term, *terms: Term) -> Term:
        given, last = dict(zip(operands, terms)), first.cast(start.dtype)
        made = {start.buffer: last}
        for each in maps:
            inputs = (made[t.buffer] if t.buffer in made else given[t] for t in each.operands)
            last = made[each.y.buffer] = each.formula(*inputs).cast(each.y.dtype)
        return last

    return Formula.of(function, [dtypes.FLOAT32, *(operand.dtype for operand in operands)])


def _unwrapped(
    flow: Dataflow, x: Tensor, reader: Primitive, parts: list[Primitive], may_scale: bool = True
) -> tuple[Tensor, float]:
    """x as a factor times an earlier tensor. The maps that only scaled or widened it join `parts`."""
    scale = 1.0
    while feeder := flow.feeding_map(x, reader):
        formula, operands = with_numbers(feeder.formula, feeder.operands)
        factor = linear_factor(formula, may_add=False) if len(operands) == 1 else None
        source = factor and rearranged(operands[0], feeder.y, x)
        if not (factor and source) or (factor != 1 and not may_scale):
            break
        roundings = {step.dtype for step in formula.steps if step.op == "cast"} | {dtypes.name_of(x.dtype)}
        is_exact = source.dtype in _TYPES and roundings <= {"float32", dtypes.name_of(source.dtype)}
        if not is_exact or not _is_moderate(scale * factor):
            break
        x, scale, reader = source, scale * factor, feeder
        parts.append(feeder)
    return x, scale


def _is_moderate(factor: float) -> bool:
    """Moving an extreme factor from one operand of a product to the other could overflow."""
    return abs(math.log2(abs(factor))) <= 16


def _destination(flow: Dataflow, y: Tensor, parts: list[Primitive]) -> Tensor:
    """Where y ends up, if all that follows is a copy that merges the heads or rounds. That joins `parts`."""
    after = flow.following_map(y)
    if not after or after.formula != Formula.of(lambda x: x.cast(after.y.dtype), [y.dtype]):
        return y
    if after.y.dtype != y.dtype and (y.dtype != dtypes.FLOAT32 or after.y.dtype not in _TYPES):
        return y
    parts.append(flow.readers(y)[0])
    return after.y
