"""Operators that scale a tensor by statistics of its own."""

import math
from typing import NamedTuple

import onnx_ir as ir

from tercet import dtypes
from tercet.errors import require
from tercet.formula import Term, apply, equal, where
from tercet.graph.nodes import attributes_of, is_used
from tercet.ops.definition import Call, LayoutRole, axes_of, axis_of, operator
from tercet.ops.reducing import Axes, around_in_order, as_type, count_over, pooled, scalar, widened
from tercet.ops.schemas import declare
from tercet.ops.trace import Trace
from tercet.ops.window import MAX_WINDOW_VALUE
from tercet.primitives import Pool, Window
from tercet.tensor import Shape, Tensor

_TRAITS = {"needs": (Pool,), "layout_role": LayoutRole.FOLLOWS}


class Moments(NamedTuple):
    """All in float32 or float64."""

    deviations: Tensor
    mean: Tensor
    variance: Tensor


def moments(trace: Trace, call: Call, x: Tensor, axes: Axes, centred: bool = True) -> Moments:
    """Two passes, because a mean of squares less a squared mean cancels. Not `centred`, the mean is 0."""
    is_double = call.get("stash_type") == ir.DataType.DOUBLE
    x = as_type(trace, x, dtypes.FLOAT64) if is_double else widened(trace, x)
    mean = pooled(trace, "average", x, axes) if centred else scalar(0, x.dtype)
    deviations = trace.map(Term.__sub__, x, mean) if centred else x
    norm, count = pooled(trace, "lp", deviations, axes), scalar(count_over(x, axes), x.dtype)
    return Moments(deviations, mean.broadcast_to(norm.shape), trace.map(lambda r, n: r * r / n, norm, count))


