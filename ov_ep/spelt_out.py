"""Operators that are built from OpenVINO's own, where its ONNX reader lacks them or is not accurate enough.

Each takes the site, whose settings are known, and OpenVINO's output for each operand.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ov_ep import runtime
from ov_ep.geometry import Site
from ov_ep.ranges import MAX_EXACT_INTEGER, MAX_FLOAT
from tercet.graph.nodes import dtype_of

# Below this, five terms of a series are more accurate than log(1 + x) and exp(x) - 1.
_SERIES_LIMIT = np.float32(1 / 32)
# Below this, 1 + erf(x) has lost most of its digits.
_GELU_TAIL = np.float32(-3)
_MAX_STABLE_K = 8
_ZERO, _ONE = np.float32(0), np.float32(1)


def _near_zero(x: Any, coefficients: list[float], elsewhere: Any) -> Any:
    """The coefficients are those of x, x² and so on."""
    ops = runtime.operations()
    series = ops.multiply(x, np.float32(coefficients[-1]))
    for coefficient in reversed(coefficients[:-1]):
        series = ops.multiply(x, ops.add(series, np.float32(coefficient)))
    return ops.select(ops.less(ops.abs(x), _SERIES_LIMIT), series, elsewhere)


def _log1p(site: Site, x: Any) -> Any:
    ops = runtime.operations()
    return _near_zero(x, [1, -1 / 2, 1 / 3, -1 / 4, 1 / 5], ops.log(ops.add(x, _ONE)))


def _expm1(site: Site, x: Any) -> Any:
    ops = runtime.operations()
    return _near_zero(x, [1, 1 / 2, 1 / 6, 1 / 24, 1 / 120], ops.subtract(ops.exp(x), _ONE))


def _gated_gelu(site: Site, x: Any) -> Any:
    """A gate magnifies the error of the tail, so that comes from the normal distribution's continued fraction."""
    ops = runtime.operations()
    fraction = distance = ops.negative(ops.minimum(x, _GELU_TAIL))
    for term in range(6, 0, -1):
        fraction = ops.add(distance, ops.divide(np.float32(term), fraction))
    bell = ops.exp(ops.multiply(ops.multiply(distance, distance), np.float32(-0.5)))
    tail = ops.multiply(ops.divide(ops.multiply(x, bell), fraction), np.float32(1 / math.sqrt(2 * math.pi)))
    return ops.select(ops.less(x, _GELU_TAIL), tail, ops.gelu(x, "ERF"))


def _rank(x: Any) -> int:
    return x.get_partial_shape().rank.get_length()


def _reduced_axes(site: Site, x: Any) -> np.ndarray:
    named = site.get("axes", ()) if site.input(1) is None else site.array(1).ravel().tolist()
    return np.array(named or (() if site.get("noop_with_empty_axes") else range(_rank(x))), np.int64)


def _shifted_log_sum_exp(site: Site, shifted: Any, axes: np.ndarray, keeps_axes: bool) -> Any:
    """The largest term is left out of the sum, so that a result near 0 keeps its digits."""
    ops = runtime.operations()
    is_lower = ops.less(shifted, _ZERO)
    lower = ops.reduce_sum(ops.select(is_lower, ops.exp(shifted), _ZERO), axes, keeps_axes)
    ties = ops.reduce_sum(ops.select(is_lower, _ZERO, _ONE), axes, keeps_axes)
    return _log1p(site, ops.add(lower, ops.relu(ops.subtract(ties, _ONE))))


def _flattens(node: ir.Node) -> bool:
    """Before opset 13, a softmax runs over every axis from `axis` on."""
    return (node.version or 0) < 13


def _flattening_softmax(site: Site, x: Any) -> Any:
    ops, axis = runtime.operations(), site.get("axis") % _rank(x)
    if axis == _rank(x) - 1:
        return ops.softmax(x, axis)
    flat = ops.reshape(x, np.array([0] * axis + [-1]), True)
    return ops.reshape(ops.softmax(flat, axis), ops.shape_of(x), False)


def _log_softmax(site: Site, x: Any) -> Any:
    ops, axis = runtime.operations(), site.get("axis") % _rank(x)
    axes = np.arange(axis, _rank(x) if _flattens(site.node) else axis + 1)
    shifted = ops.subtract(x, ops.reduce_max(x, axes, True))
    return ops.subtract(shifted, _shifted_log_sum_exp(site, shifted, axes, True))


