"""The vocabulary of the capability table. A condition says whether it holds for a node."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ov_ep import ranges
from tercet.graph.nodes import attributes_of, constant_of, dtype_of, inputs_of, is_used, rank_of
from tercet.ops import definition_of

Condition = Callable[[ir.Node], bool]

_FROM_SHAPES = "ov_ep.from_shapes"


def input_at(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def values_of(node: ir.Node) -> list[ir.Value]:
    return [*inputs_of(node), *filter(is_used, node.outputs)]


def constants_of(node: ir.Node, kind: str) -> list[np.ndarray]:
    """The constant inputs and attributes that the model gives the node, of one NumPy kind."""
    given = [constant_of(value) for value in inputs_of(node)]
    given += [value for name, value in attributes_of(node).items() if name in node.attributes]
    arrays = [np.asarray(item, np.float32) if isinstance(item, float) else item for item in given]
    return [array for array in arrays if isinstance(array, np.ndarray) and array.dtype.kind == kind]


def either(*conditions: Condition) -> Condition:
    return lambda node: any(condition(node) for condition in conditions)


# Types and ranks


def typed(*dtypes: np.dtype) -> Condition:
    return lambda node: all(dtype_of(value) in dtypes for value in values_of(node))


def input_kind(position: int, kinds: str) -> Condition:
    return lambda node: (value := input_at(node, position)) is None or dtype_of(value).kind in kinds


def output_kind(kinds: str) -> Condition:
    return lambda node: dtype_of(node.outputs[0]).kind in kinds


def rank(position: int, low: int, high: int) -> Condition:
    """Holds for an input that is left out, and not for one of unknown rank."""
    return lambda node: (v := input_at(node, position)) is None or rank_of(v) in range(low, high + 1)


def ranks_at_most(limit: int) -> Condition:
    return lambda node: all((rank_of(value) or 0) <= limit for value in values_of(node))


def _fixed_extent(node: ir.Node, axis: int) -> int | None:
    shape = inputs_of(node)[0].shape
    extent = shape[axis] if shape is not None and -len(shape) <= axis < len(shape) else None
    return extent if isinstance(extent, int) else None


def fixed_channels(node: ir.Node) -> bool:
    return _fixed_extent(node, 1) is not None


def equal_parts(node: ir.Node) -> bool:
    extent = _fixed_extent(node, attributes_of(node)["axis"])
    return extent is not None and extent % len(node.outputs) == 0


def nothing_empty(node: ir.Node) -> bool:
    return not any(value.shape is not None and 0 in value.shape.dims for value in values_of(node))


def one_output(node: ir.Node) -> bool:
    return not any(map(is_used, node.outputs[1:]))


# Attributes and constants


def attribute(name: str, *allowed: Any) -> Condition:
    """Also holds where the node's version has no such attribute."""
    return lambda node: attributes_of(node).get(name, allowed[0]) in allowed


def attribute_within(name: str, low: float, high: float) -> Condition:
    return lambda node: ranges.is_within(np.array(attributes_of(node).get(name, ())), low, high)


def constant(*positions: int) -> Condition:
    return lambda node: all((v := input_at(node, p)) is None or v.const_value is not None for p in positions)


def left_out(position: int) -> Condition:
    return lambda node: input_at(node, position) is None


def names_axes(node: ir.Node) -> bool:
    return input_at(node, 1) is not None or "axes" in node.attributes


def computed(position: int) -> Condition:
    return lambda node: not constant(position)(node)


def constant_within(position: int, low: float, high: float = math.inf) -> Condition:
    def holds(node: ir.Node) -> bool:
        value = input_at(node, position)
        return value is None or (
            (array := constant_of(value)) is not None and ranges.is_within(array, low, high)
        )

    return holds


def given(*positions: int) -> Condition:
    """The inputs are constants or the model's own, so a guard sees them before OpenVINO does."""
    return lambda node: all(
        (v := input_at(node, p)) is None or v.const_value is not None or v.is_graph_input() for p in positions
    )


def finite_constants(node: ir.Node) -> bool:
    return all(np.isfinite(array).all() for array in constants_of(node, "f"))


def exact_constants(node: ir.Node) -> bool:
    # Slice's bounds are clamped to the axis, and INT64_MAX is how exporters write "to the end".
    return node.op_type == "Slice" or all(map(ranges.is_exact, constants_of(node, "i")))


# Shape arithmetic


def from_shapes(node: ir.Node) -> bool:
    """The node makes integers or booleans from shapes and constants alone, so binding can evaluate it."""
    if _FROM_SHAPES not in node.meta:
        assert node.graph is not None
        for each in node.graph:
            sources = [value.producer() for value in inputs_of(each) if value.const_value is None]
            is_derived = all(source is not None and source.meta[_FROM_SHAPES] for source in sources)
            is_known = is_derived or definition_of(each).reads_only_shape
            each.meta[_FROM_SHAPES] = is_known and dtype_of(each.outputs[0]).kind in "ib"
    return node.meta[_FROM_SHAPES]


def divides_extents(node: ir.Node) -> bool:
    """The dividend cannot be negative, and the divisor is a positive constant."""
    sources, seen = [node.inputs[0]], set()
    while sources:
        value = sources.pop()
        if value is None or value in seen:
            continue
        seen.add(value)
        array, producer = constant_of(value), value.producer()
        if array is not None:
            if not ranges.is_within(array, 0, math.inf):
                return False
        elif producer is None or producer.op_type in ("Sub", "Neg"):
            return False
        elif not definition_of(producer).reads_only_shape:
            # Their other inputs only say where to look.
            selects = producer.op_type in ("Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape")
            sources.extend(producer.inputs[:1] if selects else producer.inputs)
    return constant_within(1, 1)(node)


# Sliding windows


def every_axis(holds: Callable[[int, int, int, int], bool]) -> Condition:
    """`holds` takes the kernel, the stride and the two pads of a spatial axis."""

    def condition(node: ir.Node) -> bool:
        attributes, weights = attributes_of(node), input_at(node, 1)
        of_weights = weights.shape.dims[2:] if weights is not None and weights.shape is not None else ()
        kernel: Any = attributes.get("kernel_shape") or of_weights
        if not kernel or not all(isinstance(extent, int) for extent in kernel):
            return False
        strides = attributes.get("strides") or [1] * len(kernel)
        pads = attributes.get("pads") or [0] * 2 * len(kernel)
        return all(map(holds, kernel, strides, pads, pads[len(kernel) :]))

    return condition


def kernel_fits(node: ir.Node) -> bool:
    """As far as the input's extents are known."""
    shape = inputs_of(node)[0].shape
    extents = shape.dims[2:] if shape is not None else ()
    kernel = attributes_of(node).get("kernel_shape", ())
    return all(size <= extent for size, extent in zip(kernel, extents) if isinstance(extent, int))
