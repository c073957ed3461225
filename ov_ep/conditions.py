"""The vocabulary of the capability table. A condition on a shape or value holds while that is not known."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from ov_ep import geometry, ranges
from ov_ep.geometry import Site, operands_of
from tercet.graph.nodes import constant_of, dtype_of, inputs_of, is_used

Condition = Callable[[Site], bool]

# OpenVINO may drop these as doing nothing.
_IDLE = ("Identity", "Dropout", "Cast", "Reshape", "Expand")


def either(*conditions: Condition) -> Condition:
    return lambda site: any(condition(site) for condition in conditions)


def both(*conditions: Condition) -> Condition:
    return lambda site: all(condition(site) for condition in conditions)


def never(site: Site) -> bool:
    return False


def _results(site: Site) -> list[ir.Value]:
    return list(filter(is_used, site.node.outputs))


# Types


def typed(*dtypes: np.dtype) -> Condition:
    return lambda site: all(dtype_of(value) in dtypes for value in (*inputs_of(site.node), *_results(site)))


def input_kind(position: int, kinds: str) -> Condition:
    return lambda site: (value := site.input(position)) is None or dtype_of(value).kind in kinds


def output_type(*dtypes: np.dtype) -> Condition:
    return lambda site: dtype_of(site.node.outputs[0]) in dtypes


def from_shapes(site: Site) -> bool:
    return geometry.from_shapes(site.node)


def one_output(site: Site) -> bool:
    return not any(map(is_used, site.node.outputs[1:]))


def left_out(*positions: int) -> Condition:
    return lambda site: all(site.input(position) is None for position in positions)


def present(position: int) -> Condition:
    return lambda site: site.input(position) is not None


def constant(*positions: int) -> Condition:
    return lambda site: all((v := site.input(p)) is None or v.const_value is not None for p in positions)


def given(position: int) -> Condition:
    """The input is a constant or the model's own, so the host can read it before OpenVINO runs."""
    return lambda site: (v := site.input(position)) is None or v.const_value is not None or v.is_graph_input()


# Shapes


def shapes(holds: Callable[..., bool], *positions: int) -> Condition:
    """`holds` takes the shapes of these inputs, once they are known in full."""

    def condition(site: Site) -> bool:
        found = [site.shape(position) for position in positions]
        return any(shape is None or None in shape for shape in found) or holds(*found)

    return condition


def rank(position: int, low: int, high: int) -> Condition:
    return lambda site: (shape := site.shape(position)) is None or low <= len(shape) <= high


def ranks_at_most(limit: int) -> Condition:
    return lambda site: all(
        len(site.shape_of(value) or ()) <= limit for value in (*operands_of(site.node), *_results(site))
    )


def nothing_empty(site: Site) -> bool:
    """Translation leaves out an empty operand of Concat, such as a decoder's first cache, and its source."""
    operands = [] if site.node.op_type == "Concat" else operands_of(site.node)
    results = (
        v for v in _results(site) if v.is_graph_output() or site.node.op_type not in ("Slice", "Concat")
    )
    return not any(0 in (site.shape_of(value) or ()) for value in (*operands, *results))


def extent_at_most(limit: int) -> Condition:
    """Of the first input, along `axis`."""

    def condition(site: Site) -> bool:
        shape = site.shape(0)
        return not shape or (shape[site.get("axis") % len(shape)] or 0) <= limit

    return condition


def same_shape_off_axis(site: Site) -> bool:
    data, indices = site.shape(0) or (), site.shape(1) or ()
    pairs = (pair for axis, pair in enumerate(zip(data, indices)) if axis != site.get("axis") % len(data))
    return all(None in pair or pair[0] == pair[1] for pair in pairs)


def boxes_suit_scores(boxes: tuple[int, ...], scores: tuple[int, ...]) -> bool:
    return len(scores) == 3 and boxes == (scores[0], scores[2], 4)


# Attributes and values


