"""IOBinding: inputs and outputs that are named once, and stay where the user wants them."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tercet import dlpack, registry
from tercet.errors import InputError
from tercet.execute import Executor
from tercet.memory import DeviceArray, DeviceMemory, Target, assign, moved, overlapping, to_host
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
        # The checked inputs and the wishes of the latest run, for as long as they are sure to hold.
        self._checked: tuple[list[Any], dict[int, Target]] | None = None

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
        self._checked = None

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
        self._results = self._checked = None

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()
        self._checked = None

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = self._checked = None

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
        executor, arrays, wishes = (
            (self._session._executor, *self._checked) if self._checked else self._check()
        )
        results = executor(arrays, wishes)
        pending = [
            (name, results[position], target)
            for (name, target), (position, wish) in zip(self._outputs.items(), wishes.items())
            if wish is None or results[position] is not wish
        ]
        for name, result, target in pending:
            _require_fit(name, result, target)
        delivered = {name: _deliver(result, target) for name, result, target in pending}
        self._results = list((self._outputs | delivered).values())

    def _check(self) -> tuple[Executor, list[Any], dict[int, Target]]:
        session, names, targets = self._session, list(self._outputs), list(self._outputs.values())
        executor, arrays = session._admit(self._inputs)
        # A host output is written after the run anyway, so only inputs on a device can be in the way.
        also_inputs = set()
        for first, second in overlapping([*targets, *(a for a in arrays if type(a) is DeviceArray)]):
            if second < len(targets):
                raise InputError(
                    f"outputs {names[first]!r} and {names[second]!r} are bound to memory that overlaps"
                )
            also_inputs.add(first)
        wishes = {
            position: self._wish(target, index in also_inputs)
            for index, (position, target) in enumerate(zip(session._positions(names), targets))
        }
        # A host array may have been converted, or may change its shape or type in place.
        given = (value._value if isinstance(value, OrtValue) else value for value in self._inputs.values())
        is_fixed = all(type(value) is DeviceArray for value in (*given, *arrays))
        if is_fixed and executor is session._executor:
            self._checked = arrays, wishes
        return executor, arrays, wishes

    def _wish(self, target: Target | np.ndarray, is_input: bool) -> Target:
        """Where a region may put this output. An array that is also an input must wait for the run to end."""
        if not isinstance(target, DeviceArray):
            return None if isinstance(target, np.ndarray) else target
        target = self._session._adopted(target)
        return target.memory if is_input or target.strides is not None else target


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
