"""ONNX Runtime's attention operators. ONNX's own are expanded from their functions."""

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir
from onnx.defs import OpSchema

from tercet import dtypes
from tercet.errors import require
from tercet.formula import Term, where
from tercet.graph.nodes import attributes_of, is_used, schema_of
from tercet.ops.definition import Call, expansion, operator
from tercet.ops.dense import multiply
from tercet.ops.gathers import counting
from tercet.ops.reducing import scalar, widened
from tercet.ops.schemas import declare
from tercet.ops.softmax import softmax_over
from tercet.ops.trace import Trace
from tercet.primitives import MatMul, Pool
from tercet.tensor import Tensor

_TYPES = {"T": "float float16 bfloat16", "M": "int32"}
_SHARED = {"num_heads": 0, "scale": 0.0, "mask_filter_value": -10000.0, "unidirectional": 0}
_SELF = {**_SHARED, "do_rotary": 0, "past_present_share_buffer": 0}
_ATTENTION = declare(
    "com.microsoft.Attention",
    "input:T weights:T bias?:T mask_index?:M past?:T attention_bias?:T past_sequence_length?:M",
    "output:T present?:T",
    _TYPES,
    **_SELF,
    qkv_hidden_sizes=OpSchema.AttrType.INTS,
    rotary_embedding_dim=0,
)
_QUANTIZED = declare(
    "com.microsoft.QAttention",
    "input:A weight:B bias:T input_scale:T weight_scale:T mask_index?:M input_zero_point?:A"
    " weight_zero_point?:B past?:T",
    "output:T present?:T",
    {**_TYPES, "A": "int8 uint8", "B": "int8 uint8"},
    **_SELF,
)
# Attention after its projection.
_PROJECTED = declare(
    "tercet.SelfAttention", "qkv:T bias?:T mask_index?:M past?:T", "output:T present?:T", _TYPES, **_SELF
)
_MULTI_HEAD = declare(
    "com.microsoft.MultiHeadAttention",
    "query:T key?:T value?:T bias?:T key_padding_mask?:M attention_bias?:T past_key?:T past_value?:T"
    " past_sequence_length?:M cache_indirection?:M",
    "output:T present_key?:T present_value?:T qk?:T",
    _TYPES,
    **_SHARED,
)


def _refusing(*names: str) -> Callable[[ir.Node], str | None]:
    """Refuses a node that has any of these inputs, outputs or attributes."""

    def refuses(node: ir.Node) -> str | None:
        schema = schema_of(node)
        assert schema is not None
        present = {formal.name for formal, value in zip(schema.inputs, node.inputs) if value is not None}
        present |= {formal.name for formal, value in zip(schema.outputs, node.outputs) if is_used(value)}
        present |= {name for name in names if attributes_of(node).get(name)}
        return next((f"{name} is not supported" for name in names if name in present), None)

    return refuses


_SELF_TRAITS = {
    "needs": (MatMul, Pool),
    "refuses": _refusing("do_rotary", "past_present_share_buffer", "past_sequence_length"),
}


