"""Convolutions on cuDNN's graph API."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from cuda import pathfinder

from gpu_ep.descriptors import Convolution
from gpu_ep.devices.base import Routine
from tercet import dtypes
from tercet.errors import ProviderError

# cuDNN and its frontend open these by name, which finds pip's copies only if they are loaded already.
for _name in ("cudart", "nvrtc", "cublasLt", "cudnn"):
    pathfinder.load_nvidia_dynamic_lib(_name)

import cudnn  # noqa: E402

MAX_WORKSPACE_BYTES = 1 << 30
X, W, Y = 1, 2, 3

_TYPES = {
    dtypes.FLOAT16: cudnn.data_type.HALF,
    dtypes.BFLOAT16: cudnn.data_type.BFLOAT16,
    dtypes.FLOAT32: cudnn.data_type.FLOAT,
    dtypes.FLOAT64: cudnn.data_type.DOUBLE,
}


@contextlib.contextmanager
def _reporting(call: Convolution) -> Iterator[None]:
    try:
        yield
    except (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
        raise ProviderError(f"cuDNN failed on {call}: {error}") from error


def operation_graph(call: Convolution, handle: int) -> Any:
    """The convolution as cuDNN's backend has accepted it. This much needs no GPU."""
    wide = _TYPES[dtypes.computed_as(call.dtype)]
    graph = cudnn.pygraph(
        io_data_type=_TYPES[call.dtype], intermediate_data_type=wide, compute_data_type=wide, handle=handle
    )
    x = graph.tensor(dim=call.x.shape, stride=call.x.strides, uid=X)
    w = graph.tensor(dim=call.w.shape, stride=call.w.strides, uid=W)
    window = call.window
    y = graph.conv_fprop(x, w, padding=window.pads_begin, stride=window.strides, dilation=window.dilations)
    # Left to itself, the frontend lays every result out channels last.
    y.set_output(True).set_dim(call.y.shape).set_stride(call.y.strides).set_uid(Y)
    graph.validate()
    graph.build_operation_graph()
    return graph


def barred_notes(call: Convolution) -> list[Any]:
    """Engines with any of these notes would be less exact than was asked for."""
    notes = cudnn.numerical_note
    barred = [notes.DOWN_CONVERT_INPUTS, notes.REDUCED_PRECISION_REDUCTION]
    if call.dtype == dtypes.FLOAT32 and not call.use_tf32:
        # The graph API has no switch for TF32: it is what a tensor-core engine does with float32.
        barred.append(notes.TENSOR_CORE)
    if call.deterministic:
        barred.append(notes.NONDETERMINISTIC)
    return barred


class Library:
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._handle = cudnn.create_handle()
        weakref.finalize(self, cudnn.destroy_handle, self._handle).atexit = False
        cudnn.set_stream(self._handle, stream.ptr)

    def routine(self, call: Convolution) -> Routine:
        with _reporting(call):
            graph = operation_graph(call, self._handle)
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            # These mark the engines that the line above listed, so they must follow it.
            graph.deselect_numeric_notes(barred_notes(call))
            graph.deselect_workspace_greater_than(MAX_WORKSPACE_BYTES)
            graph.check_support()
            graph.build_plans(cudnn.build_plan_policy.HEURISTICS_CHOICE)
            workspace_bytes = graph.get_workspace_size()

        def run(x: int, w: int, y: int, workspace: int) -> None:
            with _reporting(call):
                graph.execute({X: x, W: w, Y: y}, workspace, handle=self._handle)

        return Routine(run, workspace_bytes)
