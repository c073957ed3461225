"""Runs a graph's regions in order."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from tercet.graph.nodes import constant_of, dtype_of
from tercet.host import HostProvider, passes_on
from tercet.memory import DeviceArray, DeviceMemory, Target, to_host
from tercet.plan.lowering import PlanCache
from tercet.provider import CompiledRegion, Region


class _Stage(NamedTuple):
    region: Region
    run: CompiledRegion
    # Where each output goes, unless the user says otherwise.
    kept: list[Target]
    # The inputs that no later region reads.
    dead: list[ir.Value]


class Executor:
    def __init__(
        self, graph: ir.Graph, regions: Sequence[Region], is_body: bool, passed_on: Collection[int]
    ) -> None:
        """`passed_on` are the positions of a body's outputs that may stay on a device."""
        # Those to wait for at the end of a call. A body leaves that to the graph around it.
        self.memories: list[DeviceMemory] = []
        self.inputs = list(graph.inputs) if is_body else [v for v in graph.inputs if not v.is_initializer()]
        self._outputs = outputs = list(graph.outputs)
        self._constants = {value: constant_of(value) for value in outputs if value.const_value is not None}
        self.compiled = [(region, region.provider.compile(region)) for region in regions]
        last_reader = {value: region for region in regions for value in region.inputs}
        self._to_read = [position for position in range(len(outputs)) if position not in passed_on]
        on_host = {outputs[position] for position in self._to_read}
        readers = {node: region for region in regions for node in region.nodes}
        self._stages = [
            _Stage(
                region,
                run,
                [None if v in on_host else _resting_place(v, region, readers) for v in region.outputs],
                [v for v in region.inputs if last_reader[v] is region and not v.is_graph_output()],
            )
            for region, run in self.compiled
        ]
        self._positions = {value: outputs.index(value) for value in outputs}
        # Users get values that nothing else refers to. Host operators pass theirs on as they are.
        fresh = {
            v for region in regions if not isinstance(region.provider, HostProvider) for v in region.outputs
        }
        self._to_copy = [
            i for i, v in enumerate(outputs) if not is_body and (v not in fresh or v in outputs[:i])
        ]
        # Each output's type and what is known of its shape, for a loop that runs no iteration.
        declared = graph.meta.get("declared_shapes", ())
        shapes = [hint if value.shape is None else value.shape for value, hint in zip(outputs, declared)]
        self.output_hints = [
            (tuple(max(d, 0) if isinstance(d, int) else 0 for d in shape or ()), dtype_of(value))
            for value, shape in zip(outputs, shapes)
        ]

    def __call__(self, arrays: Sequence[Any], targets: Mapping[int, Target] | None = None) -> list[Any]:
        """`targets` are wishes, by position, and outputs without one may then be anywhere."""
        try:
            return self._run(arrays, targets)
        finally:
            for memory in self.memories:
                memory.finish()

    def _run(self, arrays: Sequence[Any], targets: Mapping[int, Target] | None) -> list[Any]:
        values = dict(zip(self.inputs, arrays))
        values.update(self._constants)
        for region, run, kept, dead in self._stages:
            inputs = [values[value] for value in region.inputs]
            if DeviceArray in map(type, inputs) and not isinstance(region.provider, HostProvider):
                inputs = [_readable(array, value, region) for array, value in zip(inputs, region.inputs)]
            if region.provider.memory is None:
                outputs = run(inputs)
            else:
                plan: Any = run.plan_for(inputs) if isinstance(run, PlanCache) else run
                outputs = plan(inputs, kept if targets is None else self._wishes(region, kept, targets))
            values.update(zip(region.outputs, outputs))
            for value in dead:
                del values[value]
        results = [values[value] for value in self._outputs]
        copied = self._to_copy
        if targets is None and DeviceArray in map(type, results):
            copied = [position for position in copied if type(results[position]) is not DeviceArray]
            for position in self._to_read:
                results[position] = to_host(results[position])
        for position in copied:
            results[position] = _copy(results[position])
        return results

    def _wishes(self, region: Region, kept: list[Target], targets: Mapping[int, Target]) -> list[Target]:
        memory, wishes = region.provider.memory, list(kept)
        for index, value in enumerate(region.outputs):
            if value in self._positions:
                # An output that nobody asked for need not travel.
                wish = targets.get(self._positions[value], memory)
                is_here = (wish.memory if isinstance(wish, DeviceArray) else wish) is memory
                wishes[index] = wish if is_here else None
        return wishes

    def shortcut(self, arrays: Sequence[Any]) -> CompiledRegion:
        """The quickest way to run inputs of these shapes: the plan itself, if it is the whole graph."""
        if len(self.compiled) == 1 and not self._to_copy:
            region, run = self.compiled[0]
            if (region.inputs, region.outputs) == (self.inputs, self._outputs):
                is_fixed = isinstance(run, PlanCache) and not run.depends_on_values
                return run.plan_for(arrays) if is_fixed else run  # type: ignore[attr-defined]
        return self


def _resting_place(value: ir.Value, region: Region, region_of: Mapping[ir.Node, Region]) -> Target:
    """The memory of the provider that makes a value, unless a reader needs it on the host."""
    for node, position in value.uses():
        reader = region_of.get(node, region)
        if isinstance(reader.provider, HostProvider) and passes_on(node, position):
            continue
        if reader.provider is not region.provider or value in reader.deciding_inputs:
            return None
    return region.provider.memory


def _readable(array: Any, value: ir.Value, region: Region) -> Any:
    """The array where this region can read it."""
    if type(array) is not DeviceArray:
        return array
    if array.memory is not region.provider.memory or value in region.deciding_inputs:
        return to_host(array)
    return array if array.strides is None else array.copy()


def _copy(value: Any) -> Any:
    if isinstance(value, list):
        return [_copy(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray | DeviceArray | dict) else value
