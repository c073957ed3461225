"""The OpenVINO provider. It takes the nodes that its capability table allows."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from ov_ep import capability, runtime
from ov_ep.options import target_of
from ov_ep.region import compile_region
from tercet import registry
from tercet.options import SessionOptions
from tercet.provider import CompiledRegion, Provider, Region


class OpenVinoProvider(Provider):
    name = registry.OPENVINO
    takes_layouts = False

    def __init__(self, options: Mapping[str, Any], session_options: SessionOptions) -> None:
        super().__init__(options, session_options)
        self.target = target_of(self)
        self._release = runtime.release()

    def supports(self, node: ir.Node) -> str | None:
        return capability.refusal(node, self._release, self.target.kind)

    def compile(self, region: Region) -> CompiledRegion:
        return compile_region(region, self.target)
