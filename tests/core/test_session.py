import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import model, normal, session

import tercet

TWO_OUTPUTS = model("g (float[N, 3] x) => (float[N, 3] a, float[N, 3] b) { a = Relu(x) b = Neg(x) }")
no_gpu = pytest.mark.skipif(tercet.registry.works(tercet.registry.CUDA), reason="this machine has a GPU")


def test_inputs_and_outputs_are_described_as_in_onnx_runtime():
    described = session(TWO_OUTPUTS)
    assert [(i.name, i.type, i.shape) for i in described.get_inputs()] == [("x", "tensor(float)", ["N", 3])]
    assert [(o.name, o.shape) for o in described.get_outputs()] == [("a", ["N", 3]), ("b", ["N", 3])]


def test_outputs_come_in_the_order_asked_for():
    x = normal(2, 3)
    b, a = session(TWO_OUTPUTS).run(["b", "a"], {"x": x})
    np.testing.assert_array_equal([a, b], [np.maximum(x, 0), -x])


@pytest.mark.parametrize(
    ("names", "feed", "cause"),
    [
        (None, {"z": normal(2, 3)}, r"no input 'z'.*\['x'\]"),
        (None, {"x": normal(2, 3), "z": normal(1)}, "no input 'z'"),
        (None, {}, r"no value.*\['x'\]"),
        (None, [normal(2, 3)], "must be a dict"),
        (None, {"x": normal(2, 3, dtype=np.float64)}, "'x' must be float32, and is float64"),
        (None, {"x": None}, "'x' must be float32, and is NoneType"),
        (None, {"x": [[1, 2, 3], [1]]}, "'x' must be float32"),
        (None, {"x": normal(2, 4)}, r"'x' must have shape \['N', 3\], and has \[2, 4\]"),
        (None, {"x": normal(3)}, "must have shape"),
        (["c"], {"x": normal(2, 3)}, r"\['c'\].*\['a', 'b'\]"),
        ("a", {"x": normal(2, 3)}, "pass None, or a list"),
    ],
)
def test_a_bad_call_is_named_and_the_session_still_works(names, feed, cause):
    ready, x = session(TWO_OUTPUTS), normal(2, 3)
    ready.run(None, {"x": x})
    with pytest.raises(tercet.InputError, match=cause):
        ready.run(names, feed)
    np.testing.assert_array_equal(ready.run(["b"], {"x": x})[0], -x)


def test_shapes_that_a_node_cannot_take_name_the_node():
    ready = session(model("g (float[A] x, float[B] z) => (float[?] y) { [sum] y = Add(x, z) }"))
    with pytest.raises(tercet.InputError, match=r"Add node 'sum'.*\[2\] and \[3\]"):
        ready.run(None, {"x": normal(2), "z": normal(3)})


def test_feeds_may_be_lists_or_arrays_that_lie_any_way():
    ready, x = session(TWO_OUTPUTS), normal(4, 3)
    frozen = x.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(4, 3)
    for feed in (
        x,
        x.tolist(),
        np.asfortranarray(x),
        x[::-1].copy()[::-1],
        frozen,
        unaligned,
        x.astype(">f4"),
    ):
        np.testing.assert_array_equal(ready.run(["b"], {"x": feed})[0], -x)


def test_the_batch_can_change_from_call_to_call():
    ready = session(TWO_OUTPUTS)
    for batch in (1, 300, 0, 2, 1):
        np.testing.assert_array_equal(ready.run(["b"], {"x": normal(batch, 3)})[0], -normal(batch, 3))


def test_outputs_never_share_memory_with_anything():
    proto = model(
        """g (float[2] x) => (float[2] x, float[2] w, float[2] same, float[2] y, float[1, 2] view, float[2] y) {
            same = Identity(x)
            y = Neg(x)
            view = Flatten<axis=0>(y)
        }""",
        w=np.float32([5, 6]),
    )
    ready, x = session(proto), np.float32([1, 2])
    for _ in range(2):
        for result, values in zip(ready.run(None, {"x": x}), ([1, 2], [5, 6], [1, 2], *[[-1, -2]] * 3)):
            assert result.reshape(-1).tolist() == values
            result[...] = 0
    assert x.tolist() == [1, 2]


def test_a_large_output_and_its_views_survive_later_calls():
    ready = session(TWO_OUTPUTS)
    kept = [ready.run(["b"], {"x": np.full((20000, 3), i, np.float32)})[0][5:].T for i in range(6)]
    assert [np.unique(view).tolist() for view in kept] == [[-i] for i in range(6)]


def test_threads_share_a_session():
    w = normal(64, 64)
    ready = session(
        model("g (float[N, 64] x) => (float[N, 64] y) { h = MatMul(x, w) y = MatMul(h, w) }", w=w)
    )
    inputs = [normal(rows, 64, seed=seed) for seed in range(30) for rows in (3, 200, 901)]
    expected = [ready.run(None, {"x": x})[0] for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: ready.run(None, {"x": x})[0], inputs))
    assert all(np.array_equal(a, b) for a, b in zip(results, expected))


def test_cpu_is_always_available_and_always_last():
    assert tercet.get_available_providers()[-1] == "CPUExecutionProvider"
    assert tercet.InferenceSession(TWO_OUTPUTS).get_providers()[-1] == "CPUExecutionProvider"


@pytest.mark.parametrize(
    ("providers", "cause"),
    [
        (["cdua"], "unknown provider 'cdua'.*Did you mean 'cuda'"),
        ("cpu", "must be a list"),
        ([("cpu", {"layuot": "NHWC"})], "no option 'layuot'"),
        ([("cpu", {"layout": "CHWN"})], "auto, NCHW, NHWC"),
        ([("cuda", {"layuot": "NHWC"}), "cpu"], "no option 'layuot'"),
    ],
)
def test_a_mistake_in_the_provider_list_is_an_error(providers, cause):
    with pytest.raises(tercet.OptionError, match=cause):
        tercet.InferenceSession(TWO_OUTPUTS, providers=providers)


def test_an_unusable_provider_is_skipped_with_one_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ready = tercet.InferenceSession(TWO_OUTPUTS, providers=["CoreMLExecutionProvider", "cpu"])
    assert [(w.category, "CoreML" in str(w.message)) for w in caught] == [(tercet.ProviderWarning, True)]
    assert ready.get_providers() == ["CPUExecutionProvider"]


@no_gpu
def test_cuda_alone_without_a_gpu_says_what_is_missing():
    with pytest.raises(
        tercet.ProviderError, match=r"CUDAExecutionProvider cannot be used.*(driver|GPU|install)"
    ):
        tercet.InferenceSession(TWO_OUTPUTS, providers=["cuda"])


def test_provider_options_can_be_a_separate_list():
    ready = tercet.InferenceSession(TWO_OUTPUTS, providers=["cpu"], provider_options=[{"layout": "NHWC"}])
    assert ready.get_provider_options() == {"CPUExecutionProvider": {"layout": "NHWC"}}