def attribute(name: str, *allowed: Any) -> Condition:
    """Also holds where the node has no such attribute."""
    return lambda site: site.get(name, allowed[0]) in allowed


def absent(*names: str) -> Condition:
    return lambda site: not any(name in site.node.attributes for name in names)


def attribute_within(name: str, low: float, high: float = math.inf) -> Condition:
    return lambda site: ranges.is_within(np.array(site.get(name, ())), low, high)


def values(position: int, holds: Callable[[np.ndarray], Any]) -> Condition:
    return lambda site: (array := site.array(position)) is None or bool(holds(array))


def one_number(position: int) -> Condition:
    return values(position, lambda array: array.size == 1 and not np.isnan(array).any())


def within(position: int, low: float, high: float = math.inf) -> Condition:
    return values(position, lambda array: ranges.is_within(array, low, high))


def constants_within(kind: str, limit: float) -> Condition:
    """Of the operands and attributes that have this NumPy kind. NaN is within no limit."""

    def condition(site: Site) -> bool:
        arrays = [(value, constant_of(value)) for value in operands_of(site.node)]
        found = [ranges.extremes(v, a) for v, a in arrays if a is not None and a.dtype.kind == kind]
        attributes = [site.get(name) for name in site.node.attributes]
        literals = [np.asarray(item) for item in attributes if isinstance(item, float | np.ndarray)]
        return all(-limit <= low and high <= limit for low, high in found) and all(
            ranges.is_within(array, -limit, limit) for array in literals if array.dtype.kind == kind
        )

    return condition


def not_after(op_type: str) -> Condition:
    """Looks through the nodes that OpenVINO may drop as doing nothing."""

    def condition(site: Site) -> bool:
        source = inputs_of(site.node)[0].producer()
        while source is not None and source.op_type in _IDLE:
            source = inputs_of(source)[0].producer()
        return source is None or source.op_type != op_type

    return condition


def _sources(value: ir.Value | None, through: str) -> Iterator[ir.Node]:
    """The nodes that feed it, directly or by way of idle nodes and these operators."""
    passed, pending, seen = {*_IDLE, *through.split()}, [value] if value else [], set()
    while pending:
        source = pending.pop().producer()
        if source is not None and source not in seen:
            seen.add(source)
            yield source
            if source.op_type in passed:
                pending += operands_of(source)


def no_scale_for_each_position(site: Site) -> bool:
    """No constant factor ahead of a convolution varies along the batch, or along an axis as long as the kernel."""
    kernel = (site.shape(1) or ())[2:]
    scales = (
        node for node in _sources(site.input(0), "Add Sub Mul Div Neg Pad") if node.op_type in ("Mul", "Div")
    )
    arrays = (Site(node, site.geometry).array(position) for node in scales for position in (0, 1))
    return not any(
        (array.ndim == len(kernel) + 2 and len(array) > 1)
        or any(1 < extent == taps for extent, taps in zip(array.shape[::-1], kernel[::-1]))
        for array in arrays
        if array is not None
    )


def slope_suits_a_product(through: str) -> Condition:
    """After a matrix product and these operators, PRelu's slope varies along the last axis at most."""
    return lambda site: (
        all(extent in (1, None) for extent in (site.shape(1) or ())[:-1])
        or not any(node.op_type in ("MatMul", "Gemm") for node in _sources(site.input(0), through))
    )


def not_a_spelt_out_slope(site: Site) -> bool:
    """It does not scale Relu(-x) or x - Abs(x) by a constant of several elements."""
    for data, factor in ((0, 1), (1, 0)):
        if (slope := site.array(factor)) is not None and slope.size > 1:
            found = {node.op_type for node in _sources(site.input(data), "Neg Relu Sub")}
            if ("Relu" in found and found & {"Neg", "Mul"}) or {"Sub", "Abs"} <= found:
                return False
    return True