def _log_sum_exp(site: Site, x: Any) -> Any:
    ops, axes, keeps_axes = runtime.operations(), _reduced_axes(site, x), bool(site.get("keepdims"))
    shifted = ops.subtract(x, ops.reduce_max(x, axes, True))
    return ops.add(ops.reduce_max(x, axes, keeps_axes), _shifted_log_sum_exp(site, shifted, axes, keeps_axes))


def _reducer(site: Site) -> Callable[..., Any]:
    return getattr(runtime.operations(), site.node.op_type.replace("Reduce", "reduce_").lower())


def _integer_reduction(site: Site, x: Any) -> Any:
    """On integers, it gets some rows wrong once it has fused the next operator in. Floats are exact here."""
    ops, reduce = runtime.operations(), _reducer(site)
    result = reduce(ops.convert(x, np.float32), _reduced_axes(site, x), bool(site.get("keepdims")))
    return ops.convert(result, dtype_of(site.node.outputs[0]))


def _reduction_without_axes(site: Site, x: Any) -> Any:
    """Where it finds a softmax or a norm spelt out, it assumes that the reductions keep their axes."""
    ops, axes = runtime.operations(), _reduced_axes(site, x)
    kept = _reducer(site)(x, axes, True)
    return ops.squeeze(kept, axes) if axes.size else kept


def _layer_normalization(site: Site, x: Any, scale: Any, bias: Any = None) -> Any:
    """The reader refuses a scale that broadcasts."""
    ops, axes = runtime.operations(), np.arange(site.get("axis") % _rank(x), _rank(x))
    scaled = ops.multiply(ops.mvn(x, axes, True, site.get("epsilon"), "inside_sqrt"), scale)
    return scaled if bias is None else ops.add(scaled, bias)


def _rms_normalization(site: Site, x: Any, scale: Any) -> Any:
    ops, axes = runtime.operations(), np.arange(site.get("axis") % _rank(x), _rank(x))
    mean = ops.reduce_mean(ops.power(x, np.float32(2)), axes, True)
    return ops.multiply(ops.divide(x, ops.sqrt(ops.add(mean, np.float32(site.get("epsilon"))))), scale)


def _top_k(site: Site, x: Any) -> list[Any]:
    """Its fast sort gives equal values in any order, and its stable one takes k steps for each element.

    So for a large k the fast one runs again, on keys that are all different.
    """
    ops, axis = runtime.operations(), site.get("axis") % _rank(x)
    k = site.get("k") if site.input(1) is None else site.array(1).item()
    mode = "max" if site.get("largest", 1) else "min"

    def best(keys: Any, mode: str, stable: bool = False) -> list[Any]:
        return ops.topk(keys, np.int64(k), axis, mode, "value", "i64", stable=stable).outputs()

    def at(values: Any, places: Any) -> Any:
        return ops.gather(values, np.array(places), axis)

    if k <= _MAX_STABLE_K:
        return best(x, mode, stable=True)
    values, extent = best(x, mode)[0], ops.convert(ops.gather(ops.shape_of(x), axis, 0), np.float32)
    countdown = ops.range(extent, _ZERO, -_ONE, "f32")
    countdown = ops.reshape(countdown, np.array([-1] + [1] * (_rank(x) - 1 - axis)), False)
    # All that beat the last value and then the first that equal it, each in the order of their positions.
    last, beats = at(values, [k - 1]), ops.greater if mode == "max" else ops.less
    level = ops.select(ops.equal(x, last), countdown, _ZERO)
    chosen = best(ops.select(beats(x, last), ops.add(countdown, extent), level), "max")[1]
    # Those are sorted by value, and then by the number of their run of equal values and their place.
    places = best(ops.gather_elements(x, chosen, axis), mode)[1]
    is_new = ops.not_equal(values, at(values, [0, *range(k - 1)]))
    runs = ops.cum_sum(ops.select(is_new, np.float32(k), _ZERO), np.int64(axis))
    order = best(ops.add(runs, ops.convert(places, np.float32)), "min")[1]
    return [values, ops.gather_elements(chosen, ops.gather_elements(places, order, axis), axis).output(0)]


