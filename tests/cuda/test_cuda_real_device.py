"""The real device's calls, checked against the installed libraries as far as that goes without a GPU."""

import ctypes
import importlib.util
import inspect
import itertools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import test_cuda_epilogues as epilogues
from support import cuda, normal, session
from test_cuda_device import widening
from test_cuda_products import TYPES, product

from gpu_ep.descriptors import Convolution, Gemm
from gpu_ep.devices.base import Allocation
from gpu_ep.steps import LibraryCall
from gpu_ep.timing import ResidentRun
from tercet import ProviderError

if not all(map(importlib.util.find_spec, ("cupy", "nvmath", "cudnn"))):
    pytest.skip("the cuda extra is not installed", allow_module_level=True)

import cupy

from gpu_ep.devices import cublaslt, cudnn_graphs, real

lt = cublaslt.lt
STREAM = 77
EMPTY = inspect.Parameter.empty


def descriptor_of(proto, feeds, layout="auto", **options):
    steps = ResidentRun(session(proto, cuda(layout, emulate=True, **options)), feeds).steps
    (descriptor,) = (step.descriptor for step in steps if isinstance(step, LibraryCall))
    return descriptor


def like(function, **behaviour):
    """A mock that takes what a compiled function takes, going by the signature that starts its docstring."""
    declared = function.__doc__.partition("(")[2].partition(")")[0].split(",")
    names = [part.partition("=")[0].split()[-1] for part in declared if part.strip()]
    optional = sum("=" in part for part in declared)
    parameters = [
        inspect.Parameter(
            name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None if left <= optional else EMPTY
        )
        for left, name in zip(range(len(names), 0, -1), names)
        if name != "self"
    ]
    recorder = mock.Mock(**behaviour)

    def call(*arguments, **keywords):
        return recorder(**inspect.Signature(parameters).bind(*arguments, **keywords).arguments)

    call.calls = lambda: [each.kwargs for each in recorder.call_args_list]
    return call


@pytest.fixture
def gpu(monkeypatch):
    """A RealDevice on stand-ins for the parts of CuPy that need a driver."""
    installed, runtime = cupy.cuda, cupy.cuda.runtime
    results = {
        "malloc": 4096,
        "deviceGetAttribute": 132,
        "free": None,
        "memcpyAsync": None,
        "memsetAsync": None,
    }
    for name, result in results.items():
        monkeypatch.setattr(runtime, name, like(getattr(runtime, name), return_value=result))
    graph, kernel = SimpleNamespace(launch=like(installed.Graph.launch)), mock.Mock()
    stream = SimpleNamespace(
        ptr=STREAM,
        synchronize=like(installed.Stream.synchronize),
        begin_capture=like(installed.Stream.begin_capture),
        end_capture=like(installed.Stream.end_capture, return_value=graph),
    )
    module = SimpleNamespace(
        load=like(installed.Module.load),
        get_function=like(installed.Module.get_function, return_value=kernel),
    )
    event = SimpleNamespace(
        record=like(installed.Event.record), synchronize=like(installed.Event.synchronize)
    )
    card = mock.MagicMock(spec=installed.Device, compute_capability="90")
    card.__exit__.return_value = False
    stand_in = SimpleNamespace(
        Device=lambda device_id: card,
        Stream=like(installed.Stream.__init__, return_value=stream),
        Module=lambda: module,
        Event=lambda: event,
        get_elapsed_time=like(installed.get_elapsed_time, return_value=1.5),
        driver=installed.driver,
    )
    monkeypatch.setattr(real, "cuda", stand_in)
    parts = {
        "card": card,
        "stream": stream,
        "module": module,
        "kernel": kernel,
        "graph": graph,
        "event": event,
    }
    return SimpleNamespace(device=real.RealDevice(0), runtime=runtime, **parts)


def test_memory_calls_suit_cupy(gpu):
    device, runtime, array = gpu.device, gpu.runtime, normal(5)
    memory = Allocation(device, 20)
    device.upload(memory.address, array)
    device.copy(8192, memory.address, 20)
    device.download(array, 8192)
    device.memset(8192, 255, 12)
    del memory
    host, common = array.ctypes.data, {"size": 20, "stream": STREAM}
    assert runtime.memcpyAsync.calls() == [
        {"dst": 4096, "src": host, "kind": runtime.memcpyHostToDevice, **common},
        {"dst": 8192, "src": 4096, "kind": runtime.memcpyDeviceToDevice, **common},
        {"dst": host, "src": 8192, "kind": runtime.memcpyDeviceToHost, **common},
    ]
    assert len(gpu.stream.synchronize.calls()) == 2
    assert runtime.memsetAsync.calls() == [{"ptr": 8192, "value": 255, "size": 12, "stream": STREAM}]
    assert (runtime.malloc.calls(), runtime.free.calls()) == ([{"size": 20}], [{"ptr": 4096}])


def test_launches_graphs_and_events_suit_cupy(gpu):
    memory = SimpleNamespace(address=4096, nbytes=1200)
    widening(gpu.device, memory, memory)
    replay = gpu.device.capture(widening(gpu.device, memory, memory))
    assert gpu.device.time(replay) == 1.5
    (loaded,), (named,) = gpu.module.load.calls(), gpu.module.get_function.calls()
    assert type(loaded["cubin"]) is bytes and b".text." + named["name"].encode() + b"\0" in loaded["cubin"]
    gpu.kernel.assert_called_once_with((1,), (256,), (4096, 4096, 75), 0, gpu.stream)
    assert gpu.graph.launch.calls() == [{"stream": gpu.stream}]
    assert gpu.event.record.calls() == [{"stream": gpu.stream}] * 2


