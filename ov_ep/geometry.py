"""What the core's own operator definitions say of a region, before OpenVINO sees a set of input shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from tercet.graph.nodes import attributes_of, constant_of, dtype_of, inputs_of
from tercet.ops import definition_of
from tercet.plan.bind import Binder
from tercet.provider import Region
from tercet.tensor import Shape

_FROM_SHAPES, _ATTRIBUTES = "ov_ep.from_shapes", "ov_ep.attributes"


class UnsuitableError(Exception):
    """These inputs are valid, and OpenVINO must not be given them."""


@dataclass(frozen=True)
class Geometry:
    shapes: dict[ir.Value, Shape] = field(default_factory=dict)
    # The values that binding has worked out: constants, shape arithmetic, and inputs that decide shapes.
    known: dict[ir.Value, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Site:
    """A node, with what is known of its inputs: from the model alone, or for one set of input shapes."""

    node: ir.Node
    geometry: Geometry = field(default_factory=Geometry)

    def get(self, attribute: str, default: Any = None) -> Any:
        if _ATTRIBUTES not in self.node.meta:
            self.node.meta[_ATTRIBUTES] = attributes_of(self.node)
        return self.node.meta[_ATTRIBUTES].get(attribute, default)

    def input(self, position: int) -> ir.Value | None:
        return self.node.inputs[position] if position < len(self.node.inputs) else None

    def shape_of(self, value: ir.Value | None) -> Any:
        """None for an unknown rank, and for each unknown extent."""
        if value in self.geometry.shapes:
            return self.geometry.shapes[value]
        if value is None or value.shape is None:
            return None
        return tuple(extent if isinstance(extent, int) else None for extent in value.shape)

    def shape(self, position: int) -> Any:
        return self.shape_of(self.input(position))

    def array(self, position: int) -> Any:
        """None for an input that is left out or not known."""
        value = self.input(position)
        return None if value is None else self.geometry.known.get(value, constant_of(value))


def from_shapes(node: ir.Node) -> bool:
    """The node makes integers or booleans from shapes and constants alone, so binding can evaluate it."""
    if _FROM_SHAPES not in node.meta:
        assert node.graph is not None
        for each in node.graph:
            definition = definition_of(each)
            sources = [value.producer() for value in inputs_of(each) if value.const_value is None]
            is_derived = all(source is not None and source.meta[_FROM_SHAPES] for source in sources)
            is_known = definition.reads_only_shape or (is_derived and definition.lower is not None)
            each.meta[_FROM_SHAPES] = is_known and dtype_of(each.outputs[0]).kind in "ib"
    return node.meta[_FROM_SHAPES]


def settings_of(node: ir.Node) -> Sequence[int]:
    """The positions of the inputs that steer the node, such as axes, and are not computed with."""
    return (2, 3, 4) if node.op_type == "NonMaxSuppression" else definition_of(node).deciding_inputs


def operands_of(node: ir.Node) -> list[ir.Value]:
    """The inputs whose elements the node computes with."""
    if definition_of(node).reads_only_shape:
        return []
    settings = settings_of(node)
    inputs = node.inputs[:1] if node.op_type == "Dropout" else node.inputs
    return [value for position, value in enumerate(inputs) if value is not None and position not in settings]


class Surveyor:
    def __init__(self, region: Region) -> None:
        # Shape arithmetic on another region's results is evaluated here too, so their values decide.
        evaluated = region.shape_nodes | set(filter(from_shapes, region.nodes))
        deciding = {
            value
            for node in region.nodes
            for value in inputs_of(node)
            if value not in operands_of(node) or node in evaluated
            if not definition_of(node).reads_only_shape and value in region.inputs
        }
        # A cold operator is alone in its region, and the shape of its result is not known beforehand.
        lowered = [node for node in region.nodes if definition_of(node).lower]
        self.region = replace(region, nodes=lowered, shape_nodes=evaluated, deciding_inputs=deciding)
        self._binder = Binder(self.region)
        read = (value for node in region.nodes for value in inputs_of(node))
        self._constants = {value: array for value in read if (array := constant_of(value)) is not None}

    def survey(self, arrays: Sequence[Any]) -> Geometry:
        """Raises the InputError that the CPU provider would."""
        *_, tensors = self._binder.lower(arrays)
        made = {v: t for v, t in tensors.items() if t is not None and v not in self._constants}
        shapes = {v: a.shape for v, a in self._constants.items()} | {v: t.shape for v, t in made.items()}
        return Geometry(shapes, self._constants | {v: t.array() for v, t in made.items() if t.is_constant})