def _split_evenly(site: Site, x: Any) -> Any:
    """Where the extent is not fixed, the reader's cannot make a shorter last part."""
    ops, axis, parts = runtime.operations(), site.get("axis") % _rank(x), len(site.node.outputs)
    extent = ops.gather(ops.shape_of(x), np.array([axis]), 0)
    longest = ops.divide(ops.add(extent, np.int64(parts - 1)), np.int64(parts))
    sizes = ops.concat([*[longest] * (parts - 1), ops.constant(np.array([-1]))], 0)
    return ops.variadic_split(x, np.int64(axis), sizes)


def _skips_pixels(site: Site) -> bool:
    """A kernel whose shape is not known may be a single pixel."""
    kernel = site.get("kernel_shape") or (site.shape(1) or ())[2:]
    is_strided = any(stride > 1 for stride in site.get("strides") or ())
    return is_strided and site.get("group") == 1 and all(extent in (1, None) for extent in kernel)


def _convolution_of_one_group(site: Site, x: Any, weights: Any, bias: Any = None) -> Any:
    """It moves the stride of a plain 1x1 convolution up the graph, where it mixes up outputs and ignores pads.

    It leaves a grouped one alone, and runs that with the same kernel.
    """
    ops, axes = runtime.operations(), _rank(x) - 2
    pads, dilations = site.get("pads") or [0] * 2 * axes, site.get("dilations") or [1] * axes
    padding = site.get("auto_pad").replace("NOTSET", "EXPLICIT")
    grouped = ops.unsqueeze(weights, np.int64(0))
    y = ops.group_convolution(x, grouped, site.get("strides"), pads[:axes], pads[axes:], dilations, padding)
    return y if bias is None else ops.add(y, ops.reshape(bias, np.array([1, -1] + [1] * axes), False))


def _non_max_suppression(site: Site, boxes: Any, scores: Any) -> Any:
    limit, overlap, score = (None if site.input(i) is None else site.array(i).item() for i in (2, 3, 4))
    # It drops a box whose overlap reaches the threshold, and ONNX only one that passes it.
    above = max(np.nextafter(np.float32(overlap or 0), np.float32(2)), np.finfo(np.float32).tiny)
    least = np.float32(-MAX_FLOAT if score is None else score)
    settings = (np.array([value]) for value in (np.int64(min(limit or 0, MAX_EXACT_INTEGER)), above, least))
    ops, encoding = runtime.operations(), "center" if site.get("center_point_box") else "corner"
    # It must know that a box has four numbers.
    boxes = ops.reshape(boxes, np.array([0, 0, 4]), True)
    return ops.non_max_suppression(
        boxes, scores, *map(ops.constant, settings), box_encoding=encoding, sort_result_descending=False
    )


_SPELLINGS: dict[str, Callable[..., Any]] = {
    "Expm1": _expm1,
    "Log1p": _log1p,
    "LogSoftmax": _log_softmax,
    "ReduceLogSumExp": _log_sum_exp,
    "LayerNormalization": _layer_normalization,
    "RMSNormalization": _rms_normalization,
    "TopK": _top_k,
    "NonMaxSuppression": _non_max_suppression,
}


def spelling_of(node: ir.Node) -> Callable[..., Any] | None:
    """What makes OpenVINO's node or outputs for this one, or None to leave that to its reader."""
    result = node.outputs[0]
    if node.op_type.startswith("Reduce") and dtype_of(result).kind == "i":
        return _integer_reduction
    if node.op_type in ("ReduceSum", "ReduceMean", "ReduceMax") and not Site(node).get("keepdims"):
        return _reduction_without_axes
    if node.op_type == "Softmax" and _flattens(node):
        return _flattening_softmax
    if node.op_type == "Split" and "num_outputs" in node.attributes:
        return _split_evenly
    if node.op_type == "Conv" and _skips_pixels(Site(node)):
        return _convolution_of_one_group
    if node.op_type == "Gelu" and Site(node).get("approximate") == "none":
        return _gated_gelu if any(reader.op_type == "Mul" for reader in result.consumers()) else None
    return _SPELLINGS.get(node.op_type)
