"""Convolutions and attention on cuDNN's graph API."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from cuda import pathfinder

from gpu_ep.descriptors import Convolution, FlashAttention, Image, NoSuchEngine
from gpu_ep.devices.base import Routine
from tercet import dtypes
from tercet.errors import ProviderError
from tercet.formula import Formula

# cuDNN and its frontend open these by name, which finds pip's copies only if they are loaded already.
for _name in ("cudart", "nvrtc", "cublasLt", "cudnn"):
    pathfinder.load_nvidia_dynamic_lib(_name)

import cudnn  # noqa: E402

MAX_WORKSPACE_BYTES = 1 << 30
# Tensors are numbered from 1: the operands, and then y. Numbers that are passed by value start here.
FIRST_NUMBER = 100

_TYPES = {
    dtypes.FLOAT16: cudnn.data_type.HALF,
    dtypes.BFLOAT16: cudnn.data_type.BFLOAT16,
    dtypes.FLOAT32: cudnn.data_type.FLOAT,
    dtypes.FLOAT64: cudnn.data_type.DOUBLE,
}
_HEURISTICS = {
    "HEURISTIC": [cudnn.heur_mode.A],
    "EXHAUSTIVE": [cudnn.heur_mode.B],
    "DEFAULT": [cudnn.heur_mode.FALLBACK],
}


@contextlib.contextmanager
def _reporting(call: Convolution | FlashAttention) -> Iterator[None]:
    try:
        yield
    except (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
        raise ProviderError(f"cuDNN failed on {call}: {error}") from error


class Graph:
    """A call as cuDNN's frontend has it. Making one needs no GPU."""

    def __init__(self, call: Convolution | FlashAttention, handle: int) -> None:
        wide = _TYPES[dtypes.computed_as(call.dtype)]
        self.frontend = cudnn.pygraph(
            io_data_type=_TYPES[call.dtype],
            intermediate_data_type=wide,
            compute_data_type=wide,
            handle=handle,
        )
        self.numbers: dict[int, np.ndarray] = {}
        self._uids = itertools.count(1)
        y = self._convolution(call) if isinstance(call, Convolution) else self._attention(call)
        _laid(y, call.y).set_output(True).set_uid(next(self._uids))

    def _operand(self, image: Image) -> Any:
        uid = next(self._uids)
        return self.frontend.tensor(dim=image.shape, stride=image.strides, uid=uid, name=f"operand {uid}")

    def _number(self, value: float, rank: int) -> Any:
        uid, ones = FIRST_NUMBER + len(self.numbers), [1] * rank
        self.numbers[uid] = np.array(value, np.float32)
        return self.frontend.tensor(
            dim=ones, stride=ones, data_type=cudnn.data_type.FLOAT, is_pass_by_value=True, uid=uid
        )

    def _convolution(self, call: Convolution) -> Any:
        graph, window, rank = self.frontend, call.window, len(call.y.shape)
        x, w = self._operand(call.x), self._operand(call.w)
        convolve = graph.conv_dgrad if call.transposed else graph.conv_fprop
        y = convolve(x, w, padding=window.pads_begin, stride=window.strides, dilation=window.dilations)
        if call.epilogue is None:
            return y
        channels = call.y.shape[1]
        pixel = channels if call.y.strides[1] == 1 else 1
        bias = self._operand(Image((1, channels, *[1] * (rank - 2)), (channels, 1, *[pixel] * (rank - 2))))
        # The order is that of the precompiled engines: residual, bias, activation.
        y = _laid(y, call.y)
        y = graph.add(y, self._operand(call.y)) if call.epilogue.residual else y
        y = graph.bias(y, bias)
        return self._activation(call.epilogue.activation, y, rank) if call.epilogue.activation else y

    def _activation(self, formula: Formula, x: Any, rank: int) -> Any:
        graph, values = self.frontend, [x]
        for step in formula.steps[1:]:
            operands = [values[operand] for operand in step.operands]
            if step.op == "constant":
                values.append(float(step.detail))
            elif step.op == "maximum":
                values.append(graph.relu(operands[0], lower_clip=operands[1]))
            elif step.op == "minimum":
                lowest = float(np.finfo(np.float32).min)
                values.append(graph.relu(operands[0], lower_clip=lowest, upper_clip=operands[1]))
            else:
                tensors = [self._number(each, rank) if isinstance(each, float) else each for each in operands]
                if step.op == "less":
                    values.append(graph.cmp_lt(*tensors).set_data_type(cudnn.data_type.BOOLEAN))
                elif step.op == "where":
                    values.append(graph.binary_select(*tensors[1:], mask=tensors[0]))
                else:
                    values.append(getattr(graph, step.op)(*tensors))
        return values[-1]

    def _attention(self, call: FlashAttention) -> Any:
        q, k, v = map(self._operand, (call.q, call.k, call.v))
        mask = self._operand(call.mask) if call.mask else None
        y, _ = self.frontend.sdpa(q, k, v, generate_stats=False, attn_scale=call.scale, bias=mask)
        return y


def _laid(tensor: Any, image: Image) -> Any:
    """Left to itself, the frontend lays every result out channels last."""
    return tensor.set_dim(image.shape).set_stride(image.strides)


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

    def routine(self, call: Convolution | FlashAttention) -> Routine:
        with _reporting(call):
            graph = Graph(call, self._handle)
            _build(graph.frontend, call)
            workspace_bytes = graph.frontend.get_workspace_size()

        def run(*addresses: int) -> None:
            numbers = {uid: number.ctypes.data for uid, number in graph.numbers.items()}
            with _reporting(call):
                tensors = dict(enumerate(addresses[:-1], 1)) | numbers
                graph.frontend.execute(tensors, addresses[-1], handle=self._handle)

        return Routine(run, workspace_bytes)


def _build(graph: Any, call: Convolution | FlashAttention) -> None:
    graph.validate()
    graph.build_operation_graph()
    engine = None
    if isinstance(call, FlashAttention):
        graph.create_execution_plans(_HEURISTICS["HEURISTIC"])
    else:
        # An engine of last resort would cost a fused call more than the fusion saves.
        last_resort = [] if call.epilogue or call.search == "DEFAULT" else _HEURISTICS["DEFAULT"]
        graph.create_execution_plans(_HEURISTICS[call.search] + last_resort)
        # This marks the engines that the line above listed, so it must follow that.
        graph.deselect_numeric_notes(barred_notes(call))
        engine = call.engine
    graph.deselect_workspace_greater_than(MAX_WORKSPACE_BYTES)
    if engine is None:
        graph.check_support()
        graph.build_plans(cudnn.build_plan_policy.HEURISTICS_CHOICE)
    elif engine < graph.get_execution_plan_count():
        # The plan that was built last is the one that `execute` runs.
        graph.build_plan_at_index(engine)
    else:
        raise NoSuchEngine(f"cuDNN lists no engine {engine} for {call}")
