"""A compiled OpenVINO model that several threads can call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ov_ep import runtime
from ov_ep.options import Target
from ov_ep.translate import shareable


class Executable:
    def __init__(self, model: Any, target: Target) -> None:
        self._compiled = runtime.core().compile_model(model, target.device, target.properties)
        self._tensor = runtime.openvino().Tensor
        # A request serves one call at a time. There are as many as calls have ever overlapped.
        self._idle: list[Any] = []

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Reads the inputs where they are, and returns new arrays."""
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
        # Every input is set on every call: a request still points at the arrays of its last caller.
        for position, array in enumerate(arrays):
            request.set_input_tensor(position, self._tensor(shareable(array), shared_memory=True))
        results = list(request.infer().values())
        self._idle.append(request)
        return results
