"""A compiled OpenVINO model that several threads can call. It reads and writes the caller's arrays in place."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ov_ep import runtime
from ov_ep.options import Target
from ov_ep.translate import shareable
from tercet.memory import DeviceArray
from tercet.plan.outputs import OutputMemory
from tercet.tensor import Shape

# The allocator keeps smaller blocks by itself.
_MIN_RECYCLED_BYTES = 1 << 16


class Output(NamedTuple):
    # None where it depends on the data.
    shape: Shape | None
    dtype: np.dtype
    nbytes: int

    @staticmethod
    def of(shape: Shape | None, dtype: np.dtype) -> "Output":
        return Output(shape, dtype, math.prod(shape or ()) * dtype.itemsize)


def _sign_weights(model: Any) -> None:
    """OpenVINO 2025.4's cache takes models that differ only in their weights for one. It does go by names."""
    digest = hashlib.sha256()
    for operation in model.get_ordered_ops():
        if operation.get_type_name() == "Constant":
            digest.update(operation.data.reshape(-1).view(np.uint8))
    model.output(0).get_tensor().add_names({digest.hexdigest()})


class Executable:
    def __init__(self, model: Any, target: Target) -> None:
        if target.is_cached:
            _sign_weights(model)
        self._compiled = runtime.core().compile_model(model, target.devices.name, target.properties)
        self._tensor = runtime.openvino().Tensor
        # A request serves one call at a time. There are as many as calls have ever overlapped.
        self._idle: list[tuple[Any, list[OutputMemory]]] = []
        # It refuses an output array of another shape than a static one.
        self._is_static = all(port.get_partial_shape().is_static for port in self._compiled.outputs)
        self._writes_in_place = self._ports_are_apart()
        self.last_used = 0

    def _ports_are_apart(self) -> bool:
        """Where an output is an input or another output, OpenVINO has one tensor for both.

        An array given for the one would replace the other's, so such a model's results are copied out.
        """
        request, ports = (
            self._compiled.create_infer_request(),
            [*self._compiled.inputs, *self._compiled.outputs],
        )
        shapes = [[max(extent, 1) for extent in port.get_partial_shape().get_min_shape()] for port in ports]
        arrays = [np.empty(shape, port.get_element_type().to_dtype()) for shape, port in zip(shapes, ports)]
        for port, array in zip(ports, arrays):
            request.set_tensor(port, self._tensor(array, True))
        return all(np.shares_memory(request.get_tensor(port).data, a) for port, a in zip(ports, arrays))

    def __call__(
        self, arrays: Sequence[Any], outputs: Sequence[Output], on_device: Sequence[DeviceArray | None] = ()
    ) -> list[Any]:
        """A result goes to its array in `on_device`, if it has one, and else to a new array."""
        try:
            request, memories = self._idle.pop()
        except IndexError:
            request, memories = self._compiled.create_infer_request(), [OutputMemory() for _ in outputs]
        if not self._writes_in_place:
            on_device = ()
        tensor, results = self._tensor, []
        # Everything is set on every call: a request still points at the arrays of its last caller.
        for position, array in enumerate(arrays):
            if type(array) is DeviceArray:
                request.set_tensor(f"input{position}", array.owner)
            else:
                request.set_input_tensor(position, tensor(shareable(array), True))
        for position, (shape, dtype, nbytes) in enumerate(outputs):
            result: Any = on_device[position] if position < len(on_device) else None
            if result is not None:
                request.set_tensor(f"output{position}", result.owner)
            elif shape is not None and self._writes_in_place:
                is_large = nbytes >= _MIN_RECYCLED_BYTES
                result = (
                    memories[position].array(shape, dtype, nbytes) if is_large else np.empty(shape, dtype)
                )
                request.set_output_tensor(position, tensor(result, True))
            results.append(result)
        if any(on_device):
            # `infer` would try to view the device's buffers from the host.
            request.start_async()
            request.wait()
        else:
            request.infer(share_outputs=True)
        for position, (shape, _, _) in enumerate(outputs):
            if results[position] is None:
                results[position] = request.get_output_tensor(position).data.copy()
            elif self._is_static:
                continue
            if shape not in (None, found := tuple(request.get_output_tensor(position).shape)):
                raise RuntimeError(f"it gave the shape {list(found)} instead of {list(shape)}")
        self._idle.append((request, memories))
        return results
