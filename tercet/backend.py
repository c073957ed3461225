"""Tercet as an ONNX backend, so that `onnx.backend.test` can drive it.

The module's functions run on the device they are given. `backend_for(providers)` is a backend for any others.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from tercet import registry
from tercet.errors import InputError, ProviderError
from tercet.graph.load import NEWEST_OPSET, ModelSource
from tercet.options import ProviderList, SessionOptions
from tercet.session import InferenceSession


class PreparedModel(BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict, a list in the model's order, or one array."""
        if not isinstance(inputs, Mapping):
            names = [argument.name for argument in self.session.get_inputs()]
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) > len(names):
                raise InputError(f"{len(values)} values were given for the inputs {names}")
            inputs = dict(zip(names, values))
        outputs = namedtupledict("Outputs", [argument.name for argument in self.session.get_outputs()])
        return outputs(*self.session.run(None, inputs))


class TercetBackend(Backend):
    providers: ProviderList | None = None
    options: SessionOptions | None = None

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """ "CPU" stands for the backend's provider list, whatever that holds."""
        return device == "CPU" or (
            device.startswith("CUDA") and not cls.providers and registry.works(registry.CUDA)
        )

    @classmethod
    def prepare(cls, model: ModelSource, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise ProviderError(f"device {device!r} cannot be used with this backend")
        on_gpu = [("cuda", {"device_id": device.partition(":")[2] or 0})]
        providers = kwargs.get("providers") or cls.providers or (["cpu"] if device == "CPU" else on_gpu)
        return PreparedModel(InferenceSession(model, cls.options, providers))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        feeds = inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs))
        declared = [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(np.asarray(array).dtype), None
            )
            for name, array in feeds.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opsets = [onnx.helper.make_opsetid(node.domain, kwargs.get("opset_version", NEWEST_OPSET))]
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], "node", declared, outputs), opset_imports=opsets
        )
        return cls.prepare(model, device, **kwargs).run(feeds)


def backend_for(providers: ProviderList, options: SessionOptions | None = None) -> type[TercetBackend]:
    return type("TercetBackend", (TercetBackend,), {"providers": providers, "options": options})


is_compatible = TercetBackend.is_compatible
supports_device = TercetBackend.supports_device
prepare = TercetBackend.prepare
run_model = TercetBackend.run_model
run_node = TercetBackend.run_node
