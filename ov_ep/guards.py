"""Checks on values, for what the capability table cannot know. A call that fails one runs on the CPU.

A guard on an input runs before OpenVINO does. A guard on a value that the region makes runs afterwards, on
an extra output.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ov_ep import capability, ranges
from ov_ep.conditions import constant, constant_within, constants_of, from_shapes
from tercet.graph.nodes import attributes_of, dtype_of, inputs_of
from tercet.ops import definition_of
from tercet.provider import Region
from tercet.tensor import Shape

Shapes = Mapping[ir.Value, Shape]

# These treat NaN and infinity as the CPU provider does. Any other operator is assumed not to.
_KEEP_NON_FINITE = f"{capability.VIEWS} {capability.COPIES} Add Sub Mul Neg Abs Sum".split()
# These can make NaN or infinity from moderate values.
_MAKE_NON_FINITE = ("Div", "Reciprocal", "Sqrt", "Log", "Exp", "Pow", "BatchNormalization")
# Further out, rounding decides which pixels a position falls between.
_MAX_GRID_COORDINATE = 16
_MAX_BOX_COORDINATE = 1 << 16


@dataclass(frozen=True)
class Guard:
    value: ir.Value
    passes: Callable[[np.ndarray, Shapes], bool]


def guards_of(region: Region) -> list[Guard]:
    integers = [value for value in region.inputs if dtype_of(value).kind == "i" and _is_read(value, region)]
    return [
        *(Guard(value, lambda array, _: ranges.is_moderate(array)) for value in _fragile_floats(region)),
        *(Guard(value, lambda array, _: ranges.is_exact(array)) for value in integers),
        *(guard for node in region.nodes for guard in _position_guards(node)),
    ]


def _is_read(value: ir.Value, region: Region) -> bool:
    return any(
        node in region.nodes and not definition_of(node).reads_only_shape for node in value.consumers()
    )


def _fragile_floats(region: Region) -> list[ir.Value]:
    """The places where NaN or infinity can enter, on a path to an operator that mishandles them."""
    exposed: set[ir.Value] = set()
    sources: list[ir.Value] = []
    for node in reversed(region.nodes):
        if definition_of(node).reads_only_shape or from_shapes(node):
            continue
        is_upstream = any(value in exposed for value in node.outputs)
        if is_upstream and _makes_non_finite(node):
            sources.extend(value for value in node.outputs if value in exposed)
        if is_upstream or node.op_type not in _KEEP_NON_FINITE:
            exposed.update(value for value in inputs_of(node) if dtype_of(value).kind == "f")
    return [value for value in region.inputs if value in exposed] + sources


def _makes_non_finite(node: ir.Node) -> bool:
    if not all(map(ranges.is_moderate, constants_of(node, "f"))):
        return True
    # The common forms are safe, and watching them would keep OpenVINO from fusing them.
    if node.op_type == "Div":
        return not constant_within(1, 1e-6)(node)
    if node.op_type == "BatchNormalization":
        least_variance = 1e-12 - attributes_of(node)["epsilon"]
        return not (constant(1)(node) and constant_within(4, least_variance)(node))
    return node.op_type in _MAKE_NON_FINITE


def _position_guards(node: ir.Node) -> Iterator[Guard]:
    """OpenVINO reads zeros, or other memory, where an index is out of range."""
    # Binding evaluates shape arithmetic, and checks its indices.
    if node.op_type == "Gather" and not from_shapes(node):
        data, indices = inputs_of(node)
        axis = attributes_of(node)["axis"]
        yield Guard(indices, lambda array, shapes: _are_indices(array, shapes[data][axis]))
    elif node.op_type == "ScatterElements":
        data, indices = inputs_of(node)[:2]
        axis = attributes_of(node)["axis"]
        # With a reduction, an index that counts from the end can crash it.
        yield Guard(indices, lambda array, shapes: ranges.is_within(array, 0, shapes[data][axis] - 1))
    elif node.op_type == "ScatterND":
        data, indices = inputs_of(node)[:2]
        yield Guard(indices, lambda array, shapes: all(map(_are_indices, array.T, shapes[data])))
    elif node.op_type == "RoiAlign":
        data, boxes, batch = inputs_of(node)
        yield Guard(batch, lambda array, shapes: ranges.is_within(array, 0, shapes[data][0] - 1))
        yield Guard(boxes, lambda array, _: _are_boxes(array))
    elif node.op_type == "GridSample":
        limit = _MAX_GRID_COORDINATE
        yield Guard(inputs_of(node)[1], lambda array, _: ranges.is_within(array, -limit, limit))


def _are_indices(indices: np.ndarray, extent: int) -> bool:
    return ranges.is_within(indices, -extent, extent - 1)


def _are_boxes(boxes: np.ndarray) -> bool:
    is_near = ranges.is_within(boxes, -_MAX_BOX_COORDINATE, _MAX_BOX_COORDINATE)
    return is_near and bool((boxes[:, :2] <= boxes[:, 2:]).all())
