import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import support
from openvino_harness import assert_matches_cpu, check, mixed_session, regions_of, without_reruns
from support import model, normal

import tercet
from ov_ep import models, region
from ov_ep.translate import translate

NETWORK = model(
    "g (float[n, c, h, w] x) => (y) { a = Conv(x, weights) y = Relu(a) }", weights=normal(8, 4, 3, 3)
)


@pytest.fixture
def compiled_shapes(monkeypatch):
    shapes = []

    def recording(recipe, *rest):
        shapes.append(next(iter(recipe.inputs.values())))
        return translate(recipe, *rest)

    monkeypatch.setattr(models, "translate", recording)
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
        negated = Neg(tail)
        y = Concat<axis = 0>(x, negated)
    }""")
    check(proto, reruns=True, x=normal(3, 2))
    assert compiled_shapes == []


def test_only_a_few_repeated_shapes_get_a_static_model(compiled_shapes):
    session = support.session(NETWORK, "openvino")
    shapes = [(batch, 4, 5, 5) for batch in range(1, models.MAX_STATIC_MODELS + 3)]
    for shape in shapes * 3:
        assert_matches_cpu(session, NETWORK, {"x": normal(*shape)})
    assert compiled_shapes == [shapes[0], (None,) * 4, *shapes[1 : models.MAX_STATIC_MODELS]]


def test_a_shape_that_keeps_coming_takes_the_place_of_an_idle_one(compiled_shapes):
    session = support.session(NETWORK, "openvino")
    for batch in [*range(1, models.MAX_STATIC_MODELS + 1)] * 2:
        session.run(None, {"x": normal(batch, 4, 5, 5)})
    del compiled_shapes[:]
    busy, idle = ({"x": normal(batch, 4, 5, 5)} for batch in (9, 1))
    for _ in range(2 * region.CALLS_BEFORE_EVICTING):
        session.run(None, busy)
    assert compiled_shapes == [(9, 4, 5, 5)]
    assert_matches_cpu(session, NETWORK, busy)
    assert_matches_cpu(session, NETWORK, idle)


def test_shapes_that_take_turns_do_not_evict_each_other(compiled_shapes):
    session = support.session(NETWORK, "openvino")
    for batch in [*range(1, models.MAX_STATIC_MODELS + 3)] * 2 * region.CALLS_BEFORE_EVICTING:
        session.run(None, {"x": normal(batch, 4, 5, 5)})
    assert len(compiled_shapes) == models.MAX_STATIC_MODELS + 1


def test_settings_that_never_repeat_stop_causing_compilation(compiled_shapes):
    proto = model("g (float[2] x, int64[1] repeats) => (y) { y = Tile(x, repeats) }")
    session = support.session(proto, "openvino")
    for count in range(1, 12):
        assert_matches_cpu(session, proto, {"x": normal(2), "repeats": np.array([count])}, reruns=True)
    assert len(compiled_shapes) == 1 + models.MAX_DYNAMIC_MODELS
    assert "too many values" in session.explain()[0].reason


def test_a_graph_without_a_dynamic_model_gets_static_ones(compiled_shapes):
    proto = model("g (float[a, b, c] x) => (y) { s = Squeeze(x) y = LogSoftmax(s) }")
    session, shapes = support.session(proto, "openvino"), [(2, 1, 3), (1, 4, 3), (2, 2, 2)]
    for shape in shapes:
        assert_matches_cpu(session, proto, {"x": normal(*shape)})
    assert compiled_shapes == [shapes[0], (None,) * 3, *shapes[1:]]


def test_without_dynamic_shapes_each_shape_gets_a_static_model(compiled_shapes):
    session = mixed_session(NETWORK, disable_dynamic_shapes="True")
    shapes = [(batch, 4, 5, 5) for batch in (*range(1, models.MAX_STATIC_MODELS + 2), 1)]
    for shape in shapes:
        assert_matches_cpu(session, NETWORK, {"x": normal(*shape)})
    assert compiled_shapes == shapes


def test_reshape_input_compiles_when_the_session_is_made(compiled_shapes):
    session = mixed_session(NETWORK, reshape_input="x[2,4,5,5]")
    assert compiled_shapes == [(2, 4, 5, 5)]
    assert_matches_cpu(session, NETWORK, {"x": normal(2, 4, 5, 5)})
    assert len(compiled_shapes) == 1


def test_reshape_input_bounds_the_dynamic_model(compiled_shapes):
    session = mixed_session(NETWORK, reshape_input="x[1..4, 4, 5, 5]")
    with pytest.raises(tercet.InputError, match=r"'x' has shape \[5, 4, 5, 5\].*allows \[1..4, 4, 5, 5\]"):
        session.run(None, {"x": normal(5, 4, 5, 5)})
    for batch in (1, 3):
        assert_matches_cpu(session, NETWORK, {"x": normal(batch, 4, 5, 5)})
    assert compiled_shapes == [(1, 4, 5, 5), ((1, 4), 4, 5, 5)]


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Identity(x) b = Neg(x)",
        "a = Max(x) b = Min(x)",
        "a = Neg(x) b = Neg(x)",
        "a = Neg(x) b = Identity(a)",
        "n = Neg(x) a = Mul(x, one) b = Transpose(n)",
        "a = Cast<to = 1>(x) b = Shape(x)",
    ],
)
def test_outputs_that_openvino_merges_are_still_apart(nodes):
    proto = model(f"g (float[n] x) => (a, b) <float one = {{1}}> {{ {nodes} }}")
    session = support.session(proto, "openvino")
    for size in (3, 1 << 15, 5, 5):
        x = normal(size)
        assert_matches_cpu(session, proto, {"x": x})
        a, b = session.run(None, {"x": x})
        assert not (np.shares_memory(a, b) or np.shares_memory(a, x))
        np.testing.assert_array_equal(x, normal(size))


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


@pytest.mark.parametrize("size", [64, 1 << 16])
def test_later_calls_change_neither_inputs_nor_results(size):
    session = support.session(model("g (float[n] x) => (y) { y = Neg(x) }"), "openvino")
    inputs = [normal(size, seed=seed) for seed in range(3)]
    inputs[1].flags.writeable = False
    with without_reruns():
        results = [session.run(None, {"x": x})[0] for x in inputs]
    del session
    gc.collect()
    for seed, (x, y) in enumerate(zip(inputs, results)):
        np.testing.assert_array_equal(x, normal(size, seed=seed))
        np.testing.assert_array_equal(y, -x)


def test_weights_are_shared_with_openvino(monkeypatch):
    monkeypatch.setattr(models, "Executable", mock.Mock())
    (whole,) = regions_of(mixed_session(NETWORK, reshape_input="x[1,4,5,5]"))
    weights = whole.nodes[0].inputs[1].const_value.numpy()
    translated = models.Executable.call_args.args[0]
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

    monkeypatch.setattr(models, "Executable", fail)


def test_a_region_that_does_not_compile_runs_on_the_cpu_with_one_warning(failing_compiler):
    session = mixed_session(NETWORK)
    with pytest.warns(tercet.ProviderWarning, match="Conv node.*no kernel") as caught:
        for _ in range(2):
            assert_matches_cpu(session, NETWORK, {"x": normal(1, 4, 5, 5)}, reruns=True)
    assert len(caught) == 1
    assert all("OpenVINO failed: no kernel" in row.reason for row in session.explain())


def test_a_region_that_does_not_compile_is_an_error_under_strict(failing_compiler):
    with pytest.raises(tercet.ProviderError, match="no kernel"):
        support.run(NETWORK, {"x": normal(1, 4, 5, 5)}, "openvino")