def _heads(trace: Trace, call: Call, x: Tensor) -> Tensor:
    """[batch, length, hidden] as [batch, heads, length, head size]."""
    (batch, length, hidden), heads = x.shape, call["num_heads"]
    require(0 < heads <= hidden and hidden % heads == 0, f"num_heads {heads} does not divide {hidden}")
    return trace.reshape(x, (batch, length, heads, hidden // heads)).permute((0, 2, 1, 3))


def _append(trace: Trace, past: Tensor | None, new: Tensor, present: Tensor) -> Tensor:
    before = present.shape[2] - new.shape[2]
    if past:
        wanted = (*new.shape[:2], before, new.shape[3])
        require(past.shape == wanted, f"the past keys and values must have shape {list(wanted)}")
        trace.copy(past, present.slice(2, 0, before))
    trace.copy(new, present.slice(2, before, new.shape[2]))
    return present


def _penalties(trace: Trace, call: Call, mask: Tensor, batch: int, length: int, total: int) -> Tensor | None:
    """What a mask adds to the scores [batch, heads, length, total]."""

    def penalty(is_kept: Callable[..., Term], *operands: Tensor) -> Tensor:
        value = scalar(call["mask_filter_value"], dtypes.FLOAT32)
        return trace.map(lambda low, *terms: where(is_kept(*terms), 0, low), value, *operands)

    if mask.shape in ((batch, total), (batch, length, total)):
        return penalty(lambda m: m > 0, (mask.unsqueeze(1) if mask.rank == 2 else mask).unsqueeze(1))
    if mask.shape in ((batch, 1), (1, 1)):
        # It moves all of a row's scores alike.
        return None
    require(
        mask.shape in ((batch,), (2 * batch,)),
        f"a mask of shape {list(mask.shape)} is not supported; it can be [{batch}] (ends), [{2 * batch}]"
        f" (ends, then starts), [{batch}, {total}] or [{batch}, {length}, {total}]",
    )
    ends = mask.slice(0, 0, batch)
    starts = (
        mask.slice(0, batch, batch) if mask.size > batch else scalar(0, mask.dtype).broadcast_to((batch,))
    )
    return penalty(
        lambda i, start, end: (start.cast(i.dtype) <= i) & (i < end.cast(i.dtype)),
        counting(total),
        *(trace.reshape(bound, (batch, 1, 1, 1)) for bound in (starts, ends)),
    )


def _attend(
    trace: Trace,
    call: Call,
    qkv: Sequence[Tensor],
    past_length: int,
    mask: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """Query, key and value are split into heads, and the last two include the past."""
    q, k, v = (widened(trace, x) for x in qkv)
    (batch, heads, length, head_size), total = q.shape, k.shape[2]
    require(k.shape == (batch, heads, total, head_size), "the query and the key differ in batch or head size")
    require(v.shape[:3] == k.shape[:3], "the key and the value differ in batch or length")
    scale = scalar(call["scale"] or 1 / math.sqrt(head_size), q.dtype)
    scores = trace.map(Term.__mul__, multiply(trace, q, k.permute((0, 1, 3, 2))), scale)
    for addend in (bias, mask and _penalties(trace, call, mask, batch, length, total)):
        if addend:
            scores = trace.map(Term.__add__, scores, addend.broadcast_to(scores.shape))
    if call["unidirectional"] and length > 1:
        newest = counting(past_length + length, trailing_axes=1).slice(0, past_length, length)
        scores = trace.map(
            lambda s, key, last: where(key <= last, s, -math.inf), scores, counting(total), newest
        )
    mixed = multiply(trace, softmax_over(trace, scores, [3]), v).permute((0, 2, 1, 3))
    y = Tensor.empty((batch, length, heads * v.shape[3]), call.output_types[0])
    trace.copy(mixed, trace.reshape(y, mixed.shape))
    return y


def _parts(x: Tensor, widths: Sequence[int]) -> list[Tensor]:
    """The query's, the key's and the value's share of the last axis."""
    return [x.slice(x.rank - 1, sum(widths[:part]), width) for part, width in enumerate(widths)]


@operator(_PROJECTED, **_SELF_TRAITS)
def self_attention(
    trace: Trace,
    call: Call,
    qkv: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
) -> list[Tensor]:
    require(qkv.rank == 3, "the input must have 3 axes")
    width = qkv.shape[2]
    widths = list(call.get("qkv_hidden_sizes") or [width // 3] * 3)
    is_valid = len(widths) == 3 and min(widths) > 0 and sum(widths) == width
    require(is_valid, f"the hidden sizes {widths} do not split the weights' {width} columns")
    if bias:
        require(bias.shape == (width,), f"the bias must have shape [{width}]")
        qkv = trace.map(Term.__add__, qkv, bias)
    q, k, v = (_heads(trace, call, part) for part in _parts(qkv, widths))
    if past is None and not call.wants(1):
        return [_attend(trace, call, (q, k, v), 0, mask, attention_bias)]
    require(k.shape == v.shape, "past and present need keys and values of one size")
    require(
        past is None or (past.rank == 5 and past.shape[0] == 2), "past must have 5 axes, the first of size 2"
    )
    before = past.shape[3] if past else 0
    present = Tensor.empty((2, *k.shape[:2], before + k.shape[2], k.shape[3]), k.dtype)
    k, v = (_append(trace, past and past.select(0, i), x, present.select(0, i)) for i, x in enumerate((k, v)))
    return [_attend(trace, call, (q, k, v), before, mask, attention_bias), present]


@operator(_ATTENTION, **_SELF_TRAITS)
def attention(trace: Trace, call: Call, x: Tensor, weights: Tensor, *rest: Tensor | None) -> list[Tensor]:
    require(x.rank == 3 and weights.rank == 2, "the input must have 3 axes and the weights 2")
    return self_attention(trace, call, multiply(trace, x, weights), *rest[:4])


@expansion(_QUANTIZED)
def quantized_attention(node: ir.Node) -> str:
    given = attributes_of(node)
    passed = ", ".join(f"{name}: {type(given[name]).__name__} = @{name}" for name in _SELF)
    return f"""<domain: "tercet", opset_import: ["com.microsoft" : 1, "tercet" : 1]>
    QAttention(x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past) => (y, present) {{
        qkv = com.microsoft.MatMulIntegerToFloat(x, w, x_scale, w_scale, x_zero, w_zero)
        y, present = {_PROJECTED}<{passed}>(qkv, bias, mask, past)
    }}"""


@operator(
    _MULTI_HEAD, needs=(MatMul, Pool), refuses=_refusing("past_sequence_length", "cache_indirection", "qk")
)
def multi_head_attention(
    trace: Trace,
    call: Call,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *_: None,
) -> list[Tensor]:
    require(key and value, "a packed query or key is not supported")
    assert key and value
    is_valid = query.rank == 3 and key.rank == value.rank in (3, 4)
    require(is_valid, "the query must have 3 axes, and the key and the value both 3 or both 4")
    qkv = [query, key, value]
    if bias:
        widths = [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in qkv]
        require(bias.shape == (sum(widths),), f"the bias must have shape [{sum(widths)}]")
        # Keys and values that come split into heads are a cache, and have their bias already.
        qkv = [trace.map(Term.__add__, x, b) if x.rank == 3 else x for x, b in zip(qkv, _parts(bias, widths))]
    q, k, v = (_heads(trace, call, x) if x.rank == 3 else x for x in qkv)
    before = 0
    if past_key or past_value:
        require(
            past_key and past_value and past_key.rank == 4, "past_key and past_value go together, with 4 axes"
        )
        assert past_key
        before = past_key.shape[2]
        k, v = (
            _append(trace, past, x, Tensor.empty((*x.shape[:2], before + x.shape[2], x.shape[3]), x.dtype))
            for past, x in ((past_key, k), (past_value, v))
        )
    return [_attend(trace, call, (q, k, v), before, mask, attention_bias), k, v]
