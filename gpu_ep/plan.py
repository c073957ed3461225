"""A program as commands for a device, with every buffer given an address."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Mapping

import numpy as np

from gpu_ep.commands import command_for
from gpu_ep.devices.base import Command, Device, Span
from gpu_ep.residence import Residence
from gpu_ep.routines import with_routines
from gpu_ep.schedules import schedule
from gpu_ep.schedules.context import ALIGNMENT, STATUS_WORDS, Context
from gpu_ep.steps import LibraryCall, Memset, Step
from tercet import dtypes
from tercet.errors import InputError
from tercet.plan.arena import place
from tercet.plan.bind import Program
from tercet.primitives import bad_index
from tercet.tensor import Buffer, Tensor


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

    def place(
        self, elsewhere: Container[Buffer] = (), keep_inputs: bool = False
    ) -> tuple[dict[Buffer, int], int]:
        """Offsets in an arena, and its size. Inputs and outputs are there too, unless they are `elsewhere`."""
        first = _in_arena(tensor.buffer for tensor in self.inputs)
        last = _in_arena(tensor.buffer for tensor in (*self.outputs, self.status))
        steps = [first, *self.touched, last + first if keep_inputs else last]
        return place([[buffer for buffer in step if buffer not in elsewhere] for step in steps], ALIGNMENT)

    def check(self, status: np.ndarray) -> None:
        """Raises InputError if a kernel has reported a bad index."""
        for primitive, (failed, index) in zip(self.checked, status):
            if failed:
                raise InputError(bad_index(primitive, int(index)))


def _in_arena(buffers: Iterable[Buffer]) -> list[Buffer]:
    return [buffer for buffer in buffers if buffer.data is None and buffer.nbytes]


class PlacedPlan:
    """The commands that run a program in the arena at `base`, with some buffers at addresses `elsewhere`."""

    def __init__(
        self,
        program: ScheduledProgram,
        residence: Residence,
        offsets: Mapping[Buffer, int],
        base: int,
        elsewhere: Mapping[Buffer, int] | None = None,
    ) -> None:
        self._program, self._residence, self._device, self._base = program, residence, residence.device, base
        self._addresses = {buffer: base + offset for buffer, offset in offsets.items()} | dict(
            elsewhere or {}
        )
        self.commands: list[Command] = []
        defined = {tensor.buffer for tensor in program.inputs}
        for step, workspace, buffers in zip(program.steps, program.workspaces, program.touched):
            if forget := self._device.forgetter([self._span(b) for b in buffers if b not in defined]):
                self.commands.append(forget)
            defined.update(buffers)
            self.commands.append(self._command(step, workspace))

    def _span(self, buffer: Buffer) -> Span:
        if buffer.data is not None:
            return Span(self._residence.constant(buffer), buffer.nbytes)
        return Span(self._addresses[buffer] if buffer.nbytes else self._base, buffer.nbytes)

    def address(self, tensor: Tensor) -> int:
        return self._span(tensor.buffer).address + tensor.byte_offset

    def _command(self, step: Step, workspace: Buffer) -> Command:
        if not isinstance(step, LibraryCall):
            return command_for(step, self._device, self._span)
        addresses = (*map(self.address, step.tensors), self._span(workspace).address)
        return functools.partial(self._program.routines[step.descriptor].run, *addresses)

    def launch(self) -> None:
        for command in self.commands:
            command()

    def results(self) -> list[np.ndarray]:
        """Waits for the outputs, and copies them to the host one by one."""
        self._program.check(self._download(self._program.status))
        return [self._download(tensor) for tensor in self._program.outputs]

    def _download(self, tensor: Tensor) -> np.ndarray:
        array = np.empty(tensor.shape, tensor.dtype)
        if tensor.size:
            self._device.download(array, self.address(tensor))
        return array
