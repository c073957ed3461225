"""What the core's own operator definitions say of a region, before OpenVINO sees a set of input shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ov_ep import ranges
from ov_ep.conditions import from_shapes
from tercet.graph.nodes import constant_of, inputs_of, is_used
from tercet.plan.bind import Binder
from tercet.provider import Region
from tercet.tensor import Shape


@dataclass(frozen=True)
class Geometry:
    # Of every value that the region reads or makes.
    shapes: dict[ir.Value, Shape]
    # No tensor is empty, and the arithmetic on shapes stays in OpenVINO's exact range.
    suits_openvino: bool


class Surveyor:
    def __init__(self, region: Region) -> None:
        self._inputs = region.inputs
        self._made = [value for node in region.nodes for value in node.outputs if is_used(value)]
        # Shape arithmetic on another region's results is evaluated here too, so their values decide.
        evaluated = region.shape_nodes | set(filter(from_shapes, region.nodes))
        sources = {
            v for v in region.inputs if (producer := v.producer()) is not None and from_shapes(producer)
        }
        deciding = region.deciding_inputs | {v for v in sources if evaluated.intersection(v.consumers())}
        self.region = replace(region, outputs=self._made, shape_nodes=evaluated, deciding_inputs=deciding)
        self._binder = Binder(self.region)
        self._constants = {
            value: array.shape
            for node in region.nodes
            for value in inputs_of(node)
            if (array := constant_of(value)) is not None
        }

    def survey(self, arrays: Sequence[np.ndarray]) -> Geometry:
        """Raises the InputError that the CPU provider would."""
        program = self._binder.bind(arrays)
        tensors = zip([*self._inputs, *self._made], [*program.inputs, *program.outputs])
        shapes = self._constants | {value: tensor.shape for value, tensor in tensors}
        # Every value is an output here, so each evaluated one is a constant that some copy reads.
        read = (tensor for primitive in program.primitives for tensor in primitive.reads())
        is_exact = all(ranges.is_exact(t.array()) for t in read if t.is_constant and t.dtype.kind == "i")
        return Geometry(shapes, is_exact and not any(0 in shape for shape in shapes.values()))
