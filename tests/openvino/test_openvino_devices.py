"""GPU and NPU decisions, on a stand-in core that lists such devices and compiles for the CPU."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest
import support
from openvino_harness import assert_close, assert_matches_cpu, integers, mixed_session, without_reruns
from support import model, normal

import tercet
from ov_ep import runtime
from tercet import registry

PRECISION = "INFERENCE_PRECISION_HINT"
LAYER = model("g (float[n, 8] x) => (y) { a = MatMul(x, w) y = Relu(a) }", w=normal(8, 8))
FEEDS = {"x": normal(4, 8)}


@pytest.fixture
def core(monkeypatch):
    real, ov = runtime.core(), runtime.openvino()

    class Buffer(ov.Tensor):
        def copy_to(self, target):
            fake.downloads += 1
            super().copy_to(target)

    def compile_model(graph, device, properties):
        fake.compiled.append(
            SimpleNamespace(device=device, properties=properties, is_dynamic=graph.is_dynamic())
        )
        return real.compile_model(graph, "CPU", {PRECISION: "f32"})

    fake = SimpleNamespace(
        available_devices=["CPU", "GPU.0", "GPU.1", "NPU"],
        read_model=real.read_model,
        compile_model=compile_model,
        get_default_context=lambda _: SimpleNamespace(
            create_tensor=lambda kind, shape, _: Buffer(kind, shape)
        ),
        compiled=[],
        downloads=0,
    )
    monkeypatch.setattr(runtime, "core", lambda: fake)
    yield fake
    registry._open_memory.cache_clear()


def compiled_with(core, **options):
    assert_matches_cpu(mixed_session(LAYER, **options), LAYER, FEEDS)
    return core.compiled[-1]


@pytest.mark.parametrize(
    ("options", "device", "precision"),
    [
        ({"device_type": "GPU"}, "GPU", "f32"),
        ({"device_type": "GPU_FP16"}, "GPU", "f16"),
        ({"device_type": "GPU.1_FP32"}, "GPU.1", "f32"),
        ({"device_type": "GPU", "device_id": 1}, "GPU.1", "f32"),
        ({"device_id": "GPU.1", "precision": "FP16"}, "GPU.1", "f16"),
        ({"device_type": "NPU"}, "NPU", "f16"),
        ({"device_type": "NPU", "precision": "ACCURACY"}, "NPU", "f16"),
    ],
)
def test_each_device_gets_float32_where_it_has_it(core, options, device, precision):
    compiled = compiled_with(core, **options)
    assert (compiled.device, compiled.properties[PRECISION]) == (device, precision)


@pytest.mark.parametrize(("device", "precision"), [("NPU", "float32"), ("GPU", "bfloat16")])
def test_a_precision_that_the_device_lacks_is_an_error(core, device, precision):
    with pytest.raises(tercet.OptionError, match=f"{device} lacks it"):
        mixed_session(LAYER, device_type=device, precision=precision)


def test_each_device_of_a_list_gets_only_the_properties_that_it_knows(core):
    options = {
        "enable_opencl_throttling": True,
        "model_priority": "HIGH",
        "num_of_threads": 2,
        "num_streams": 3,
    }
    compiled = compiled_with(core, device_type="AUTO:NPU,GPU.1,CPU", **options)
    each, latency = compiled.properties["DEVICE_PROPERTIES"], {"PERFORMANCE_HINT": "LATENCY"}
    assert (compiled.device, compiled.properties["MODEL_PRIORITY"]) == ("AUTO:NPU,GPU.1,CPU", "HIGH")
    assert each["NPU"] == {PRECISION: "f16", "MODEL_PRIORITY": "HIGH", **latency}
    common = {PRECISION: "f32", "NUM_STREAMS": "3", **latency}
    assert each["GPU.1"] == {**common, "MODEL_PRIORITY": "HIGH", "GPU_QUEUE_THROTTLE": "LOW"}
    assert each["CPU"] == {**common, "INFERENCE_NUM_THREADS": "2", "ENABLE_CPU_PINNING": "NO"}


def test_the_throttle_is_named_as_openvino_names_it():
    runtime.openvino()
    hint = importlib.import_module("openvino.properties.intel_gpu.hint")
    assert hint.queue_throttle(hint.ThrottleLevel.LOW)[0] == "GPU_QUEUE_THROTTLE"


def test_plain_auto_leaves_out_the_device_without_float32(core):
    assert compiled_with(core, device_type="AUTO").device == "AUTO:GPU.1,GPU.0,CPU"


def test_an_absent_member_of_a_list_is_an_error(core):
    with pytest.raises(tercet.ProviderError, match=r"no device 'GPU.2' here; it has CPU, GPU.0, GPU.1, NPU"):
        support.session(LAYER, ("openvino", {"device_type": "MULTI:GPU.2,CPU"}))


def test_an_npu_gets_only_static_models_and_no_integer_arithmetic(core):
    session = mixed_session(LAYER, device_type="NPU")
    for rows in (1, 2):
        assert_matches_cpu(session, LAYER, {"x": normal(rows, 8)})
    assert [compiled.is_dynamic for compiled in core.compiled] == [False, False]
    (row,) = mixed_session(model("g (int64[2] x) => (y) { y = Add(x, x) }"), device_type="NPU").explain()
    assert "integers in float16" in row.reason


def test_in_float16_the_guard_passes_a_large_norm_and_stops_nan(core):
    session = mixed_session(LAYER, device_type="GPU_FP16")
    assert_matches_cpu(session, LAYER, {"x": np.float32([[2e10], [-2e10]]) * np.eye(1, 8, dtype=np.float32)})
    assert_matches_cpu(session, LAYER, {"x": np.full((4, 8), np.nan, np.float32)}, reruns=True)


def on_gpu(array):
    return tercet.OrtValue.ortvalue_from_numpy(array, "intel_gpu")


def test_bound_buffers_are_read_and_written_on_the_gpu(core):
    session, y = mixed_session(LAYER, device_type="GPU"), on_gpu(np.zeros((4, 8), np.float32))
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", on_gpu(FEEDS["x"]))
    binding.bind_ortvalue_output("y", y)
    with without_reruns():
        session.run_with_iobinding(binding)
    assert core.downloads == 0
    assert_close([y.numpy()], support.run(LAYER, FEEDS))


@pytest.mark.parametrize("first", [1.0, np.nan])
def test_an_output_can_be_left_on_the_gpu_whoever_computes_it(core, first):
    session, x = mixed_session(LAYER, device_type="GPU"), FEEDS["x"].copy()
    x[0, 0] = first
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", on_gpu(x))
    binding.bind_output("y", "intel_gpu")
    session.run_with_iobinding(binding)
    (y,) = binding.get_outputs()
    assert y.device_name() == "intel_gpu"
    assert_close([y.numpy()], support.run(LAYER, {"x": x}))


def test_indices_on_the_gpu_are_guarded_too(core):
    session = mixed_session(
        model("g (int64[2] i) => (y) { y = Gather(w, i) }", w=normal(3)), device_type="GPU"
    )
    with pytest.raises(tercet.InputError, match="index 3 is out of range"):
        session.run(None, {"i": on_gpu(integers(0, 3))})


def test_a_value_on_an_absent_gpu_is_an_error():
    with pytest.raises(tercet.ProviderError, match=r"no device 'GPU\.9'"):
        tercet.OrtValue.ortvalue_from_numpy(normal(2), "intel_gpu", 9)
