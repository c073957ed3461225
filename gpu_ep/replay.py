"""Runs a plan on the values of a call: launch by launch the first time, and then as one CUDA graph."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gpu_ep.devices.base import Command, OutOfMemoryError
from gpu_ep.plan import PlacedPlan, ScheduledProgram
from gpu_ep.residence import Residence
from gpu_ep.schedules.context import ALIGNMENT, Context
from tercet.errors import Error, ProviderError, ProviderWarning
from tercet.memory import DeviceArray, Target
from tercet.plan.bind import Program
from tercet.tensor import Tensor

# For each plan, and for each session.
MAX_ROUTES, MAX_GRAPHS = 8, 256
# A route or a graph makes way for a new one only after this many runs without use. Making way at once would
# rebuild one on every call of a workload that cycles through too many.
STALE_RUNS = 1024
# Another thread can spoil a capture, so one failure does not settle it.
CAPTURE_ATTEMPTS = 3
# Pinned memory cannot be paged out. Values that do not fit are copied from where they are.
MAX_STAGING_BYTES = 256 << 20
# A new array this large comes from the operating system, a page fault at a time.
_REUSE_RESULTS_FROM_BYTES = 128 << 10

# For each input and then each output: the address at which kernels use it, or one of these.
Places = tuple[int, ...]
ON_HOST, COPIED = -1, -2


class Route:
    """A plan's work for one set of places. A value on the host or `COPIED` has a stand-in in the arena."""

    def __init__(self, program: ScheduledProgram, residence: Residence, places: Places) -> None:
        self.last_run = 0
        self._program, self._residence, self._device = program, residence, residence.device
        self._graph: Command | None = None
        self._attempts_left = CAPTURE_ATTEMPTS if residence.use_graphs else 0
        tensors, first_output = [*program.inputs, *program.outputs], len(program.inputs)
        direct = {tensor.buffer: place for tensor, place in zip(tensors, places) if place >= 0}
        offsets, arena_bytes = program.place(direct)
        hosted = [tensor for tensor, place in zip(tensors, places) if place == ON_HOST]
        staged = _stage([program.status, *hosted], residence)
        placed = PlacedPlan(program, residence, offsets, residence.arena(arena_bytes), direct)

        self._host_reads = bool(program.checked) or ON_HOST in places[first_output:]
        self._status = staged[program.status] if program.checked else None
        self._staged_inputs = [(i, staged[t]) for i, t in enumerate(program.inputs) if t in staged]
        self._staged_outputs = [(i, staged[t]) for i, t in enumerate(program.outputs) if t in staged]
        # These have other addresses on each call, so a graph cannot hold their copies.
        loose = [
            (i, placed.address(tensor))
            for i, (tensor, place) in enumerate(zip(tensors, places))
            if place < 0 and tensor.size and tensor not in staged
        ]
        self._loose_inputs = [(i, address) for i, address in loose if i < first_output]
        self._loose_outputs = [(i - first_output, address) for i, address in loose if i >= first_output]
        self._commands: list[Command] = [
            functools.partial(self._device.upload_pinned, placed.address(tensor), staged[tensor])
            for tensor in program.inputs
            if tensor in staged and tensor.size
        ]
        self._commands += placed.commands
        self._commands += [
            functools.partial(self._device.download_pinned, staged[tensor], placed.address(tensor))
            for tensor in (*program.outputs, program.status)
            if tensor in staged and tensor.size
        ]

    def _launch(self) -> None:
        for command in self._commands:
            command()

    def _capture(self) -> None:
        residence = self._residence
        if len(residence.captured) >= MAX_GRAPHS:
            stalest = _least_recent(residence.captured)
            if residence.clock - stalest.last_run < STALE_RUNS:
                return
            stalest._graph = None
            residence.captured.discard(stalest)
        try:
            self._graph = self._device.capture(self._launch)
            residence.captured.add(self)
        except ProviderError as error:
            self._attempts_left -= 1
            if not self._attempts_left:
                message = f"a CUDA graph cannot be captured, so kernels are launched one by one: {error}"
                warnings.warn(message, ProviderWarning, stacklevel=1)

    def run(self, inputs: Sequence[Any], outputs: list[Any]) -> list[Any]:
        """Fills in the outputs that are None with host arrays."""
        device, residence, memory = self._device, self._residence, self._residence.memory
        # The first run is never captured: libraries load their kernels during it.
        if self._graph is None and self.last_run and self._attempts_left and self._commands:
            self._capture()
        self.last_run = residence.clock = residence.clock + 1
        if self._staged_inputs:
            # An earlier region's inputs may still be on their way from there.
            memory.finish()
        for position, staged in self._staged_inputs:
            staged[...] = inputs[position]
        memory.is_busy = True
        for position, address in self._loose_inputs:
            if type(value := inputs[position]) is DeviceArray:
                device.copy(address, value.address, value.nbytes)
            else:
                device.upload(address, value)
        (self._graph or self._launch)()
        for position, address in self._loose_outputs:
            if (value := outputs[position]) is not None:
                device.copy(value.address, address, value.nbytes)
            else:
                tensor = self._program.outputs[position]
                outputs[position] = np.empty(tensor.shape, tensor.dtype)
                device.download(outputs[position], address)
        if self._host_reads:
            memory.finish()
        if self._status is not None and self._status.any():
            self._program.check(self._status)
        for position, staged in self._staged_outputs:
            if staged.nbytes < _REUSE_RESULTS_FROM_BYTES:
                outputs[position] = staged.copy()
            else:
                outputs[position] = residence.results[position].array(
                    staged.shape, staged.dtype, staged.nbytes
                )
                outputs[position][...] = staged
        return outputs


