"""IOBinding: inputs and outputs that are named once, and stay where the user wants them."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tercet import dlpack, registry
from tercet.errors import InputError
from tercet.memory import DeviceArray, DeviceMemory, Target, assign, moved, overlap, to_host
from tercet.values import OrtValue, describe, element_type_of, require_writable, shape_of, unwrapped

if TYPE_CHECKING:
    from tercet.session import InferenceSession


class IOBinding:
    """For `session.run_with_iobinding`. Bound arrays are read when the session runs, not when they are bound.

    One thread uses a binding at a time.
    """

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Target | np.ndarray] = {}
        self._results: list[Any] | None = None

    def _memory(self, device_type: str, device_id: int) -> DeviceMemory | None:
        own = self._session._memories.get((str(device_type).lower(), device_id))
        return own or registry.memory_named(device_type, device_id)

    def _array_at(
        self, memory: DeviceMemory | None, element_type: Any, shape: Any, address: int
    ) -> np.ndarray | DeviceArray:
        if element_type is None or shape is None:
            raise InputError("a buffer_ptr needs an element_type and a shape")
        dtype = element_type_of(element_type)
        shape = shape_of(shape, dtype)
        if not isinstance(address, numbers.Integral) or address < 0 or (address == 0 and 0 not in shape):
            raise InputError(f"buffer_ptr is {address!r}, which is not an address")
        return (memory.wrap if memory else dlpack.array_at)(int(address), shape, dtype)

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._session._require_input(name)
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        """Takes an OrtValue, or any array that has DLPack."""
        self.bind_cpu_input(
            name, ortvalue if isinstance(ortvalue, OrtValue) else OrtValue.from_dlpack(ortvalue)
        )

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """The caller keeps the row-major buffer alive for as long as it is bound."""
        array = self._array_at(self._memory(device_type, device_id), element_type, shape, buffer_ptr)
        self.bind_cpu_input(name, array)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without a buffer, each run makes a new value on that device."""
        memory = self._memory(device_type, device_id)
        is_new = buffer_ptr is None
        self._bind_output(name, memory if is_new else self._array_at(memory, element_type, shape, buffer_ptr))  # type: ignore[arg-type]

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        """Takes an OrtValue, or any array that has DLPack. Each run overwrites it."""
        array = unwrapped(ortvalue)
        if not isinstance(array, np.ndarray | DeviceArray):
            raise InputError(f"output {name!r} must be bound to a tensor, not a {type(array).__name__}")
        require_writable(array, f"the array for output {name!r}")
        self._bind_output(name, array)

    def _bind_output(self, name: str, target: Target | np.ndarray) -> None:
        self._session._positions([name])
        self._outputs[name] = target
        self._results = None

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = None

    def synchronize_inputs(self) -> None:
        """Waits for all work on the devices that hold inputs, whichever stream it is on."""
        _synchronize([unwrapped(value) for value in self._inputs.values()])

    def synchronize_outputs(self) -> None:
        _synchronize(self._results or list(self._outputs.values()))

    def _latest_results(self) -> list[Any]:
        if self._results is not None:
            return self._results
        for name, target in self._outputs.items():
            if not isinstance(target, np.ndarray | DeviceArray):
                raise InputError(f"output {name!r} has no value until run_with_iobinding has succeeded")
        return list(self._outputs.values())

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        return [OrtValue(value) for value in self._latest_results()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [v.copy() if isinstance(v, np.ndarray) else to_host(v) for v in self._latest_results()]

    def _run(self) -> None:
        if not self._outputs:
            raise InputError("no output is bound; call bind_output first")
        self._results = None
        for (first, a), (second, b) in itertools.combinations(self._buffers(), 2):
            if overlap(a, b):
                raise InputError(f"outputs {first!r} and {second!r} are bound to memory that overlaps")
        session = self._session
        executor, arrays = session._admit(self._inputs)
        positions = session._positions(list(self._outputs))
        hints = {
            position: self._hint(target, arrays)
            for position, target in zip(positions, self._outputs.values())
        }
        results = executor(arrays, hints)
        chosen = [(name, results[p], target) for p, (name, target) in zip(positions, self._outputs.items())]
        for name, result, target in chosen:
            _require_fit(name, result, target)
        self._results = [
            target if result is hints[position] and result is not None else _deliver(result, target)
            for position, (_, result, target) in zip(positions, chosen)
        ]

    def _buffers(self) -> list[tuple[str, Any]]:
        return [item for item in self._outputs.items() if isinstance(item[1], np.ndarray | DeviceArray)]

    def _hint(self, target: Target | np.ndarray, inputs: Sequence[Any]) -> Target:
        """Where a region may put this output. An array that is also an input must wait for the run to end."""
        if not isinstance(target, DeviceArray):
            return None if isinstance(target, np.ndarray) else target
        target = self._session._adopted(target)
        is_direct = target.strides is None and not any(overlap(target, array) for array in inputs)
        return target if is_direct else target.memory


def _require_fit(name: str, result: Any, target: Target | np.ndarray) -> None:
    if not isinstance(target, np.ndarray | DeviceArray):
        return
    is_tensor = isinstance(result, np.ndarray | DeviceArray)
    if not is_tensor or (result.dtype, result.shape) != (target.dtype, target.shape):
        found = describe(result) if is_tensor else "not a tensor"
        raise InputError(f"output {name!r} is {found}, and is bound to {describe(target)}")


def _deliver(result: Any, target: Target | np.ndarray) -> Any:
    if not isinstance(target, np.ndarray | DeviceArray):
        return moved(result, target)
    assign(target, result)
    return target


def _synchronize(values: Sequence[Any]) -> None:
    for memory in {v.memory.location: v.memory for v in values if isinstance(v, DeviceArray)}.values():
        memory.synchronize()
