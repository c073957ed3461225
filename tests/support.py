"""Shared by the tests: models from ONNX text, provider lists and the peer."""

import os

import numpy as np
import onnx

import tercet

ON_HARDWARE = os.environ.get("TERCET_TEST_GPU") == "1"
LAYOUTS = ("NCHW", "NHWC")


def model(text, opset=22, **initializers):
    """A model from a graph in ONNX text, with arrays as further initializers."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]>\n{text}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in initializers.items())
    return proto


def cpu(layout="auto"):
    return ("cpu", {"layout": layout})


def cuda(layout="auto", **options):
    """The emulator, or the GPU when TERCET_TEST_GPU=1."""
    return ("cuda", {"layout": layout, "emulate": not ON_HARDWARE, **options})


def session(proto, provider="cpu", **options):
    """A session in which falling back to another provider is an error."""
    return tercet.InferenceSession(proto, tercet.SessionOptions(providers=[provider], strict=True, **options))


def run(proto, feeds, provider="cpu", **options):
    return session(proto, provider, **options).run(None, feeds)


def ort_session(proto, optimize=True):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = proto.SerializeToString() if isinstance(proto, onnx.ModelProto) else proto
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run_ort(proto, feeds, optimize=True):
    return ort_session(proto, optimize).run(None, feeds)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def relative_error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)
