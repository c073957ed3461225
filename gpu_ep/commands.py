"""Turns a step into a call on a device, once its buffers have addresses."""

import functools
from collections.abc import Callable

from gpu_ep.compiler import compile_launch, pack_arguments
from gpu_ep.devices.base import Command, Device, Span
from gpu_ep.steps import Launch, Memset
from tercet.tensor import Buffer, Tensor


def command_for(step: Launch | Memset, device: Device, span_of: Callable[[Buffer], Span]) -> Command:
    def address_of(tensor: Tensor) -> int:
        return span_of(tensor.buffer).address + tensor.byte_offset

    if isinstance(step, Memset):
        nbytes = step.y.size * step.y.dtype.itemsize
        return functools.partial(device.memset, address_of(step.y), step.byte, nbytes)
    arguments, spans = pack_arguments(step, address_of), [span_of(tensor.buffer) for tensor in step.tensors]
    return device.launcher(compile_launch(step), step.grid, step.block, arguments, spans)
