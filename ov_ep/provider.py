"""The OpenVINO provider. It takes the nodes that its capability table allows."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from ov_ep import devices, input_shapes, runtime, work
from ov_ep.capability import Capability
from ov_ep.geometry import Site
from ov_ep.memory import GpuMemory
from ov_ep.options import target_of
from ov_ep.region import compile_region
from tercet import registry
from tercet.memory import DeviceMemory
from tercet.options import SessionOptions
from tercet.provider import CompiledRegion, Provider, Region


class OpenVinoProvider(Provider):
    name = registry.OPENVINO
    takes_layouts = False
    takes_cold = True

    def __init__(self, options: Mapping[str, Any], session_options: SessionOptions) -> None:
        super().__init__(options, session_options)
        self.target = target_of(self)
        self._capability = Capability(runtime.release(), self.target.devices.kinds)
        if devices.kind_of(self.target.devices.name) == "GPU":
            self.memory = GpuMemory(self.target.devices.name)

    @classmethod
    def open_memory(cls, device_type: str, device_id: int) -> DeviceMemory:
        devices.require_present(f"GPU.{device_id}")
        return GpuMemory(f"GPU.{device_id}")

    def supports(self, node: ir.Node) -> str | None:
        if self.target.bounds and node.graph is not None and not node.graph.meta.get("is_body"):
            input_shapes.check_names(self.target.bounds, node.graph)
        return self._capability.refusal(Site(node))

    def declines(self, region: Region) -> str | None:
        return (
            None if work.pays_for_its_boundary(region) else "its region is too small to pay for its boundary"
        )

    def compile(self, region: Region) -> CompiledRegion:
        return compile_region(region, self.target, self._capability)
