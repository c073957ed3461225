"""Asks a device for the routines that steps call, and takes the next best form where a library declines."""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np

from gpu_ep.descriptors import Convolution, Descriptor, Epilogue, FlashAttention, NoSuchEngine
from gpu_ep.devices.base import Allocation, Device, Routine
from gpu_ep.steps import LibraryCall, Step
from tercet.errors import ProviderError

TIMED_RUNS = 3
# Far more than cuDNN lists. It ends a search on a device that has begun to fail.
MAX_ENGINES = 1024
# The position of the bias among the operands of a call with an epilogue.
BIAS = 2


def with_routines(steps: Iterable[Step], device: Device) -> tuple[list[Step], dict[Descriptor, Routine]]:
    """Steps that the device can run, and the routine for each of their library calls."""
    routines: dict[Descriptor, Routine] = {}
    declined: set[Descriptor] = set()

    def is_offered(call: LibraryCall) -> bool:
        if call.descriptor not in routines and not (call.otherwise and call.descriptor in declined):
            try:
                routines[call.descriptor] = _routine(call, device)
            except ProviderError:
                if call.otherwise is None:
                    raise
                declined.add(call.descriptor)
        return call.descriptor in routines

    def resolved(steps: Iterable[Step]) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, LibraryCall) and not is_offered(step) and step.otherwise:
                yield from resolved(step.otherwise())
            else:
                yield step
                yield from step.afterwards if isinstance(step, LibraryCall) else ()

    return list(resolved(steps)), routines


def _routine(call: LibraryCall, device: Device) -> Routine:
    descriptor = call.descriptor
    routine = device.routine(descriptor)
    epilogue = None if isinstance(descriptor, FlashAttention) else descriptor.epilogue
    if isinstance(descriptor, Convolution) and descriptor.search == "EXHAUSTIVE":
        routine = _fastest(descriptor, _Trial(call, device), device) or routine
    if epilogue and epilogue.activation and not _Trial(call, device).keeps_special_values(routine, epilogue):
        raise ProviderError(f"the library's activation changes a NaN or an infinity in {descriptor}")
    return routine


class _Trial:
    """Runs routines for a call on zeros, in memory of its own."""

    def __init__(self, call: LibraryCall, device: Device) -> None:
        self._call, self._device = call, device
        self._zeros = Allocation(device, max(operand.buffer.nbytes for operand in call.operands))
        device.memset(self._zeros.address, 0, self._zeros.nbytes)
        self._y = Allocation(device, call.y.buffer.nbytes)

    def _addresses(self, workspace: Allocation) -> list[int]:
        operands = [self._zeros.address + operand.byte_offset for operand in self._call.operands]
        return [*operands, self._y.address + self._call.y.byte_offset, workspace.address]

    def milliseconds(self, routine: Routine) -> float:
        workspace = Allocation(self._device, routine.workspace_bytes)
        addresses = self._addresses(workspace)
        return min(self._device.time(lambda: routine.run(*addresses)) for _ in range(TIMED_RUNS))

    def keeps_special_values(self, routine: Routine, epilogue: Epilogue) -> bool:
        """Neither library promises what its activations do with these, and it may differ between engines."""
        bias, specials = self._call.operands[BIAS], np.array([np.nan, np.inf, -np.inf], np.float32)
        workspace = Allocation(self._device, routine.workspace_bytes)
        biases, addresses = Allocation(self._device, bias.buffer.nbytes), self._addresses(workspace)
        addresses[BIAS] = biases.address
        step = self._call.y.strides[1] if isinstance(self._call.descriptor, Convolution) else 1
        results = np.empty((len(specials), 1), bias.dtype)
        for number, result in enumerate(results):
            # Each goes to a channel of its own, so one run does unless there are too few.
            if (channel := number % bias.size) == 0:
                self._device.upload(
                    biases.address, np.resize(specials[number:], bias.size).astype(bias.dtype)
                )
                routine.run(*addresses)
            self._device.download(result, addresses[-2] + channel * step * bias.dtype.itemsize)
        with np.errstate(over="ignore"):
            expected = epilogue.activated(specials).astype(bias.dtype)
        return np.allclose(results[:, 0].astype(float), expected.astype(float), equal_nan=True)


def _fastest(descriptor: Convolution, trial: _Trial, device: Device) -> Routine | None:
    """Times every engine that cuDNN lists, but for those that are barred or do not fit in memory."""
    best, least = None, np.inf
    for engine in range(MAX_ENGINES):
        try:
            routine = device.routine(descriptor._replace(engine=engine))
        except NoSuchEngine:
            break
        except ProviderError:
            continue
        with contextlib.suppress(ProviderError):
            if (milliseconds := trial.milliseconds(routine)) < least:
                best, least = routine, milliseconds
    return best
