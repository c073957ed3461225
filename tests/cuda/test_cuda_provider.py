"""The CUDA provider as a user meets it: options, errors, fallback, memory and threads."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import cuda, model, normal, run, session

import tercet
from gpu_ep.devices import discovery
from gpu_ep.timing import ResidentRun

SHIFT = "g (float[N,8] x) => (float[N,8] y) { y = Add(x, w) }"
W = normal(8)


def python(code, **environment):
    tests = Path(__file__).parents[1]
    environment = {**os.environ, "PYTHONPATH": f"{tests.parent}{os.pathsep}{tests}", **environment}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def driver(version=13000, status=0, count=1):
    def answer(value):
        return lambda target: setattr(target._obj, "value", value) or 0

    return SimpleNamespace(
        cuDriverGetVersion=answer(version), cuInit=lambda _: status, cuDeviceGetCount=answer(count)
    )


@pytest.mark.parametrize(
    ("library", "absent", "message"),
    [
        (None, (), "no NVIDIA driver was found.*emulate=True"),
        (driver(version=12080), (), "supports CUDA 12.8 and not CUDA 13"),
        (driver(status=100), (), "finds no GPU"),
        (driver(), ("cupy",), r'CuPy is not installed; run `pip install ".\[cuda\]"`'),
        (None, ("cupy", "numba_cuda"), "no NVIDIA driver.*CuPy and numba-cuda are not installed"),
        (driver(count=1), (), "device_id is 1, but the GPUs here are numbered 0 to 0"),
    ],
)
def test_the_error_says_what_is_missing(monkeypatch, library, absent, message):
    def load(name):
        if library is None:
            raise OSError(name)
        return library

    finder = SimpleNamespace(find_spec=lambda name: None if name in absent else name)
    monkeypatch.setattr(
        discovery, "ctypes", SimpleNamespace(CDLL=load, c_int=ctypes.c_int, byref=ctypes.byref)
    )
    monkeypatch.setattr(discovery, "importlib", SimpleNamespace(util=finder))
    monkeypatch.setattr(discovery, "_gpu_count", discovery._gpu_count.__wrapped__)
    with pytest.raises(tercet.ProviderError, match=message):
        session(model(SHIFT, w=W), ("cuda", {"device_id": 1}))


def test_finding_no_gpu_is_silent_and_imports_nothing_heavy():
    code = """
import sys, tercet
try:
    tercet.registry.create(tercet.registry.CUDA, {}, tercet.SessionOptions())
except tercet.ProviderError:
    print([name for name in ("cupy", "numba", "gpu_ep.emulator") if name in sys.modules])"""
    assert python(code, CUDA_VISIBLE_DEVICES="") == "[]"


def test_a_cached_kernel_runs_on_the_emulator_without_numba_or_cupy(tmp_path):
    code = """
import sys, support
proto = support.model("g (float[2] x) => (float[2] y) { y = Neg(x) }")
x = support.normal(2)
assert (support.run(proto, {"x": x}, support.cuda(emulate=True))[0] == -x).all()
print([name for name in ("cupy", "numba") if name in sys.modules])"""
    assert "numba" in python(code, TERCET_CACHE_DIR=str(tmp_path))
    assert python(code, TERCET_CACHE_DIR=str(tmp_path)) == "[]"


def test_unknown_options_are_errors_and_those_of_onnx_runtime_are_not():
    for options in ({"emulated": True}, {"layout": "CHWN"}, {"use_tf32": "maybe"}, {"device_id": -1}):
        with pytest.raises(tercet.OptionError, match=next(iter(options))):
            session(model(SHIFT, w=W), ("cuda", options))
    x, accepted = normal(2, 8), cuda(cudnn_conv_algo_search="HEURISTIC", device_id="0", use_tf32="0")
    np.testing.assert_array_equal(run(model(SHIFT, w=W), {"x": x}, accepted)[0], x + W)


@pytest.mark.parametrize(
    ("kind", "options", "layout"),
    [("float32", {}, "NCHW"), ("float32", {"prefer_nhwc": "1"}, "NHWC"), ("float16", {}, "NHWC")],
)
def test_automatic_layout(kind, options, layout):
    name = kind.removesuffix("32")
    proto = model(
        f"g ({name}[1,2,4,4] x) => ({name}[] y) {{ y = Conv(x, w) }}", w=normal(2, 2, 1, 1, dtype=kind)
    )
    assert [row.layout for row in session(proto, cuda(**options)).explain()] == [layout]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("g (string[2,3] x) => (string[] y) { y = Transpose(x) }", "strings stay on the CPU"),
        ("g (int32[2,2] x) => (int32[] y) { y = MatMul(x, x) }", "cuBLASLt has no MatMul on int32"),
    ],
)
def test_refusals_give_a_reason(text, reason):
    with pytest.raises(tercet.UnsupportedError, match=reason):
        session(model(text), cuda())


def test_empty_tensors_launch_nothing():
    assert run(model(SHIFT, w=W), {"x": normal(0, 8)}, cuda())[0].shape == (0, 8)


@pytest.mark.parametrize("graph", [False, True])
def test_a_resident_run_repeats_without_overwriting_its_inputs(graph):
    proto = model("g (float[8,8] x) => (float[] y) { a = MatMul(x, x) b = MatMul(a, a) y = Neg(b) }")
    x = np.arange(64, dtype=np.float32).reshape(8, 8) % 3
    resident = ResidentRun(session(proto, cuda()), {"x": x}, copies=2)
    assert resident.time(5, graph) > 0
    np.testing.assert_array_equal(resident.outputs()["y"], -(x @ x @ x @ x))
