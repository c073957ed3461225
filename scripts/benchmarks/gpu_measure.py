"""Checks and then times one benchmark: Tercet, PyTorch eager, torch.compile and a copy of as many bytes."""

import functools
import gc
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

import tercet
from benchmarks import torch_networks
from benchmarks.gpu_cases import KernelVariant, ModelVariant, Variant, has_unique_indices
from benchmarks.gpu_results import Row
from benchmarks.gpu_settings import Settings
from benchmarks.isolation import CaseError
from benchmarks.torch_operators import Peer, peer_for
from benchmarks.torch_timing import GpuBench, HostBench, Rotation, median_of
from gpu_ep.timing import ResidentRun

# Relative L2 errors. The loose one is for float16, rounded sampling coordinates and deep networks.
TIGHT, LOOSE = 1e-4, 1e-3
# Between two deep networks that round to float16 in different places.
HALF_NETWORK = 2e-2
# Runs in one graph: enough to hide the cost of launching it.
LEAST_RUNS = {"tiny": 1, "listed": 100, "large": 20}
MODEL_ROTATION, REHEARSED_ROTATION = Rotation(copies=2, runs=10), Rotation(copies=2, runs=2)


@dataclass
class Problem:
    model: bytes
    feeds: dict[str, np.ndarray]
    layout: str
    peer: Peer | None
    tolerance: float
    details: Row
    # Each is timed as `<mode>_ms`.
    modes: list[str] = field(default_factory=lambda: ["tercet"])
    outputs_channels_last: bool = False
    # PyTorch counts MaxPool's indices within a plane of this size, and ONNX across the tensor.
    plane: int = 1
    provider_options: Row = field(default_factory=dict)


@functools.cache
def _bench(rehearsal: bool) -> HostBench:
    return HostBench() if rehearsal else GpuBench()


def _tensor(array: np.ndarray, device: str, channels_last: bool) -> torch.Tensor:
    tensor = torch.from_numpy(array).to(device)
    return tensor.movedim(-1, 1) if channels_last else tensor


def _kernel_problem(variant: KernelVariant, device: str) -> Problem:
    case, inputs, is_nhwc = variant.case, variant.inputs(), variant.layout == "NHWC"
    model, feeds = case.model(variant.layout, inputs)
    tensors = [_tensor(a, device, is_nhwc and i in case.images) for i, a in enumerate(feeds.values())]
    shape = inputs[0].shape
    problem = Problem(
        model.SerializeToString(),
        feeds,
        variant.layout,
        peer_for(case, tensors),
        LOOSE if case.family == "sampling" or variant.dtype == "float16" else TIGHT,
        {"operator": case.op_type, "shape": shape, "dtype": variant.dtype, "size": variant.size},
        outputs_channels_last=is_nhwc,
        plane=math.prod(shape[2:]),
    )
    if case.family == "scatter":
        problem.modes += ["deterministic"] + ["unique"] * has_unique_indices(case, inputs)
    return problem


def _model_problem(variant: ModelVariant, device: str) -> Problem:
    name, batch, dtype = variant
    feeds, network, is_half = (
        torch_networks.feeds(name, batch),
        torch_networks.build(name),
        dtype == "float16",
    )
    network = (torch_networks.InHalf(network) if is_half else network).to(device)
    return Problem(
        torch_networks.export(name),
        feeds,
        "auto",
        Peer(network, [torch.from_numpy(array).to(device) for array in feeds.values()]),
        HALF_NETWORK if is_half else LOOSE,
        {"batch": batch, "dtype": dtype},
        provider_options={"precision": "fp16"} if is_half else {},
    )


def _problem(variant: Variant, bench: HostBench) -> Problem:
    # Every capture starts with a collection, which is slow if it has to walk all of PyTorch.
    torch.compiler.reset()
    gc.collect()
    gc.freeze()
    if isinstance(variant, KernelVariant):
        return _kernel_problem(variant, bench.device)
    return _model_problem(variant, bench.device)


def _session(problem: Problem, mode: str, settings: Settings) -> tercet.InferenceSession:
    provider = {
        "layout": problem.layout,
        "emulate": settings.rehearsal,
        "use_tf32": False,
    } | problem.provider_options
    options = tercet.SessionOptions(
        providers=[("cuda", provider | {"assume_unique_indices": mode == "unique"})],
        strict=True,
        use_deterministic_compute=mode == "deterministic",
    )
    return tercet.InferenceSession(problem.model, options)


def _outputs_of(peer: Peer) -> list[torch.Tensor]:
    result = peer.function(*peer.arguments)
    return list(result) if isinstance(result, tuple) else [result]


