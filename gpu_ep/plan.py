"""A program as commands for a device, with every buffer given an address."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpu_ep.compiler import compile_launch, pack_arguments
from gpu_ep.devices.base import Allocation, Command, Device, Span
from gpu_ep.routines import with_routines
from gpu_ep.schedules import schedule
from gpu_ep.schedules.context import ALIGNMENT, STATUS_WORDS, Context
from gpu_ep.steps import Launch, LibraryCall, Memset, Step
from tercet import dtypes
from tercet.errors import InputError
from tercet.plan.arena import place
from tercet.plan.bind import Program
from tercet.primitives import bad_index
from tercet.tensor import Buffer, Tensor


@dataclass(frozen=True)
class DeviceValue:
    """A row-major value that stays on the device between two regions."""

    shape: tuple[int, ...]
    memory: Allocation


class Residence:
    """A session's place on a device. Its plans take turns in one arena, as large as the largest needs."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.lock = threading.Lock()
        self._arena: Allocation | None = None
        self._constants: WeakKeyDictionary[Buffer, Allocation] = WeakKeyDictionary()

    def arena(self, nbytes: int) -> int:
        if self._arena is None or self._arena.nbytes < nbytes:
            # The old arena goes first, so that the two never have to fit side by side.
            self._arena = None
            self._arena = Allocation(self.device, nbytes)
        return self._arena.address

    def constant(self, buffer: Buffer) -> int:
        """The address of a constant, which stays on the device for as long as its buffer lives."""
        if buffer not in self._constants:
            assert buffer.data is not None
            memory = Allocation(self.device, buffer.nbytes)
            self.device.upload(memory.address, buffer.data)
            self._constants[buffer] = memory
        return self._constants[buffer].address


class ScheduledProgram:
    """A program as steps, with the library routines that they call and the buffers that they touch."""

    def __init__(self, program: Program, context: Context, device: Device) -> None:
        self.inputs, self.outputs = program.inputs, program.outputs
        steps = [step for primitive in program.primitives for step in schedule(primitive, context)]
        self.steps, self.routines = with_routines(steps, device)
        self.checked = context.checked
        self.status = Tensor(
            context.status_buffer, dtypes.INT64, (len(self.checked), STATUS_WORDS), (STATUS_WORDS, 1)
        )
        if self.checked:
            self.steps.insert(0, Memset(self.status))
        self.workspaces = [
            Buffer(self.routines[step.descriptor].workspace_bytes if isinstance(step, LibraryCall) else 0)
            for step in self.steps
        ]
        self.touched = [
            _in_arena([*(tensor.buffer for tensor in step.tensors), workspace])
            for step, workspace in zip(self.steps, self.workspaces)
        ]

    def place(self, keep_inputs: bool = False) -> tuple[dict[Buffer, int], int]:
        """Offsets in an arena, and its size. Inputs and outputs are there too, so no address ever changes."""
        first = _in_arena(tensor.buffer for tensor in self.inputs)
        last = _in_arena(tensor.buffer for tensor in (*self.outputs, self.status))
        return place([first, *self.touched, last + first if keep_inputs else last], ALIGNMENT)


def _in_arena(buffers: Iterable[Buffer]) -> list[Buffer]:
    return [buffer for buffer in buffers if buffer.data is None and buffer.nbytes]


class PlacedPlan:
    """The commands that run a program in the arena at `base`."""

    def __init__(
        self, program: ScheduledProgram, residence: Residence, offsets: dict[Buffer, int], base: int
    ) -> None:
        self.base = base
        self._program, self._residence, self._device, self._offsets = (
            program,
            residence,
            residence.device,
            offsets,
        )
        self._commands: list[Command] = []
        defined = {tensor.buffer for tensor in program.inputs}
        for step, workspace, buffers in zip(program.steps, program.workspaces, program.touched):
            if forget := self._device.forgetter([self._span(b) for b in buffers if b not in defined]):
                self._commands.append(forget)
            defined.update(buffers)
            self._commands.append(self._command(step, workspace))

    def _span(self, buffer: Buffer) -> Span:
        if buffer.data is not None:
            return Span(self._residence.constant(buffer), buffer.nbytes)
        return Span(self.base + (self._offsets[buffer] if buffer.nbytes else 0), buffer.nbytes)

    def _address(self, tensor: Tensor) -> int:
        return self._span(tensor.buffer).address + tensor.byte_offset

    def _command(self, step: Step, workspace: Buffer) -> Command:
        if isinstance(step, Launch):
            arguments = pack_arguments(step, self._address)
            spans = [self._span(tensor.buffer) for tensor in step.tensors]
            return self._device.launcher(compile_launch(step), step.grid, step.block, arguments, spans)
        if isinstance(step, Memset):
            nbytes = step.y.size * step.y.dtype.itemsize
            return functools.partial(self._device.memset, self._address(step.y), step.byte, nbytes)
        addresses = (*map(self._address, step.tensors), self._span(workspace).address)
        return functools.partial(self._program.routines[step.descriptor].run, *addresses)

    def feed(self, inputs: Sequence[Any]) -> None:
        for tensor, value in zip(self._program.inputs, inputs):
            if isinstance(value, DeviceValue) and tensor.size:
                self._device.copy(self._address(tensor), value.memory.address, tensor.buffer.nbytes)
            elif tensor.size:
                self._device.upload(self._address(tensor), value)

    def launch(self) -> None:
        for command in self._commands:
            command()

    def results(self, kept: Sequence[bool]) -> list[Any]:
        """The outputs, left on the device where `kept` says so. Raises InputError if an index was bad."""
        program = self._program
        for primitive, (failed, index) in zip(program.checked, self._download(program.status)):
            if failed:
                raise InputError(bad_index(primitive, int(index)))
        return [
            (self._keep if keep else self._download)(tensor) for tensor, keep in zip(program.outputs, kept)
        ]

    def _download(self, tensor: Tensor) -> np.ndarray:
        array = np.empty(tensor.shape, tensor.dtype)
        if tensor.size:
            self._device.download(array, self._address(tensor))
        return array

    def _keep(self, tensor: Tensor) -> DeviceValue:
        memory = Allocation(self._device, tensor.buffer.nbytes)
        if tensor.size:
            self._device.copy(memory.address, self._address(tensor), memory.nbytes)
        return DeviceValue(tensor.shape, memory)


class Plan:
    """Runs a program in its session's arena. `kept` says which outputs stay on the device."""

    def __init__(
        self, program: Program, context: Context, residence: Residence, kept: Sequence[bool]
    ) -> None:
        self.residence, self._kept = residence, kept
        with residence.lock:
            self.scheduled = ScheduledProgram(program, context, residence.device)
        self._offsets, self._arena_bytes = self.scheduled.place()
        self._placed: PlacedPlan | None = None

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        with self.residence.lock:
            base = self.residence.arena(self._arena_bytes)
            if self._placed is None or self._placed.base != base:
                self._placed = PlacedPlan(self.scheduled, self.residence, self._offsets, base)
            self._placed.feed(inputs)
            self._placed.launch()
            return self._placed.results(self._kept)
