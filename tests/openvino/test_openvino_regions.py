import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import support
from openvino_harness import assert_matches_cpu, check, mixed_session, without_reruns
from support import model, normal

import tercet
from ov_ep import region
from ov_ep.translate import translate

NETWORK = model(
    "g (float[n, c, h, w] x) => (y) { a = Conv(x, weights) y = Relu(a) }", weights=normal(8, 4, 3, 3)
)


@pytest.fixture
def compiled_shapes(monkeypatch):
    shapes = []

    def recording(*arguments):
        shapes.append(arguments[1][0])
        return translate(*arguments)

    monkeypatch.setattr(region, "translate", recording)
    return shapes


@pytest.mark.parametrize("shape", [(1, 3, 5, 5), (1, 4, 2, 2)])
def test_bad_shapes_give_the_cpu_providers_error_and_never_reach_openvino(shape, compiled_shapes):
    messages = []
    for provider in ("cpu", "openvino"):
        with pytest.raises(tercet.InputError, match="Conv node") as caught:
            support.run(NETWORK, {"x": normal(*shape)}, provider)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
    assert compiled_shapes == []


def test_empty_inputs_run():
    check(NETWORK, reruns=True, x=normal(0, 4, 5, 5))


def test_an_empty_tensor_inside_a_region_never_reaches_openvino(compiled_shapes):
    proto = model("""g (float[n, 2] x) => (y) <int64[1] start = {5}, int64[1] end = {9}> {
        tail = Slice(x, start, end)
        y = Concat<axis = 0>(x, tail)
    }""")
    check(proto, reruns=True, x=normal(3, 2))
    assert compiled_shapes == []


def test_only_a_few_repeated_shapes_get_a_static_model(compiled_shapes):
    session = support.session(NETWORK, "openvino")
    shapes = [(batch, 4, 5, 5) for batch in range(1, region.MAX_STATIC_MODELS + 3)]
    for shape in shapes * 3:
        assert_matches_cpu(session, NETWORK, {"x": normal(*shape)})
    assert compiled_shapes == [shapes[0], (None,) * 4, *shapes[1 : region.MAX_STATIC_MODELS]]


def test_names_and_repeated_outputs_do_not_matter():
    proto = model("""g (float[3] v1, float[3] v0) => (a, b, c, d, float[3] v0, a, float[1] k)
    <float[1] k = {2}> {
        a = Dropout(v1)
        b = Sum(v0)
        c = Identity(a)
        d = Sub(v0, v1)
    }""")
    feeds = {"v0": normal(3), "v1": normal(3, seed=1)}
    check(proto, **feeds)
    arrays = [*feeds.values(), *support.run(proto, feeds, "openvino")]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


def test_later_calls_change_neither_inputs_nor_results():
    session = support.session(model("g (float[64] x) => (y) { y = Neg(x) }"), "openvino")
    inputs = [normal(64, seed=seed) for seed in range(3)]
    inputs[1].flags.writeable = False
    with without_reruns():
        results = [session.run(None, {"x": x})[0] for x in inputs]
    del session
    gc.collect()
    for seed, (x, y) in enumerate(zip(inputs, results)):
        np.testing.assert_array_equal(x, normal(64, seed=seed))
        np.testing.assert_array_equal(y, -x)


def test_weights_are_shared_with_openvino():
    ((whole, _),) = support.session(NETWORK, "openvino")._executor.compiled
    weights = whole.nodes[0].inputs[1].const_value.numpy()
    translated = translate(whole, [(1, 4, 5, 5)], whole.outputs)
    constants = [op.data for op in translated.get_ops() if op.get_type_name() == "Constant"]
    assert any(np.shares_memory(weights, constant) for constant in constants)


def test_concurrent_calls_get_their_own_results():
    session = support.session(NETWORK, "openvino")
    feeds = [{"x": normal(1 + seed % 3, 4, 16, 16, seed=seed)} for seed in range(48)]
    with without_reruns(), ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed)[0], feeds))
    reference = support.session(NETWORK)
    for feed, result in zip(feeds, results):
        assert support.relative_error(result, reference.run(None, feed)[0]) < 1e-6


@pytest.fixture
def failing_compiler(monkeypatch):
    def fail(*_):
        raise RuntimeError("no kernel")

    monkeypatch.setattr(region, "Executable", fail)


def test_a_region_that_does_not_compile_runs_on_the_cpu_with_one_warning(failing_compiler):
    session = mixed_session(NETWORK)
    with pytest.warns(tercet.ProviderWarning, match="Conv node.*no kernel") as caught:
        for _ in range(2):
            assert_matches_cpu(session, NETWORK, {"x": normal(1, 4, 5, 5)}, reruns=True)
    assert len(caught) == 1


def test_a_region_that_does_not_compile_is_an_error_under_strict(failing_compiler):
    with pytest.raises(tercet.ProviderError, match="no kernel"):
        support.run(NETWORK, {"x": normal(1, 4, 5, 5)}, "openvino")