def _as_pytorch(problem: Problem, outputs: Any, device: str) -> list[torch.Tensor]:
    tensors = [_tensor(array, device, problem.outputs_channels_last) for array in outputs]
    return [tensor if tensor.is_floating_point() else tensor % problem.plane for tensor in tensors]


def _expected(problem: Problem, device: str) -> list[torch.Tensor]:
    if problem.peer:
        return _outputs_of(problem.peer)
    on_host = tercet.InferenceSession(problem.model, providers=["cpu"])
    return _as_pytorch(problem, on_host.run(None, problem.feeds), device)


def _check(who: str, actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], limit: float) -> None:
    for have, want in zip(actual, expected, strict=True):
        # PyTorch runs 1-D pools with an extra axis.
        have, want = have.squeeze(), want.squeeze()
        if (have.shape, have.dtype) != (want.shape, want.dtype):
            raise CaseError(f"{who} gives {have.dtype} {have.shape}, not {want.dtype} {want.shape}")
        error = float((have.double() - want.double()).norm() / want.double().norm())
        if not error <= (limit if want.is_floating_point() else 0):
            raise CaseError(f"{who} is wrong, with a relative error of {error:.2g}")


def _time_tercet(
    problem: Problem, mode: str, expected: list[torch.Tensor], settings: Settings, rotation: Rotation
) -> float:
    session = _session(problem, mode, settings)
    run = ResidentRun(session, problem.feeds, rotation.copies)

    def check(when: str) -> None:
        by_name = run.outputs()
        outputs = _as_pytorch(
            problem,
            [by_name[output.name] for output in session.get_outputs()],
            _bench(settings.rehearsal).device,
        )
        _check(f"{mode} {when}", outputs, expected, problem.tolerance)

    check("before timing")
    milliseconds = median_of(lambda: run.time(rotation.runs))
    check("after timing")
    return milliseconds


def _time_compiled(
    problem: Problem, expected: list[torch.Tensor], bench: HostBench, rotation: Rotation
) -> Row:
    assert problem.peer
    compiled = bench.compile(problem.peer)
    try:
        _check("torch.compile", _outputs_of(compiled), expected, problem.tolerance)
    except (CaseError, torch._dynamo.exc.TorchDynamoException) as error:
        # That is no fault of Tercet's, so the other figures stand.
        return {"note": f"no torch.compile figure: {str(error).strip().splitlines()[0]}"}
    return {"compiled_ms": bench.time(compiled, rotation)}


def _time_copy(nbytes: int, bench: HostBench, rotation: Rotation) -> float:
    """Reads half the bytes and writes half, by memcpy or by a kernel, whichever is faster."""
    source = torch.randn(max(nbytes // 8, 1), device=bench.device)
    return min(bench.time(Peer(copy, [source]), rotation) for copy in (torch.clone, torch.neg))


def compile_only(variant: Variant, settings: Settings) -> None:
    bench = _bench(settings.rehearsal)
    problem = _problem(variant, bench)
    for mode in problem.modes:
        ResidentRun(_session(problem, mode, settings), problem.feeds).outputs()
    if problem.peer:
        _outputs_of(bench.compile(problem.peer))


def measure(variant: Variant, settings: Settings) -> Row:
    bench = _bench(settings.rehearsal)
    problem = _problem(variant, bench)
    expected = _expected(problem, bench.device)
    row: Row = {"tercet_ms": None, "eager_ms": None, "compiled_ms": None}
    rotation = REHEARSED_ROTATION if settings.rehearsal else MODEL_ROTATION
    if isinstance(variant, KernelVariant):
        nbytes = sum(each.nbytes for each in (*problem.feeds.values(), *expected))
        rotation = bench.rotation(nbytes, LEAST_RUNS[variant.size])
        row["copy_ms"] = _time_copy(nbytes, bench, rotation)
        row |= {"bytes": nbytes, "beyond_l2": rotation.copies * nbytes >= 2 * bench.l2_bytes}
    else:
        assert problem.peer
        held = ResidentRun(_session(problem, "tercet", settings), problem.feeds)
        row |= {
            "tercet_bytes": sum(held.device.allocations.values()),
            "eager_bytes": bench.memory(problem.peer),
        }
        del held
    for mode in problem.modes:
        row[f"{mode}_ms"] = _time_tercet(problem, mode, expected, settings, rotation)
    if problem.peer:
        row["eager_ms"] = bench.time(problem.peer, rotation)
        row |= _time_compiled(problem, expected, bench, rotation)
    return row | problem.details | {"layout": problem.layout, "torch": str(torch.__version__)}
