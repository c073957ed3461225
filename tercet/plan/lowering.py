"""The part that the CPU and CUDA providers share: a region is bound once for each set of input shapes."""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, cast

import onnx_ir as ir

from tercet.options import GraphOptimizationLevel, SessionOptions
from tercet.plan.bind import Binder, Program
from tercet.plan.fuse import elide_copies, fuse
from tercet.plan.fuse_rows import fuse_rows
from tercet.primitives import Product
from tercet.provider import CompiledRegion, Provider, Region
from tercet.tensor import Layout

MAX_PLANS = 128


class LoweringProvider(Provider):
    """A provider that runs the core's primitives. It takes the option `layout`."""

    # Whether it has a schedule for `Rows`, and so wants chains of maps and reductions fused into them.
    fuses_rows: ClassVar[bool] = False

    def __init__(self, options: Mapping[str, Any], session_options: SessionOptions) -> None:
        super().__init__(options, session_options)
        self._layout = self.choice("layout", ("auto", "NCHW", "NHWC"))

    @abstractmethod
    def planner(self, region: Region) -> Callable[[Program], CompiledRegion]:
        """What turns each of this region's programs into a plan.

        It holds what the region's plans share, such as re-laid weights. The model's constants are the same
        `Buffer` objects in every program. Calls to it do not overlap; calls to the plans may.
        """

    def can_fuse(self, product: Product) -> bool:
        """Whether this product can be run with the epilogue that it has been given."""
        return False

    def fused(self, program: Program) -> Program:
        program = fuse(program, self.can_fuse)
        return fuse_rows(program) if self.fuses_rows else program

    def layout_for(self, node: ir.Node) -> Layout | None:
        return self.automatic_layout(node) if self._layout == "auto" else cast(Layout, self._layout)

    def automatic_layout(self, node: ir.Node) -> Layout | None:
        return None

    def compile(self, region: Region) -> CompiledRegion:
        binder, plan = Binder(region), self.planner(region)
        fusing = self.session_options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL

        def bind(inputs: Sequence[Any]) -> CompiledRegion:
            program = binder.bind(inputs)
            return plan(elide_copies(self.fused(program) if fusing else program))

        return binder.strings.wrap(PlanCache(region, bind))


class PlanCache:
    """Runs the plan for the inputs at hand, binding it first if it is not among the latest MAX_PLANS."""

    def __init__(self, region: Region, bind: Callable[[Sequence[Any]], CompiledRegion]) -> None:
        self._bind = bind
        self._deciding = [i for i, value in enumerate(region.inputs) if value in region.deciding_inputs]
        self._plans: dict[Hashable, CompiledRegion] = {}
        self._lock = threading.Lock()

    @property
    def depends_on_values(self) -> bool:
        return bool(self._deciding)

    def plan_for(self, inputs: Sequence[Any]) -> CompiledRegion:
        key = (*[value.shape for value in inputs], *[inputs[i].tobytes() for i in self._deciding])
        if plan := self._plans.get(key):
            return plan
        with self._lock:
            if key not in self._plans:
                self._plans[key] = self._bind(inputs)
            if len(self._plans) > MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            return self._plans[key]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        return self.plan_for(inputs)(inputs)
