"""Runs one model on Tercet's CPU provider, ONNX Runtime and OpenVINO, and times them side by side."""

import os
import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np

import tercet

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

Runner = Callable[[], list[np.ndarray]]
Feeds = dict[str, np.ndarray]

ROUNDS = 5
# Lets the previous runtime's threads stop spinning.
SETTLE_SECONDS = 0.06
TOLERANCE = 1e-4


def on_tercet(model: bytes | str, feeds: Feeds, threads: int, provider: object = "cpu") -> Runner:
    options = tercet.SessionOptions(providers=[provider], strict=True, intra_op_num_threads=threads)
    session = tercet.InferenceSession(model, options)
    return lambda: session.run(None, feeds)


def on_onnxruntime(model: bytes | str, feeds: Feeds, threads: int) -> Runner:
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)


def on_openvino(model: bytes | str, feeds: Feeds, threads: int) -> Runner:
    """At its fastest: static shapes, one reused request, and no copy of inputs or outputs."""
    import openvino

    core = openvino.Core()
    graph = core.read_model(model)
    graph.reshape({name: list(array.shape) for name, array in feeds.items()})
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return lambda: list(request.infer(feeds, share_inputs=True, share_outputs=True).values())


PEERS = {"ort": on_onnxruntime, "openvino": on_openvino}


def agree(results: list[np.ndarray], expected: list[np.ndarray]) -> bool:
    return all(
        a.shape == b.shape
        and np.linalg.norm(a - b) <= (TOLERANCE * np.linalg.norm(b) if b.dtype.kind == "f" else 0)
        for a, b in zip(results, expected, strict=True)
    )


def peers_for(model: bytes | str, feeds: Feeds, threads: int) -> dict[str, Runner]:
    """The peers that can run the model."""
    runners = {}
    for name, make in PEERS.items():
        try:
            runners[name] = make(model, feeds, threads)
            runners[name]()
        except Exception:
            runners.pop(name, None)
    return runners


def seconds_per_call(runners: Mapping[str, Runner], round_seconds: float) -> dict[str, float]:
    """Runtimes take turns. Each one's figure is the median call of its best round."""
    best = dict.fromkeys(runners, float("inf"))
    for _ in range(ROUNDS):
        for name, run in runners.items():
            time.sleep(SETTLE_SECONDS)
            run()
            times, deadline = [], time.perf_counter() + round_seconds
            while len(times) < 3 or time.perf_counter() < deadline:
                start = time.perf_counter()
                run()
                times.append(time.perf_counter() - start)
            best[name] = min(best[name], statistics.median(times))
    return best
