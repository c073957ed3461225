"""Lowers a region's nodes to primitives, for one set of input shapes."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from tercet import registry
from tercet.errors import InputError, NodeError, require
from tercet.graph.nodes import constant_of, dtype_of
from tercet.ops import Call, Trace, definition_of
from tercet.ops.trace import Derived
from tercet.plan.strings import StringTable, stored_as
from tercet.primitives import Primitive
from tercet.provider import Region
from tercet.tensor import MAX_RANK, Buffer, Tensor


@dataclass
class Program:
    """Primitives in execution order. Every buffer is an input, an output, a constant or a temporary.

    Each input and output is row-major and fills a buffer of its own. Inputs and constants are never written.
    """

    primitives: list[Primitive]
    inputs: list[Tensor]
    outputs: list[Tensor]
    # The model's own constants, which are the same in every program. Others may depend on shapes.
    weights: Set[Buffer] = frozenset()


class Binder:
    def __init__(self, region: Region) -> None:
        self._region = region
        self._calls = {node: Call.of(node, region.layouts.get(node)) for node in region.nodes}
        self.strings = StringTable(region)
        self._constants = {
            value: Tensor.constant(self.strings.add_constant(array))
            for node in region.nodes
            for value in node.inputs
            if value is not None and (array := constant_of(value)) is not None
        }
        self._derived = Derived(self._constants.values())

    def lower(self, arrays: Sequence[Any]) -> tuple[Trace, list[Tensor], dict[ir.Value, Tensor]]:
        """The primitives, the inputs and every value's tensor.

        Raises InputError, naming the node, if the nodes cannot take inputs like these.
        """
        region = self._region
        inputs = [Tensor.empty(a.shape, stored_as(dtype_of(v))) for v, a in zip(region.inputs, arrays)]
        tensors = self._constants | dict(zip(region.inputs, inputs))
        for value, array in zip(region.inputs, arrays):
            if value in region.deciding_inputs:
                tensors[value] = Tensor.constant(np.array(array))
        trace = Trace(_evaluate_on_host, self._derived, region.provider.takes_transposed_conv)
        for node in region.nodes:
            self._lower(trace, node, tensors)
        return trace, inputs, tensors

    def bind(self, arrays: Sequence[Any]) -> Program:
        region = self._region
        trace, inputs, tensors = self.lower(arrays)
        taken = {tensor.buffer for tensor in inputs}
        outputs = []
        for value in region.outputs:
            producer = value.producer()
            assert producer is not None
            trace.node = self._calls[producer].label
            outputs.append(_as_output(trace, tensors[value], taken))
        return Program(trace.primitives, inputs, outputs, self._derived.sources)

    def _lower(self, trace: Trace, node: ir.Node, tensors: dict[ir.Value, Tensor]) -> None:
        call, lower = self._calls[node], definition_of(node).lower
        assert lower is not None
        operands = [None if value is None else tensors[value] for value in node.inputs]
        trace.node = call.label
        try:
            with trace.on_host(node in self._region.shape_nodes):
                lowered = lower(trace, call, *operands)
            results = [lowered] if isinstance(lowered, Tensor) else lowered
            require(all(t.rank <= MAX_RANK for t in results), f"a tensor can have at most {MAX_RANK} axes")
        except NodeError as error:
            shapes = ", ".join(str(list(operand.shape)) for operand in operands if operand)
            raise InputError(f"{call.label}: {error} (its inputs have shapes {shapes})") from None
        tensors.update(zip(node.outputs, results))


def _as_output(trace: Trace, tensor: Tensor, taken: set[Buffer]) -> Tensor:
    if tensor.is_constant or tensor.buffer in taken or not (tensor.is_dense() and tensor.fills_buffer()):
        tensor = trace.copy(tensor, Tensor.empty(tensor.shape, tensor.dtype))
    taken.add(tensor.buffer)
    return tensor


def _evaluate_on_host(primitives: list[Primitive]) -> None:
    registry.host_provider().evaluate(primitives)
