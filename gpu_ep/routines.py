"""Asks a device for the routines that steps call, and takes the next best form where a library declines."""

from collections.abc import Iterable, Iterator

from gpu_ep.descriptors import Descriptor
from gpu_ep.devices.base import Device, Routine
from gpu_ep.steps import LibraryCall, Step
from tercet.errors import ProviderError


def with_routines(steps: Iterable[Step], device: Device) -> tuple[list[Step], dict[Descriptor, Routine]]:
    """Steps that the device can run, and the routine for each of their library calls."""
    routines: dict[Descriptor, Routine] = {}
    declined: set[Descriptor] = set()

    def is_offered(call: LibraryCall) -> bool:
        if call.descriptor not in routines and not (call.otherwise and call.descriptor in declined):
            try:
                routines[call.descriptor] = device.routine(call.descriptor)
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

    return list(resolved(steps)), routines