def _is_rotation(node: ir.Node) -> bool:
    """Concat(-b, a) of two parts of a tensor."""
    found = {each.op_type for each in _sources(node.inputs[0], "Neg Mul")}
    return node.op_type == "Concat" and bool(found & {"Neg", "Mul"} and found & {"Slice", "Split"})


def rotation_is_not_broadcast(site: Site) -> bool:
    """In x * cos + rotation * sin, the factors fill the last axis and do not enlarge x."""
    products = [node for value in site.node.inputs for node in _sources(value, "") if node.op_type == "Mul"]
    factors = [value for node in products for value in node.inputs]
    joins = (node for value in factors for node in _sources(value, "") if node.inputs and _is_rotation(node))
    result = site.shape_of(site.node.outputs[0])
    if len(products) < 2 or (join := next(joins, None)) is None or result is None or None in result:
        return True
    is_filled = all((shape := site.shape_of(value)) is None or shape[-1:] == result[-1:] for value in factors)
    return is_filled and site.shape_of(join.outputs[0]) in (None, result)


def no_large_offset_ahead(site: Site) -> bool:
    """It does not add a float constant to a sum that has a large one, which is a way to round."""

    def offsets(node: ir.Node) -> list[np.ndarray]:
        arrays = (Site(node, site.geometry).array(position) for position in (0, 1))
        return [array for array in arrays if array is not None and array.dtype.kind == "f"]

    sums = (n for value in site.node.inputs for n in _sources(value, "") if n.op_type in ("Add", "Sub"))
    return not offsets(site.node) or all(abs(a).max(initial=0) < 1024 for n in sums for a in offsets(n))


def computed(position: int) -> Condition:
    return lambda site: site.array(position) is None


def no_axes_from_a_number(site: Site) -> bool:
    """A float constant of one element has no more axes than the other operand."""
    pairs = ((site.array(0), site.shape(1)), (site.array(1), site.shape(0)))
    return not any(
        array.size == 1 and array.dtype.kind == "f" and array.ndim > max(len(other), 1)
        for array, other in pairs
        if array is not None and other is not None
    )


def operator_in(operators: str) -> Condition:
    names = frozenset(operators.split())
    return lambda site: site.node.op_type in names


def default_activations(site: Site) -> bool:
    usual = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
    named = [name.lower() for name in site.get("activations", ())]
    return named in ([], usual[site.node.op_type], 2 * usual[site.node.op_type])


def whole_scales(site: Site) -> bool:
    """Unlike the other conditions, this one fails where the scales are not known."""
    scales = site.array(2)
    return scales is not None and scales.size > 0 and bool((scales % 1 == 0).all())


def resizes_only_the_image(site: Site) -> bool:
    before, after = site.shape(0), site.shape_of(site.node.outputs[0])
    pairs = zip((before or ())[:2], (after or ())[:2])
    return all(old == new for old, new in pairs if None not in (old, new))


# Sliding windows


def every_axis(holds: Callable[[int, int, int, int], bool]) -> Condition:
    """`holds` takes the kernel, the stride and the two pads of a spatial axis."""

    def condition(site: Site) -> bool:
        kernel = site.get("kernel_shape") or (site.shape(1) or ())[2:]
        strides = site.get("strides") or [1] * len(kernel)
        pads = site.get("pads") or [0] * 2 * len(kernel)
        return None in kernel or all(map(holds, kernel, strides, pads, pads[len(kernel) :]))

    return condition


def kernel_fits(site: Site) -> bool:
    extents = (site.shape(0) or ())[2:]
    return all(size <= extent for size, extent in zip(site.get("kernel_shape", ()), extents) if extent)


def reflects_once(site: Site) -> bool:
    shape, pads, axes = site.shape(0), site.array(1), site.array(3)
    pads = site.get("pads") if pads is None else pads
    if shape is None or pads is None or (axes is None and site.input(3) is not None):
        return True
    extents = shape if axes is None else [shape[a] for a in axes if -len(shape) <= a < len(shape)]
    return all(pad < extent for pad, extent in zip(pads, 2 * list(extents)) if extent)