def test_cupy_errors_become_provider_errors(gpu, monkeypatch):
    monkeypatch.setattr(gpu.runtime, "malloc", mock.Mock(side_effect=gpu.runtime.CUDARuntimeError(2)))
    with pytest.raises(ProviderError, match=r"allocate 64 bytes.*out of memory"):
        gpu.device.allocate(64)


def test_an_old_gpu_is_refused(gpu):
    gpu.card.compute_capability = "75"
    with pytest.raises(ProviderError, match="sm_75; kernels need sm_80"):
        real.RealDevice(0)


@pytest.mark.parametrize(("kind", "name"), [(Gemm, "cuBLASLt"), (Convolution, "cuDNN")])
def test_a_missing_library_gives_the_reason_and_the_fix(gpu, kind, name):
    with mock.patch.dict("sys.modules", {cublaslt.__name__: None, cudnn_graphs.__name__: None}):
        reason = gpu.device.missing_library(kind)
    assert reason.startswith(f"{name} cannot be loaded") and 'pip install ".[cuda]"' in reason


@pytest.fixture
def objects(monkeypatch):
    """cuBLASLt's descriptors by handle, as dicts that stand-ins with its signatures keep."""
    live, handles = {}, itertools.count(1)

    def create(**fields):
        live[handle := next(handles)] = fields
        return handle

    def set_attribute(attr, buf, size_in_bytes, **owner):
        live[owner.popitem()[1]][attr.name] = int.from_bytes(ctypes.string_at(buf, size_in_bytes), "little")

    def heuristic(heuristic_results_array, return_algo_count, **others):
        lt.MatmulHeuristicResult.from_ptr(heuristic_results_array).workspace_size = 512
        ctypes.c_int.from_address(return_algo_count).value = 1

    effects = {"matmul": None, "matmul_algo_get_heuristic": heuristic}
    for prefix in ("", "matmul_desc_", "matrix_layout_", "matmul_preference_"):
        effects |= {f"{prefix}create": create, f"{prefix}destroy": lambda **owner: live.pop(*owner.values())}
        effects |= {f"{prefix}set_attribute": set_attribute} if prefix else {}
    for name, effect in effects.items():
        monkeypatch.setattr(lt, name, like(getattr(lt, name), side_effect=effect))
    return live


@pytest.mark.parametrize(
    ("kind", "use_tf32", "compute", "element", "scale"),
    [
        ("float", False, "COMPUTE_32F", "CUDA_R_32F", ctypes.c_float),
        ("float", True, "COMPUTE_32F_FAST_TF32", "CUDA_R_32F", ctypes.c_float),
        ("float16", True, "COMPUTE_32F", "CUDA_R_16F", ctypes.c_float),
        ("bfloat16", False, "COMPUTE_32F", "CUDA_R_16BF", ctypes.c_float),
        ("double", True, "COMPUTE_64F", "CUDA_R_64F", ctypes.c_double),
    ],
)
def test_cublaslt_is_told_what_the_descriptor_says(objects, kind, use_tf32, compute, element, scale):
    descriptor = descriptor_of(*product("batched", kind)[:2], use_tf32=use_tf32)
    routine = cublaslt.Library(SimpleNamespace(ptr=STREAM)).routine(descriptor)
    routine.run(1000, 2000, 3000, 4000)
    (query,), (call,) = lt.matmul_algo_get_heuristic.calls(), lt.matmul.calls()
    assert [call[name] for name in ("a", "b", "c", "d", "workspace")] == [1000, 2000, 3000, 3000, 4000]
    assert (routine.workspace_bytes, call["workspace_size_in_bytes"], call["stream"]) == (512, 512, STREAM)
    assert (scale.from_address(call["alpha"]).value, scale.from_address(call["beta"]).value) == (1, 0)
    assert call["algo"] == query["heuristic_results_array"]
    assert lt.matmul_heuristic_result_dtype.fields["algo"][1] == 0
    operation = objects[call["compute_desc"]]
    assert (operation["compute_type"].name, operation["TRANSA"], operation["TRANSB"]) == (compute, 1, 0)
    for name, (rows, columns) in {"a": (7, 4), "b": (7, 5), "c": (4, 5), "d": (4, 5)}.items():
        layout, size = objects[call[f"{name}desc"]], rows * columns
        assert query[f"{name}desc"] == call[f"{name}desc"]
        assert (layout["type"].name, layout["rows"], layout["cols"], layout["ld"]) == (
            element,
            rows,
            columns,
            rows,
        )
        assert (layout["BATCH_COUNT"], layout["STRIDED_BATCH_OFFSET"]) == (6, size)
        alignment = objects[query["preference"]][f"MIN_ALIGNMENT_{name.upper()}_BYTES"]
        assert alignment == np.gcd(256, size * TYPES[kind].itemsize)
    del routine
    assert not objects


def test_cublaslt_gets_the_epilogue_and_each_run_its_own_bias(objects):
    descriptor = descriptor_of(*epilogues.product(epilogues.PRODUCTS["batched"][0]))
    routine = cublaslt.Library(SimpleNamespace(ptr=STREAM)).routine(descriptor)
    for bias in (1 << 40, 2 << 40):
        routine.run(1000, 2000, bias, 5000, 3000, 4000)
        call = lt.matmul.calls()[-1]
        operation = objects[call["compute_desc"]]
        assert (operation["EPILOGUE"], operation["BIAS_POINTER"]) == (lt.Epilogue.RELU_BIAS, bias)
    assert [call[name] for name in ("c", "d", "workspace")] == [5000, 3000, 4000]
    assert ctypes.c_float.from_address(call["beta"]).value == 1
    assert objects[call["cdesc"]] == objects[call["ddesc"]]
