import os
import subprocess
import sys
from pathlib import Path

import pytest
import support
from openvino_harness import assert_matches_cpu
from support import model, normal

import tercet
from ov_ep import runtime
from ov_ep.provider import OpenVinoProvider

PRODUCT = model("g (float[8, 64] x) => (y) { y = MatMul(x, w) }", w=normal(64, 64))
FEEDS = {"x": normal(8, 64)}


def properties(options, **session_options):
    return OpenVinoProvider(options, tercet.SessionOptions(**session_options)).target.properties


def test_the_default_precision_is_float32():
    assert properties({})["INFERENCE_PRECISION_HINT"] == "f32"
    (y,) = support.run(PRODUCT, FEEDS, "openvino")
    assert support.relative_error(y, support.run(PRODUCT, FEEDS)[0]) < 1e-6


@pytest.mark.parametrize(
    ("options", "key", "value"),
    [
        ({}, "INFERENCE_NUM_THREADS", "3"),
        ({"num_of_threads": "1"}, "INFERENCE_NUM_THREADS", "1"),
        ({"num_streams": 2}, "NUM_STREAMS", "2"),
        ({"device_id": 0}, "ENABLE_CPU_PINNING", "NO"),
        (
            {"load_config": '{"CPU": {"ENABLE_CPU_PINNING": true}, "GPU": {"A": 1}}'},
            "ENABLE_CPU_PINNING",
            "YES",
        ),
        ({"precision": "bfloat16"}, "INFERENCE_PRECISION_HINT", "bf16"),
        ({"device_type": "CPU_FP16"}, "INFERENCE_PRECISION_HINT", "f16"),
        ({"device_type": "CPU_FP32", "model_priority": "HIGH"}, "INFERENCE_PRECISION_HINT", "f32"),
    ],
)
def test_options_become_properties_that_openvino_accepts(options, key, value):
    assert properties(options, intra_op_num_threads=3)[key] == value
    assert support.run(PRODUCT, FEEDS, ("openvino", options))[0].shape == (8, 64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_type": "MYRIAD_FP16"}, "OpenVINO dropped Myriad and HDDL.*has CPU"),
        ({"device_type": "HETERO:HDDL,CPU"}, "OpenVINO dropped"),
        ({"device_type": "TPU"}, "this machine has CPU"),
        ({"device_type": "GPU,CPU"}, "a list such as"),
        ({"device_type": "CPU", "device_id": "GPU.1"}, "device_id"),
        ({"model_priority": "urgent"}, "it can be DEFAULT"),
        ({"enable_opencl_throttling": "maybe"}, "it can be False"),
        ({"reshape_input": "x[8,64"}, "must be like"),
        ({"reshape_input": "z[8,64]"}, "the model's inputs are"),
        ({"reshape_input": "x[1..4,64]"}, "does not suit input 'x'"),
        ({"load_config": "{"}, "cannot be read"),
        ({"load_config": "absent.json"}, "cannot be read"),
        ({"load_config": '{"NUM_STREAMS": 2}'}, "by device"),
        ({"load_config": {"CPU": {"NO_SUCH": 1}}}, "does not suit CPU.*NO_SUCH"),
        ({"precision": "int8"}, "it can be float32"),
        ({"device_type": "CPU_FP32", "precision": "FP16"}, "different precisions"),
        ({"num_streams": -1}, "whole number"),
        ({"num_of_threads": 10**6}, "at most"),
        ({"cache_dir": 3}, "cache_dir"),
        ({"context": "0"}, "does not support"),
        ({"threads": 2}, "has no option"),
    ],
)
def test_bad_options_are_errors(options, message):
    with pytest.raises(tercet.OptionError, match=message):
        support.session(PRODUCT, ("openvino", options))


@pytest.mark.parametrize("device", ["AUTO", "AUTO:CPU", "HETERO:CPU", "MULTI:CPU"])
def test_a_list_of_devices_computes_in_float32(device):
    proto = model("g (float[n, 64] x) => (y) { y = MatMul(x, w) }", w=normal(64, 64))
    session = support.session(proto, ("openvino", {"device_type": device}))
    for rows in (8, 3, 3):
        assert_matches_cpu(session, proto, {"x": normal(rows, 64)})


def test_load_config_reads_a_file(tmp_path):
    (path := tmp_path / "config.json").write_text('{"CPU": {"NUM_STREAMS": 2}}')
    assert properties({"load_config": str(path)})["NUM_STREAMS"] == "2"


def test_an_absent_device_is_an_error_that_lists_those_present():
    present = ", ".join(runtime.core().available_devices)
    with pytest.raises(tercet.ProviderError, match=rf"no device 'GPU\.9' here; it has {present}"):
        support.session(PRODUCT, ("openvino", {"device_type": "GPU.9"}))


def test_the_cache_tells_models_apart_by_their_weights(tmp_path):
    other = model("g (float[8, 64] x) => (y) { y = MatMul(x, w) }", w=normal(64, 64, seed=1))
    for proto in (PRODUCT, other, PRODUCT):
        (y,) = support.run(proto, FEEDS, ("openvino", {"cache_dir": tmp_path}))
        assert support.relative_error(y, support.run(proto, FEEDS)[0]) < 1e-6
    assert len(list(tmp_path.glob("*.blob"))) == 2


def run_python(code, home):
    """With OpenVINO's own exemptions for CI machines out of the way."""
    environment = {k: v for k, v in os.environ.items() if k not in ("CI", "TF_BUILD", "JENKINS_URL")}
    environment |= {"HOME": str(home), "LOCALAPPDATA": str(home)}
    command = [sys.executable, "-c", code]
    root = Path(tercet.__file__).parents[1]
    return subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, check=False)


def test_a_missing_install_names_the_fix(tmp_path):
    code = "import sys, tercet; sys.modules['openvino'] = None\n"
    code += "tercet.InferenceSession(b'', providers=['openvino'])"
    last_line = run_python(code, tmp_path).stderr.splitlines()[-1]
    assert "ProviderError" in last_line
    assert 'pip install ".[openvino]"' in last_line


# The hook stops an import that would have telemetry on, so a fault here cannot send anything.
WATCHED_RUN = """
import os, sys

def watch(event, arguments):
    unprotected = os.environ.get("OPENVINO_TELEMETRY_OPTOUT") != "1"
    reaches_out = event.startswith(("socket.connect", "socket.getaddr", "socket.send", "urllib.", "os.fork"))
    if reaches_out or (event == "import" and arguments[0].startswith("openvino") and unprotected):
        print(event, arguments, file=sys.stderr, flush=True)
        os._exit(1)

sys.addaudithook(watch)
del os.environ["OPENVINO_TELEMETRY_OPTOUT"]
import onnx, tercet

model = onnx.parser.parse_model('<opset_import: ["": 22]> g (float x) => (y) { y = Neg(x) }')
assert tercet.InferenceSession(model, providers=["openvino"]).run(None, {"x": 2.0}) == [-2]
assert "openvino" in sys.modules and not any(name.startswith("openvino_telemetry") for name in sys.modules)
"""


def test_nothing_is_sent_printed_or_left_in_the_home_folder(tmp_path):
    result = run_python(WATCHED_RUN, tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert list(tmp_path.iterdir()) == []
