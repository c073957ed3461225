"""What a session keeps on a device."""

from __future__ import annotations

import weakref
from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np

from gpu_ep.devices.base import Allocation, OutOfMemoryError, PinnedAllocation
from gpu_ep.memory import CudaMemory
from tercet.plan.outputs import OutputMemory
from tercet.tensor import Buffer

if TYPE_CHECKING:
    from gpu_ep.replay import Plan, Route

# Moving the arena or the staging area costs every graph, so each grows by at least this factor.
GROWTH = 1.25


class Residence:
    """Plans take turns, under `lock`, in one arena and one pinned staging area, as large as the largest needs."""

    def __init__(self, memory: CudaMemory, use_graphs: bool = True) -> None:
        self.memory, self.device, self.lock = memory, memory.device, memory.lock
        self.use_graphs = use_graphs
        self.is_closed = False
        # Counts runs, to tell which routes have fallen out of use.
        self.clock = 0
        self.plans: weakref.WeakSet[Plan] = weakref.WeakSet()
        self.captured: weakref.WeakSet[Route] = weakref.WeakSet()
        # For large results on the host, by position.
        self.results: defaultdict[int, OutputMemory] = defaultdict(OutputMemory)
        self._arena: Allocation | None = None
        self._staging: PinnedAllocation | None = None
        self._constants: weakref.WeakKeyDictionary[Buffer, Allocation] = weakref.WeakKeyDictionary()
        # Outputs keep `memory` alive after the session has gone.
        weakref.finalize(self, memory.stop_pooling).atexit = False

    def arena(self, nbytes: int) -> int:
        if self._arena is None or self._arena.nbytes < nbytes:
            roomy = _grown(self._arena, nbytes)
            # The old arena goes first, so that the two never have to fit side by side.
            self._drop_arena()
            try:
                self._arena = self.memory.allocate(roomy)
            except OutOfMemoryError:
                self._arena = self.memory.allocate(nbytes)
        return self._arena.address

    def staging(self, nbytes: int) -> np.ndarray:
        if self._staging is None or self._staging.nbytes < nbytes:
            roomy = _grown(self._staging, nbytes)
            self._drop_staging()
            self._staging = PinnedAllocation(self.device, roomy)
        return self._staging.array

    def constant(self, buffer: Buffer) -> int:
        """The address of a constant, which stays on the device for as long as its buffer lives."""
        if buffer not in self._constants:
            assert buffer.data is not None
            allocation = self.memory.allocate(buffer.nbytes)
            self.device.upload(allocation.address, buffer.data)
            self._constants[buffer] = allocation
        return self._constants[buffer].address

    def _forget_routes(self) -> None:
        """Their commands and graphs hold addresses, and keep nothing alive."""
        self.memory.finish()
        for plan in self.plans:
            plan.routes.clear()

    def _drop_arena(self) -> None:
        self._forget_routes()
        self._arena = None

    def _drop_staging(self) -> None:
        self._forget_routes()
        self._staging = None

    def vacate(self) -> None:
        """Gives back everything. A later run puts back only what it needs itself."""
        self._drop_arena()
        self._drop_staging()
        self._constants.clear()
        self.results.clear()

    def close(self) -> None:
        with self.lock:
            self.is_closed = True
            self.vacate()
            self.memory.stop_pooling()


def _grown(old: Allocation | PinnedAllocation | None, nbytes: int) -> int:
    return max(nbytes, int(GROWTH * old.nbytes)) if old else nbytes
