"""A program as commands for a device, with every buffer given an address."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpu_ep.compiler import compile_launch, pack_arguments
from gpu_ep.devices.base import Allocation, Command, Device, Span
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
        self.lock = threading.RLock()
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


class Plan:
    """Runs one program. Inputs and outputs pass through the arena, so every address in a command is fixed."""

    def __init__(self, program: Program, context: Context, residence: Residence, kept: Sequence[bool]) -> None:
        """`kept` says which outputs stay on the device."""
        self._residence, self._device, self._kept = residence, residence.device, kept
        self._inputs, self._outputs = program.inputs, program.outputs
        self.steps = [step for primitive in program.primitives for step in schedule(primitive, context)]
        self._checked = context.checked
        words = STATUS_WORDS * len(self._checked)
        self._status = Tensor(context.status_buffer, dtypes.INT64, (words,), (1,))
        if self._checked:
            self.steps.insert(0, Memset(self._status))
        with residence.lock:
            descriptors = {step.descriptor for step in self.steps if isinstance(step, LibraryCall)}
            self._routines = {descriptor: self._device.routine(descriptor) for descriptor in descriptors}
        self._workspaces = [self._workspace(step) for step in self.steps]
        self._touched = [
            [buffer for buffer in (*(t.buffer for t in step.tensors), workspace) if _is_placed(buffer)]
            for step, workspace in zip(self.steps, self._workspaces)
        ]
        # The commands hold the addresses of the arena that starts here.
        self._base: int | None = None
        self._commands: list[Command] = []
        self._place(self._inputs, ())

    def _workspace(self, step: Step) -> Buffer:
        return Buffer(self._routines[step.descriptor].workspace_bytes if isinstance(step, LibraryCall) else 0)

    def _place(self, inputs: Sequence[Tensor], preserved: Sequence[Tensor]) -> None:
        ends = (inputs, (*self._outputs, self._status, *preserved))
        first, last = ([t.buffer for t in tensors if _is_placed(t.buffer)] for tensors in ends)
        self._offsets, self.arena_bytes = place([first, *self._touched, last], ALIGNMENT)

    def _span(self, buffer: Buffer) -> Span:
        assert self._base is not None
        if buffer.data is not None:
            return Span(self._residence.constant(buffer), buffer.nbytes)
        return Span(self._base + self._offsets.get(buffer, 0), buffer.nbytes)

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
        return functools.partial(self._routines[step.descriptor].run, *addresses)

    def _settle(self, base: int) -> None:
        """Make the commands for an arena at `base`."""
        if base == self._base and self._commands:
            return
        self._base, self._commands = base, []
        commands = []
        defined = {tensor.buffer for tensor in self._inputs}
        for step, workspace, buffers in zip(self.steps, self._workspaces, self._touched):
            if forget := self._device.forgetter([self._span(b) for b in buffers if b not in defined]):
                commands.append(forget)
            defined.update(buffers)
            commands.append(self._command(step, workspace))
        self._commands = commands

    def _feed(self, inputs: Sequence[Any]) -> None:
        for tensor, value in zip(self._inputs, inputs):
            if isinstance(value, DeviceValue) and tensor.size:
                self._device.copy(self._address(tensor), value.memory.address, tensor.buffer.nbytes)
            elif tensor.size:
                self._device.upload(self._address(tensor), value)

    def _launch(self) -> None:
        for command in self._commands:
            command()

    def _fetch(self, tensor: Tensor, kept: bool = False) -> Any:
        if kept:
            value = DeviceValue(tensor.shape, Allocation(self._device, tensor.buffer.nbytes))
            if tensor.size:
                self._device.copy(value.memory.address, self._address(tensor), tensor.buffer.nbytes)
            return value
        array = np.empty(tensor.shape, tensor.dtype)
        if tensor.size:
            self._device.download(array, self._address(tensor))
        return array

    def _results(self) -> list[Any]:
        for primitive, (failed, index) in zip(self._checked, self._fetch(self._status).reshape(-1, STATUS_WORDS)):
            if failed:
                raise InputError(bad_index(primitive, int(index)))
        return [self._fetch(tensor, kept) for tensor, kept in zip(self._outputs, self._kept)]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        with self._residence.lock:
            self._settle(self._residence.arena(self.arena_bytes))
            self._feed(inputs)
            self._launch()
            return self._results()


def _is_placed(buffer: Buffer) -> bool:
    return buffer.data is None and buffer.nbytes > 0
