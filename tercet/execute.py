"""Runs a graph's regions in order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tercet.graph.nodes import constant_of
from tercet.plan.lowering import PlanCache
from tercet.provider import CompiledRegion, Region


class Executor:
    def __init__(
        self, inputs: Sequence[ir.Value], regions: Sequence[Region], outputs: Sequence[ir.Value]
    ) -> None:
        self._inputs, self._outputs = list(inputs), list(outputs)
        self.compiled = [(region, region.provider.compile(region)) for region in regions]
        last_reader = {value: region for region in regions for value in region.inputs}
        self._dead_after = {
            region: [v for v in region.inputs if last_reader[v] is region and not v.is_graph_output()]
            for region in regions
        }

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        values = dict(zip(self._inputs, arrays))
        for region, run in self.compiled:
            values.update(zip(region.outputs, run([values[value] for value in region.inputs])))
            for value in self._dead_after[region]:
                del values[value]
        results: list[Any] = []
        for position, value in enumerate(self._outputs):
            constant = constant_of(value)
            array = values[value] if constant is None else constant
            is_shared = constant is not None or value.producer() is None or value in self._outputs[:position]
            results.append(array.copy() if is_shared else array)
        return results

    def shortcut(self, arrays: Sequence[np.ndarray]) -> CompiledRegion:
        """The quickest way to run inputs of these shapes: the plan itself, if it is the whole graph."""
        if len(self.compiled) == 1:
            region, run = self.compiled[0]
            if (region.inputs, region.outputs) == (self._inputs, self._outputs):
                return (
                    run.plan_for(arrays) if isinstance(run, PlanCache) and not run.depends_on_values else run
                )
        return self
