"""The CPU provider. It runs every operator that the core defines."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from cpu_ep.memory import Workspace, aligned_bytes
from cpu_ep.plan import Plan
from cpu_ep.schedules import Context, gemm, schedule
from cpu_ep.workers import WORKERS
from tercet import registry
from tercet.options import SessionOptions
from tercet.plan.bind import Program
from tercet.plan.lowering import LoweringProvider
from tercet.primitives import Map, Primitive, Product
from tercet.provider import CompiledRegion, Region
from tercet.tensor import Layout

_SMALL_COPY = 64


class CpuProvider(LoweringProvider):
    name = registry.CPU

    def __init__(self, options: Mapping[str, Any], session_options: SessionOptions) -> None:
        super().__init__(options, session_options)
        self.reject_unknown_options(["layout"], ignored=["use_arena", "arena_extend_strategy"])
        self._threads = session_options.threads

    def supports(self, node: ir.Node) -> str | None:
        return None

    def automatic_layout(self, node: ir.Node) -> Layout | None:
        # With channels last, a convolution's rows of inputs are contiguous.
        return "NHWC" if node.op_type in ("Conv", "ConvTranspose") else None

    def can_fuse(self, product: Product) -> bool:
        return gemm.can_fuse(product)

    def planner(self, region: Region) -> Callable[[Program], CompiledRegion]:
        context = Context(self._threads, self.evaluate)
        workspaces: list[Workspace] = []

        def plan(program: Program) -> Plan:
            steps = [(p, launch) for p in program.primitives for launch in schedule(p, context)]
            return Plan(steps, program.inputs, program.outputs, self._threads, workspaces)

        return plan

    def rest(self) -> None:
        """Leave the cores to another pool of threads."""
        WORKERS.rest()

    def evaluate(self, primitives: Sequence[Primitive]) -> None:
        """Run primitives that read only constants, now. What they write becomes constant."""
        written = {tensor.buffer for primitive in primitives for tensor in primitive.writes()}
        small_copies = [p for p in primitives if isinstance(p, Map) and p.is_copy and p.y.size <= _SMALL_COPY]
        if len(small_copies) == len(primitives):
            # Most shape arithmetic is Concat, for which a plan would cost far more than the work.
            for buffer in written:
                buffer.data = np.empty(buffer.nbytes, np.uint8)
            for copy in small_copies:
                copy.y.array()[...] = copy.operands[0].array()
            return
        context = Context(self._threads, self.evaluate)
        steps = [(p, launch) for p in primitives for launch in schedule(p, context)]
        for buffer in written:
            buffer.data = aligned_bytes(buffer.nbytes)
        Plan(steps, [], [], self._threads, [])([])
