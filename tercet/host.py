"""Runs the nodes that are Python functions of whole values: control flow, containers and cold operators."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from tercet import registry
from tercet.errors import Error, InputError, NodeError
from tercet.graph.nodes import constant_of, dtype_of, inputs_of, is_used, own_inputs
from tercet.graph.types import is_tensor
from tercet.memory import DeviceArray, to_host
from tercet.ops import Call, definition_of
from tercet.options import SessionOptions
from tercet.provider import CompiledRegion, Provider, Region


class HostProvider(Provider):
    """Users see it as part of the CPU provider."""

    name = registry.CPU
    takes_layouts = False

    def __init__(
        self, session_options: SessionOptions, prepare: Callable[[ir.Graph, Collection[int]], CompiledRegion]
    ) -> None:
        """`prepare` takes a body, and the positions of the outputs that it may leave on a device."""
        super().__init__({}, session_options)
        self.prepare = prepare

    def supports(self, node: ir.Node) -> str | None:
        return None if definition_of(node).run else "it is not a host operator"

    def compile(self, region: Region) -> CompiledRegion:
        steps = [(node, self._compile_node(node)) for node in region.nodes]
        constants = {
            v: constant_of(v) for n in region.nodes for v in inputs_of(n) if v.const_value is not None
        }

        def run(inputs: Sequence[Any]) -> list[Any]:
            values: dict[Any, Any] = {None: None, **constants, **dict(zip(region.inputs, inputs))}
            for node, step in steps:
                values.update(zip(node.outputs, step([values[value] for value in node.inputs])))
            return [values[value] for value in region.outputs]

        return run

    def _compile_node(self, node: ir.Node) -> CompiledRegion:
        call, function = Call.of(node), definition_of(node).run
        assert function is not None
        bodies = {
            name: self.prepare(a.value, _results_passed_on(node))
            for name, a in node.attributes.items()
            if a.type == ir.AttributeType.GRAPH
        }
        call = replace(call, attributes=call.attributes | bodies)
        types = [dtype_of(value) if is_tensor(value) and is_used(value) else None for value in node.outputs]

        def step(inputs: Sequence[Any]) -> list[Any]:
            if DeviceArray in map(type, inputs):
                inputs = [v if passes_on(node, index) else to_host(v) for index, v in enumerate(inputs)]
            try:
                results = function(call, *inputs)
                results = results if isinstance(results, tuple) else (results,)
                return [_as_value(result, dtype) for result, dtype in zip(results, types)]
            except Error:
                raise
            # NumPy's complaints are about the inputs too.
            except (NodeError, ValueError, IndexError, OverflowError) as error:
                raise InputError(f"{call.label}: {error}") from None

        return step


def passes_on(node: ir.Node, position: int) -> bool:
    """Whether a host operator only hands this input to a body, so that it can stay on a device."""
    return position >= len(own_inputs(node)) or (node.op_type == "Loop" and position >= 2)


def _results_passed_on(node: ir.Node) -> Collection[int]:
    if node.op_type == "If":
        return [position for position, value in enumerate(node.outputs) if not value.is_graph_output()]
    return range(1, len(own_inputs(node)) - 1) if node.op_type == "Loop" else ()


def _as_value(result: Any, dtype: np.dtype | None) -> Any:
    """Kernels read through raw pointers, so a tensor must be just what its type says."""
    if dtype is None or type(result) is DeviceArray:
        return result
    if result is None:
        raise NodeError("a tensor is needed where an optional is empty")
    return np.require(result, dtype, ["C", "A", "E"])
