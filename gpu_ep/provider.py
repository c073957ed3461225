"""The CUDA execution provider."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from gpu_ep import fusion
from gpu_ep.descriptors import SEARCHES, Convolution, Descriptor, Gemm
from gpu_ep.devices.base import DEFAULT_STREAM
from gpu_ep.devices.discovery import open_device
from gpu_ep.memory import CudaMemory
from gpu_ep.replay import Plan
from gpu_ep.residence import Residence
from gpu_ep.schedules import has_schedule
from gpu_ep.schedules.context import Context
from tercet import dtypes
from tercet.graph.nodes import dtype_of, inputs_of
from tercet.ops import definition_of
from tercet.options import SessionOptions
from tercet.plan.bind import Program
from tercet.plan.lowering import LoweringProvider
from tercet.primitives import Conv, MatMul, Primitive
from tercet.provider import Region
from tercet.tensor import Layout

_OPTIONS = (
    "layout",
    "emulate",
    "device_id",
    "prefer_nhwc",
    "use_tf32",
    "assume_unique_indices",
    "cudnn_conv_algo_search",
    "enable_cuda_graph",
    "gpu_mem_limit",
    "user_compute_stream",
    "precision",
)
_ONLY_IN_ONNX_RUNTIME = (
    "arena_extend_strategy",
    "cudnn_conv1d_pad_to_nc1d",
    "cudnn_conv_use_max_workspace",
    "do_copy_in_default_stream",
    "enable_skip_layer_norm_strict_mode",
    "fuse_conv_bias",
    "gpu_external_alloc",
    "gpu_external_empty_cache",
    "gpu_external_free",
    "has_user_compute_stream",
    "sdpa_kernel",
    "tunable_op_enable",
    "tunable_op_max_tuning_duration_ms",
    "tunable_op_tuning_enable",
    "use_ep_level_unified_stream",
)
_LIBRARY_CALLS: dict[type, type[Descriptor]] = {Conv: Convolution, MatMul: Gemm}
_PRECISIONS = {"fp32": None, "fp16": dtypes.FLOAT16, "bf16": dtypes.BFLOAT16}


class CudaProvider(LoweringProvider):
    name = "CUDAExecutionProvider"
    fuses_rows = True
    takes_transposed_conv = True

    def __init__(self, options: Mapping[str, Any], session_options: SessionOptions) -> None:
        super().__init__(options, session_options)
        self.reject_unknown_options(_OPTIONS, _ONLY_IN_ONNX_RUNTIME)
        self._prefer_nhwc = self.flag("prefer_nhwc")
        use_tf32, unique = self.flag("use_tf32"), self.flag("assume_unique_indices")
        self.narrow_type = _PRECISIONS[self.choice("precision", list(_PRECISIONS))]
        device_id, limit = self.count("device_id"), self.count("gpu_mem_limit")
        user_stream = self.count("user_compute_stream") or DEFAULT_STREAM
        use_graphs = self.flag("enable_cuda_graph", default=True)
        self.device = open_device(device_id, self.flag("emulate"))
        self.device.limit = limit or None
        self.memory = CudaMemory(
            self.device, device_id, True, user_stream if "user_compute_stream" in options else None
        )
        self._residence = Residence(self.memory, use_graphs)
        self._context = Context(
            self.device.sm_count,
            session_options.use_deterministic_compute,
            unique,
            use_tf32,
            self.choice("cudnn_conv_algo_search", SEARCHES),
        )

    @classmethod
    def open_memory(cls, device_type: str, device_id: int) -> CudaMemory:
        return CudaMemory(open_device(device_id, emulate=device_type != "cuda"), device_id)

    def close(self) -> None:
        self._residence.close()

    def supports(self, node: ir.Node) -> str | None:
        types = [dtype_of(value) for value in (*inputs_of(node), *node.outputs) if value.dtype is not None]
        if dtypes.STRING in types:
            return "strings stay on the CPU"
        for primitive in definition_of(node).needs:
            if not has_schedule(primitive):
                return f"there is no CUDA kernel for {primitive.__name__} yet"
            if primitive in _LIBRARY_CALLS and types[0] not in dtypes.FLOATS:
                return f"cuBLASLt has no {node.op_type} on {dtypes.name_of(types[0])}"
            if primitive in _LIBRARY_CALLS and (
                reason := self.device.missing_library(_LIBRARY_CALLS[primitive])
            ):
                return reason
        return None

    def can_fuse(self, primitive: Primitive) -> bool:
        return fusion.can_fuse(primitive, self._context)

    def fused(self, program: Program) -> Program:
        return fusion.last(super().fused(fusion.first(program, self._context)), self._context)

    def automatic_layout(self, node: ir.Node) -> Layout | None:
        # Tensor cores want channels last, and cuDNN would otherwise transpose around every call.
        is_half_conv = (
            node.op_type in ("Conv", "ConvTranspose") and dtype_of(node.outputs[0]) in dtypes.HALVES
        )
        return "NHWC" if self._prefer_nhwc or is_half_conv or fusion.makes_tokens(node) else None

    def planner(self, region: Region) -> Callable[[Program], Plan]:
        return lambda program: Plan(program, replace(self._context), self._residence)
