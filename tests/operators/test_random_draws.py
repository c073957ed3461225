"""Random operators: their distributions, and that each call draws afresh."""

import math

import numpy as np
import pytest
import support
from single_node import PROVIDERS, node_model, run_node

import tercet

COUNT = 40_000
# Kolmogorov and Smirnov's bound, which a fair sample passes 999 times in 1,000.
MAX_GAP = 1.95 / math.sqrt(COUNT)


def gap_from_uniform(shares):
    return abs(np.sort(shares, axis=None) - np.linspace(0, 1, COUNT)).max()


@pytest.mark.parametrize(
    ("dtype", "provider"), [(np.float32, "cpu"), (np.float64, "cpu"), (np.float32, "cuda")]
)
def test_distributions(dtype, provider):
    like = np.zeros((200, COUNT // 200), dtype)
    uniform = run_node("RandomUniformLike <low = -1.0, high = 3.0, seed = 1.0>", like, provider=provider)
    normal = run_node("RandomNormalLike <mean = 5.0, scale = 2.0, seed = 2.0>", like, provider=provider)
    assert (uniform.shape, uniform.dtype) == (normal.shape, normal.dtype) == (like.shape, dtype)
    assert gap_from_uniform((uniform + 1) / 4) < MAX_GAP
    assert gap_from_uniform((1 + np.vectorize(math.erf)((normal - 5) / math.sqrt(8))) / 2) < MAX_GAP
    assert abs(np.corrcoef(normal.flat[1:], normal.flat[:-1])[0, 1]) < 0.02


def test_float16_never_reaches_the_upper_end():
    draws = run_node(f"RandomUniform <shape = [{COUNT}], dtype = 10, seed = 0.0>", output=np.float16)
    assert (draws.dtype, draws.min(), draws.max()) == (np.float16, 0, 1 - 2**-11)


@pytest.mark.parametrize("seed", ["", ", seed = 0.0"])
def test_runs_differ_and_a_seed_repeats_the_series(seed):
    proto, _ = node_model(f"RandomNormal <shape = [4, 50]{seed}>", [], np.float32)
    first, second = (
        [s.run(None, {})[0] for _ in range(2)] for s in (support.session(proto), support.session(proto))
    )
    assert not np.array_equal(*first)
    assert np.array_equal(first, second) == bool(seed)


def test_each_iteration_of_a_loop_draws_afresh():
    proto = support.model("""g (int64 n) => (float[n, 50] y) {
        y = Loop(n, "") <body = b (int64 i, bool go) => (bool on, float[50] drawn) {
            on = Identity(go)
            drawn = RandomUniform <shape = [50], seed = 1.0> ()
        }>
    }""")
    assert len(np.unique(support.run(proto, {"n": np.array(3)})[0], axis=0)) == 3


def test_bernoulli_gives_one_with_the_given_chance():
    chances = np.repeat(np.float32([[0], [0.2], [1]]), COUNT, axis=1)
    shares = run_node("Bernoulli <dtype = 9, seed = 3.0>", chances, output=np.bool_).mean(axis=1)
    assert shares.tolist() == [0, pytest.approx(0.2, abs=0.01), 1]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_dropout_follows_its_flag(provider):
    proto = support.model(
        "g (float[n] x, float r, bool t) => (float[n] y, bool[n] m) { y, m = Dropout <seed = 1> (x, r, t) }"
    )
    session, x = support.session(proto, PROVIDERS[provider]), support.normal(COUNT)

    def run(ratio, training):
        return session.run(None, {"x": x, "r": np.array(ratio, np.float32), "t": np.array(training)})

    y, mask = run(0.75, True)
    assert mask.mean() == pytest.approx(0.25, abs=0.01)
    np.testing.assert_array_equal(y, x * mask * 4)
    y, mask = run(0.75, False)
    assert mask.all() and np.array_equal(y, x)
    with pytest.raises(tercet.Error, match="ratio"):
        run(1, True)


def test_the_mask_has_the_input_type_before_opset_10():
    proto = support.model("g (float[n] x) => (float[n] y, float[n] m) { y, m = Dropout(x) }", 9)
    mask = support.run(proto, {"x": support.normal(3)})[1]
    assert (mask.dtype, mask.tolist()) == (np.float32, [1, 1, 1])


@pytest.mark.parametrize(
    ("attributes", "cause"), [("shape = [-1]", "negative"), ("shape = [2], dtype = 99", "99")]
)
def test_faults_are_named(attributes, cause):
    with pytest.raises(tercet.Error, match=cause):
        run_node(f"RandomNormal <{attributes}>", output=np.float32)
