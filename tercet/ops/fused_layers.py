"""The normalisations and products that ONNX Runtime's optimizer fuses."""

import functools

from onnx.defs import OpSchema

from tercet import dtypes
from tercet.errors import require
from tercet.formula import Term, equal
from tercet.ops.definition import Call, LayoutRole, operator
from tercet.ops.dense import matmul
from tercet.ops.gathers import from_start, take
from tercet.ops.normalization import as_outputs, moments, normalized
from tercet.ops.reducing import magnitude_sum, map_wide, scalar
from tercet.ops.schemas import declare
from tercet.ops.trace import Trace
from tercet.primitives import Gather, MatMul, Pool
from tercet.tensor import Tensor

_TYPES = {"T": "float float16 bfloat16", "U": "float"}
_OUTPUTS = "output:T mean?:U inv_std_var?:U input_skip_bias_sum?:T"
_SKIP = declare(
    "com.microsoft.SkipLayerNormalization",
    "input:T skip:T gamma:T beta?:T bias?:T",
    _OUTPUTS,
    _TYPES,
    epsilon=1e-12,
)
_SKIP_SIMPLIFIED = declare(
    "com.microsoft.SkipSimplifiedLayerNormalization",
    "input:T skip:T gamma:T bias?:T",
    _OUTPUTS,
    _TYPES,
    epsilon=1e-12,
)
_EMBED = declare(
    "com.microsoft.EmbedLayerNormalization",
    "input_ids:I segment_ids?:I word_embedding:T position_embedding:T segment_embedding?:T gamma:T beta:T"
    " mask?:I position_ids?:I",
    "output:T mask_index?:I embedding_sum?:T",
    {"T": "float float16", "I": "int32"},
    epsilon=1e-12,
    mask_index_type=OpSchema.AttrType.INT,
)
_FUSED_MATMUL = declare(
    "com.microsoft.FusedMatMul",
    "A:T B:T",
    "Y:T",
    {"T": "float float16 bfloat16 double"},
    alpha=1.0,
    transA=0,
    transB=0,
    transBatchA=0,
    transBatchB=0,
)


def _sum(trace: Trace, *parts: Tensor) -> Tensor:
    return map_wide(trace, lambda *terms: functools.reduce(Term.__add__, terms), *parts)


def _require_width(width: int, **vectors: Tensor | None) -> None:
    for name, vector in vectors.items():
        require(vector is None or vector.shape == (width,), f"{name} must have shape [{width}]")


@operator(_SKIP, needs=(Pool,), layout_role=LayoutRole.FOLLOWS)
def skip_layer_normalization(
    trace: Trace,
    call: Call,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    centred: bool = True,
) -> list[Tensor]:
    require(x.rank in (2, 3), "the input must have 2 or 3 axes")
    _require_width(x.shape[-1], gamma=gamma, beta=beta, bias=bias)
    summed = _sum(trace, x, skip.broadcast_to(x.shape), *([bias] if bias else []))
    own = moments(trace, call, summed, [x.rank - 1], centred)
    y, inverse = normalized(trace, call, own, gamma, beta)
    return as_outputs(trace, call, y, own.mean, inverse, summed)


@operator(_SKIP_SIMPLIFIED, needs=(Pool,), layout_role=LayoutRole.FOLLOWS)
def skip_rms_normalization(
    trace: Trace, call: Call, x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None
) -> list[Tensor]:
    return skip_layer_normalization(trace, call, x, skip, gamma, None, bias, centred=False)


def _look_up(trace: Trace, table: Tensor, ids: Tensor) -> Tensor:
    return take(trace, table, from_start(trace, ids, table.shape[0]))


@operator(_EMBED, needs=(Gather, Pool))
def embed_layer_normalization(
    trace: Trace,
    call: Call,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
) -> list[Tensor]:
    require(ids.rank == words.rank == 2, "input_ids and word_embedding must be matrices")
    (batch, length), width = ids.shape, words.shape[1]
    _require_width(width, gamma=gamma, beta=beta)
    require(
        all(t.shape[1:] == (width,) for t in (positions, segments) if t), "the embeddings differ in width"
    )
    require(
        all(t.shape == ids.shape for t in (segment_ids, mask) if t),
        "segment_ids and mask must match input_ids",
    )
    require((segment_ids is None) == (segments is None), "segment_ids and segment_embedding go together")
    parts = [_look_up(trace, words, ids)]
    if position_ids:
        require(position_ids.shape in (ids.shape, (1, length)), "position_ids must match input_ids")
        parts.append(_look_up(trace, positions, position_ids))
    else:
        require(length <= positions.shape[0], f"position_embedding has fewer than {length} positions")
        parts.append(positions.slice(0, 0, length))
    if segments and segment_ids:
        parts.append(_look_up(trace, segments, segment_ids))
    summed = _sum(trace, *parts)
    y, _ = normalized(trace, call, moments(trace, call, summed, [2]), gamma, beta)
    lengths = scalar(0, dtypes.INT32).broadcast_to((batch,))
    if mask and call.wants(1):
        ones = trace.map(lambda m: equal(m, 1).cast(dtypes.FLOAT32), mask, dtype=dtypes.FLOAT32)
        lengths = magnitude_sum(trace, ones, [1]).select(1, 0)
    return as_outputs(trace, call, y, lengths, summed)


def _transposed(x: Tensor, last_two: bool, batch: bool) -> Tensor:
    axes = list(range(x.rank))
    if batch:
        require(x.rank >= 3, "transBatchA and transBatchB need at least 3 axes")
        axes = [*axes[1:-1], 0, axes[-1]]
    return x.permute(axes[:-2] + axes[-2:][::-1] if last_two else axes)


@operator(_FUSED_MATMUL, needs=(MatMul,))
def fused_matmul(trace: Trace, call: Call, a: Tensor, b: Tensor) -> Tensor:
    a, b = (_transposed(x, call[f"trans{n}"], call[f"transBatch{n}"]) for x, n in ((a, "A"), (b, "B")))
    y, alpha = matmul(trace, call, a, b), call["alpha"]
    return y if alpha == 1 else trace.map(lambda product: product * alpha, y)
