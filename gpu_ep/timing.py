"""Times a session on the device alone: its inputs stay there, and nothing is copied to or from the host."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpu_ep.devices.base import Allocation, Command
from gpu_ep.memory import CudaMemory
from gpu_ep.plan import PlacedPlan
from gpu_ep.provider import CudaProvider
from gpu_ep.replay import Plan
from gpu_ep.residence import Residence
from tercet import InferenceSession
from tercet.errors import UnsupportedError
from tercet.plan.lowering import PlanCache


class ResidentRun:
    """A session's plan for these feeds, in memory of its own. Do not run the session at the same time.

    Successive runs take turns among `copies` of the inputs and the arena. With enough of them, a run finds
    none of its inputs in the L2 cache; `arena_bytes` is the size of one.
    """

    def __init__(self, session: InferenceSession, feeds: Mapping[str, Any], copies: int = 1) -> None:
        regions = session._executor.compiled
        if len(regions) != 1 or not isinstance(regions[0][0].provider, CudaProvider):
            raise UnsupportedError("only a model that runs as one CUDA region can be timed on the device")
        ((region, plans),) = regions
        arrays = dict(zip(session._executor.inputs, session._feeds.arrays(feeds)))
        inputs = [arrays[value] for value in region.inputs]
        assert isinstance(plans, PlanCache)
        plan = plans.plan_for(inputs)
        assert isinstance(plan, Plan)
        self.device, self.steps = plan.residence.device, plan.scheduled.steps
        self._names = [value.name or "" for value in region.outputs]
        offsets, self.arena_bytes = plan.scheduled.place(keep_inputs=True)
        self._arenas = [Allocation(self.device, self.arena_bytes) for _ in range(copies)]
        # Constants of its own too, because the session gives its own up when it is closed or short of memory.
        residence = Residence(CudaMemory(self.device))
        self._copies = [PlacedPlan(plan.scheduled, residence, offsets, a.address) for a in self._arenas]
        self._graphs: dict[int, Command] = {}
        for placed in self._copies:
            for tensor, array in zip(plan.scheduled.inputs, inputs):
                if array.size:
                    self.device.upload(placed.address(tensor), array)
            # Libraries load their kernels on first use, which a capture must not see.
            placed.launch()
        self.device.synchronize()

    def launch(self, runs: int = 1) -> None:
        """Queues this many runs, without waiting for them."""
        for turn in range(runs):
            self._copies[turn % len(self._copies)].launch()

    def time(self, runs: int = 1, graph: bool = True) -> float:
        """Milliseconds for each of `runs`, between two events. A graph leaves out Python's share."""
        if not graph:
            return self.device.time(lambda: self.launch(runs)) / runs
        if runs not in self._graphs:
            self._graphs[runs] = self.device.capture(lambda: self.launch(runs))
            # The first replay uploads the graph.
            self._graphs[runs]()
        return self.device.time(self._graphs[runs]) / runs

    def outputs(self) -> dict[str, np.ndarray]:
        """What the latest run on the first copy gave, by name."""
        return dict(zip(self._names, self._copies[0].results()))
