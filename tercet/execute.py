"""Runs a graph's regions in order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tercet.graph.nodes import constant_of, dtype_of
from tercet.host import HostProvider
from tercet.plan.lowering import PlanCache
from tercet.provider import CompiledRegion, Region


class Executor:
    def __init__(self, graph: ir.Graph, regions: Sequence[Region], is_body: bool) -> None:
        self.inputs = list(graph.inputs) if is_body else [v for v in graph.inputs if not v.is_initializer()]
        self._outputs = outputs = list(graph.outputs)
        self._constants = {value: constant_of(value) for value in outputs if value.const_value is not None}
        self.compiled = [(region, region.provider.compile(region)) for region in regions]
        last_reader = {value: region for region in regions for value in region.inputs}
        self._dead_after = {
            region: [v for v in region.inputs if last_reader[v] is region and not v.is_graph_output()]
            for region in regions
        }
        # Users get values that nothing else refers to. Host operators pass theirs on as they are.
        fresh = {
            v for region in regions if not isinstance(region.provider, HostProvider) for v in region.outputs
        }
        self._to_copy = [
            i for i, v in enumerate(outputs) if not is_body and (v not in fresh or v in outputs[:i])
        ]
        # Each output's type and what is known of its shape, for a loop that runs no iteration.
        self.output_hints = [
            (tuple(d if isinstance(d, int) else 0 for d in value.shape or ()), dtype_of(value))
            for value in outputs
        ]

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        values = dict(zip(self.inputs, arrays))
        values.update(self._constants)
        for region, run in self.compiled:
            values.update(zip(region.outputs, run([values[value] for value in region.inputs])))
            for value in self._dead_after[region]:
                del values[value]
        results = [values[value] for value in self._outputs]
        for position in self._to_copy:
            results[position] = _copy(results[position])
        return results

    def shortcut(self, arrays: Sequence[Any]) -> CompiledRegion:
        """The quickest way to run inputs of these shapes: the plan itself, if it is the whole graph."""
        if len(self.compiled) == 1 and not self._to_copy:
            region, run = self.compiled[0]
            if (region.inputs, region.outputs) == (self.inputs, self._outputs):
                is_fixed = isinstance(run, PlanCache) and not run.depends_on_values
                return run.plan_for(arrays) if is_fixed else run  # type: ignore[attr-defined]
        return self


def _copy(value: Any) -> Any:
    if isinstance(value, list):
        return [_copy(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray | dict) else value