def _stage(tensors: Iterable[Tensor], residence: Residence) -> dict[Tensor, np.ndarray]:
    """A pinned array for each tensor that fits, the smallest first."""
    offsets, size = {}, 0
    for tensor in sorted(tensors, key=lambda tensor: tensor.buffer.nbytes):
        if size + tensor.buffer.nbytes <= MAX_STAGING_BYTES:
            offsets[tensor] = size
            size += -(-tensor.buffer.nbytes // ALIGNMENT) * ALIGNMENT
    area = residence.staging(size)
    return {
        tensor: area[offset : offset + tensor.buffer.nbytes].view(tensor.dtype).reshape(tensor.shape)
        for tensor, offset in offsets.items()
    }


def _least_recent(routes: Iterable[Route]) -> Route:
    return min(routes, key=lambda route: route.last_run)


def _place_of(value: Any) -> int:
    if type(value) is not DeviceArray:
        return ON_HOST
    # Schedules count on every buffer being as aligned as an allocation.
    return COPIED if value.address % ALIGNMENT or 0 in value.shape else value.address


class Plan:
    """Runs a program in its session's residence, and waits for the device only if the host needs a result."""

    def __init__(self, program: Program, context: Context, residence: Residence) -> None:
        self.residence = residence
        self.routes: dict[Places, Route] = {}
        self._all_on_host = (ON_HOST,) * (len(program.inputs) + len(program.outputs))
        with residence.lock:
            self.scheduled = ScheduledProgram(program, context, residence.device)
            residence.plans.add(self)

    def __call__(self, inputs: Sequence[Any], targets: Sequence[Target] | None = None) -> list[Any]:
        """Without `targets`, the inputs and outputs are all on the host."""
        residence = self.residence
        with residence.lock:
            if residence.is_closed:
                raise Error("this session has been closed")
            try:
                route, outputs = self._prepare(inputs, targets)
            except OutOfMemoryError:
                route = None
            if route is None:
                # Other shapes may have left an arena or constants that these inputs do not need.
                residence.vacate()
                route, outputs = self._prepare(inputs, targets)
            if targets is not None or residence.memory.user_stream is not None:
                residence.memory.follow_users([v for v in (*inputs, *outputs) if type(v) is DeviceArray])
            return route.run(inputs, outputs)

    def _prepare(self, inputs: Sequence[Any], targets: Sequence[Target] | None) -> tuple[Route, list[Any]]:
        tensors = self.scheduled.outputs
        if targets is None:
            outputs: list[Any] = [None] * len(tensors)
            places = self._all_on_host
        else:
            outputs = [target and self._output(tensor, target) for tensor, target in zip(tensors, targets)]
            places = (*map(_place_of, inputs), *map(_place_of, outputs))
        return self.routes.get(places) or self._new_route(places), outputs

    def _output(self, tensor: Tensor, target: Target) -> DeviceArray:
        if type(target) is DeviceArray and (target.shape, target.dtype) == (tensor.shape, tensor.dtype):
            return target
        return self.residence.memory.empty(tensor.shape, tensor.dtype)

    def _new_route(self, places: Places) -> Route:
        if len(self.routes) >= MAX_ROUTES:
            stalest = _least_recent(self.routes.values())
            if self.residence.clock - stalest.last_run < STALE_RUNS:
                # The addresses keep changing. Copying through the arena lets one graph serve them all.
                places = tuple(COPIED if place >= 0 else place for place in places)
                if places in self.routes:
                    return self.routes[places]
            self.routes = {key: route for key, route in self.routes.items() if route is not stalest}
        route = self.routes[places] = Route(self.scheduled, self.residence, places)
        return route