def normalized(
    trace: Trace, call: Call, of: Moments, scale: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The scaled and shifted result, of the node's output type, and the reciprocal of the standard deviation."""
    deviations, wide = of.deviations, of.deviations.dtype
    inverse = trace.map(lambda v: 1 / apply("sqrt", v + call["epsilon"]), of.variance)

    def affine(deviation: Term, factor: Term, gain: Term, offset: Term | None = None) -> Term:
        scaled = deviation * factor * gain.cast(wide)
        return (scaled if offset is None else scaled + offset.cast(wide)).cast(y.dtype)

    y = Tensor.empty(deviations.shape, call.output_types[0], deviations.order)
    return trace.map_into(y, affine, deviations, inverse, scale, *([bias] if bias else [])), inverse


def as_outputs(trace: Trace, call: Call, *results: Tensor) -> list[Tensor]:
    """Each result in its output's type. Those that nothing reads cost nothing more."""
    return [
        as_type(trace, result, dtype) if call.wants(position) else result
        for position, (result, dtype) in enumerate(zip(results, call.output_types))
    ]


# ONNX Runtime's optimizer writes these two into ONNX's own domain, at any opset.
_FLOATS = "float float16 bfloat16 double"
_STASHING = {"T": _FLOATS, "V": _FLOATS, "U": "float"}, {"axis": -1, "epsilon": 1e-5, "stash_type": 1}
declare("LayerNormalization", "X:T Scale:V B?:V", "Y:V Mean?:U InvStdDev?:U", _STASHING[0], **_STASHING[1])
declare("SimplifiedLayerNormalization", "X:T scale:V", "Y:V inv_std_var?:U", _STASHING[0], **_STASHING[1])


def _refuses_stash_type(node: ir.Node) -> str | None:
    stash_type = attributes_of(node)["stash_type"]
    if any(is_used(value) and value.dtype != stash_type for value in node.outputs[1:]):
        return f"the statistics are not supported with stash_type {stash_type}"
    return None


@operator(
    "LayerNormalization",
    "RMSNormalization",
    "SimplifiedLayerNormalization",
    refuses=_refuses_stash_type,
    **_TRAITS,
)
def layer_normalization(
    trace: Trace, call: Call, x: Tensor, scale: Tensor, bias: Tensor | None = None
) -> list[Tensor]:
    centred = call.op_type == "LayerNormalization"
    own = moments(trace, call, x, range(axis_of(call["axis"], x.rank), x.rank), centred)
    y, inverse = normalized(trace, call, own, scale, bias)
    return as_outputs(trace, call, *((y, own.mean, inverse) if centred else (y, inverse)))


def _per_channel(trace: Trace, channels: Shape, trailing_axes: int, *tensors: Tensor) -> list[Tensor]:
    count = math.prod(channels)
    require(all(t.size == count for t in tensors), f"every input after the first must have {count} elements")
    return [trace.reshape(tensor, channels + (1,) * trailing_axes) for tensor in tensors]


@operator("InstanceNormalization", since=6, **_TRAITS)
def instance_normalization(trace: Trace, call: Call, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    require(x.rank >= 2, "the input must have a batch axis and a channel axis")
    scale, bias = _per_channel(trace, x.shape[1:2], x.rank - 2, scale, bias)
    return normalized(trace, call, moments(trace, call, x, range(2, x.rank)), scale, bias)[0]


@operator("GroupNormalization", **_TRAITS)
def group_normalization(trace: Trace, call: Call, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    require(x.rank >= 2, "the input must have a batch axis and a channel axis")
    groups, channels = call["num_groups"], x.shape[1]
    require(groups > 0 and channels % groups == 0, f"{channels} channels do not form {groups} groups")
    grouped = trace.reshape(x, (x.shape[0], groups, channels // groups, *x.shape[2:]))
    # Opset 18 has one scale for each group.
    weights = grouped.shape[1:3] if call.version >= 21 else (groups, 1)
    scale, bias = _per_channel(trace, weights, x.rank - 2, scale, bias)
    y, _ = normalized(trace, call, moments(trace, call, grouped, range(2, grouped.rank)), scale, bias)
    return trace.reshape(y, x.shape)


def _refuses_inference(node: ir.Node) -> str | None:
    return None if attributes_of(node)["training_mode"] else "only training_mode has further outputs"


@operator("BatchNormalization", since=14, refuses=_refuses_inference, **_TRAITS)
def batch_normalization_in_training(trace: Trace, call: Call, x: Tensor, *given: Tensor) -> list[Tensor]:
    require(x.rank >= 1, "the input needs a batch axis")
    channels, momentum = x.shape[1:2] or (1,), call["momentum"]
    scale, bias, *before = _per_channel(trace, channels, max(x.rank - 2, 0), *given)
    own = moments(trace, call, x, [axis for axis in range(x.rank) if axis != 1])

    def blend(old: Term, new: Term) -> Term:
        wide = dtypes.computed_as(old.dtype)
        return old * momentum + new.cast(wide) * (1 - momentum)

    running = [
        trace.reshape(trace.map(blend, *pair), channels) for pair in zip(before, (own.mean, own.variance))
    ]
    return [normalized(trace, call, own, scale, bias)[0], *running]


@operator("MeanVarianceNormalization", **_TRAITS)
def mean_variance_normalization(trace: Trace, call: Call, x: Tensor) -> Tensor:
    own = moments(trace, call, x, axes_of(call["axes"] or range(x.rank), x.rank))
    spread = trace.map(lambda v: apply("sqrt", v) + call.get("epsilon", 1e-9), own.variance)
    return trace.map(Term.__truediv__, own.deviations, spread, dtype=x.dtype)


@operator("LpNormalization", **_TRAITS)
def lp_normalization(trace: Trace, call: Call, x: Tensor) -> Tensor:
    norm = pooled(
        trace, "lp", widened(trace, x), [axis_of(call["axis"], x.rank)], float(call.choice("p", 2, 1))
    )
    return trace.map(lambda t, r: where(equal(r, 0), 0, t / r), x, norm)


@operator("LRN", **_TRAITS)
def local_response_normalization(trace: Trace, call: Call, x: Tensor) -> Tensor:
    """The mean of the neighbouring squares is a pool whose window runs along the channels."""
    size = call["size"]
    require(x.rank >= 2, "the input must have a batch axis and a channel axis")
    require(0 < size <= MAX_WINDOW_VALUE, f"size is {size}; it must be from 1 to {MAX_WINDOW_VALUE}")
    squares, means = (Tensor.empty(x.shape, dtypes.computed_as(x.dtype), x.order) for _ in range(2))
    trace.map_into(squares, lambda t: t * t, x)
    source, target = (around_in_order(trace, tensor, 1, x.order).unsqueeze(1) for tensor in (squares, means))
    window = Window((size, 1), (1, 1), (1, 1), ((size - 1) // 2, 0), (size // 2, 0))
    if source.shape[3] == 1:
        # With channels last, the pixels are the lines of one plane.
        source, target = (tensor.permute((1, 3, 0, 2)) for tensor in (source, target))
        window = Window(*(values[::-1] for values in window))
    source, target = trace.dense(source), trace.dense(target)
    trace.emit(Pool(call.label, "average", "NCHW", window, source, target, count_padding=True))
    return trace.map(lambda t, m: t / apply("pow", m * call["alpha"] + call["bias"], call["beta"]), x, means)
