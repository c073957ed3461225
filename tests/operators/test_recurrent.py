"""RNN, GRU and LSTM."""

import numpy as np
import pytest
from indexing_support import assert_matches_ort, attributes, graph
from support import cuda, normal, relative_error, run, run_ort, session

import tercet

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
BATCH, FEATURES, HIDDEN = 3, 5, 20


def layer(kind, steps=6, lengths=None, dtype=np.float32, peepholes=False, **given):
    sides, width = 1 + (given.get("direction") == "bidirectional"), GATES[kind] * HIDDEN
    states = ["h", "c"][: 1 + (kind == "LSTM")]
    feeds = {"x": normal(steps, BATCH, FEATURES)}
    feeds |= {name: normal(sides, BATCH, HIDDEN, seed=ord(name)) for name in states}
    shapes = {"w": (width, FEATURES), "r": (width, HIDDEN), "b": (2 * width,), "p": (3 * HIDDEN,)}
    weights = {name: (normal(sides, *shape) / 4).astype(dtype) for name, shape in shapes.items()}
    feeds = {
        name: (a.swapaxes(0, 1) if given.get("layout") else a).astype(dtype) for name, a in feeds.items()
    }
    feeds |= {"n": np.int32(lengths)} if lengths else {}
    inputs = ", ".join(["x, w, r, b", "n" if lengths else "", *states, *["p"] * peepholes])
    outputs = ["y", *(f"y_{name}" for name in states)]
    body = f"[layer] {', '.join(outputs)} = {kind}{attributes(hidden_size=HIDDEN, **given)}({inputs})"
    return graph(body, feeds, outputs=" ".join(outputs), **weights), feeds


@pytest.mark.parametrize("lengths", [None, [6, 2, 0]], ids=["whole", "ragged"])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("kind", GATES)
def test_directions_and_lengths(kind, direction, lengths):
    assert_matches_ort(*layer(kind, lengths=lengths, direction=direction), tolerance=1e-5)


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        ("LSTM", {"peepholes": True, "clip": 0.7}),
        ("LSTM", {"input_forget": 1}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.7}),
        ("RNN", {"activations": ["Relu"], "clip": 0.7}),
        (
            "LSTM",
            {
                "direction": "bidirectional",
                "activations": ["HardSigmoid", "Softsign", "LeakyRelu", "Sigmoid", "ScaledTanh", "Elu"],
                "activation_alpha": [0.3, 0.1, 0.9, 1.2],
                "activation_beta": [0.4, 0.8],
            },
        ),
        (
            "GRU",
            {
                "direction": "bidirectional",
                "activations": ["Affine", "Softplus", "Sigmoid", "ThresholdedRelu"],
                "activation_alpha": [0.05, 0.3],
                "activation_beta": [0.5],
            },
        ),
    ],
)
def test_options(kind, given):
    assert_matches_ort(*layer(kind, **given), tolerance=1e-5)


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_cuda_inherits_it(kind):
    assert_matches_ort(*layer(kind, 3, [3, 1, 0], direction="reverse"), cuda(), tolerance=1e-5)


def test_batch_first_is_the_same_layer():
    given = {"lengths": [4, 6, 1], "direction": "bidirectional"}
    (y, *states), (expected, *expected_states) = (
        run(*layer("LSTM", layout=1, **given)),
        run_ort(*layer("LSTM", **given)),
    )
    np.testing.assert_allclose(y, expected.transpose(2, 0, 1, 3), atol=1e-5)
    np.testing.assert_allclose(states, np.swapaxes(expected_states, 1, 2), atol=1e-5)


def test_float16_is_rounded_only_at_the_end():
    for half, single in zip(run(*layer("LSTM", 40, dtype=np.float16)), run_ort(*layer("LSTM", 40))):
        assert half.dtype == np.float16
        assert relative_error(half.astype(np.float32), single) < 1e-3


def test_no_steps_end_in_zeros_as_a_length_of_zero_does():
    y, *states = run(*layer("LSTM", 0))
    assert y.shape == (0, 1, BATCH, HIDDEN)
    np.testing.assert_array_equal(states, np.zeros((2, 1, BATCH, HIDDEN), np.float32), strict=True)


def test_a_long_sequence_needs_no_more_kernels_or_weights_than_a_short_one():
    proto, short = layer("LSTM", 3)
    _, long = layer("LSTM", 300)
    ready, used = session(proto), []
    for feeds in (short, long):
        launches = [launch for _, launch in ready._executor.shortcut(list(feeds.values())).steps]
        factors = [launch.arguments["factors"][1] for launch in launches if "factors" in launch.arguments]
        used.append(({launch.kernel for launch in launches}, {tensor.buffer for tensor in factors}))
    assert used[0] == used[1]
    np.testing.assert_allclose(ready.run(None, long)[0], run_ort(proto, long)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"n": np.int32([6, 7, 1])}, "7 is out of range"),
        ({"n": np.int32([6, -1, 1])}, "out of range"),
        ({"n": np.int32([6])}, r"sequence_lens must have shape \[3\]"),
        ({"h": normal(1, 2, HIDDEN)}, "initial_h must have shape"),
        ({"x": normal(6, BATCH, 4)}, "W must have shape"),
    ],
)
def test_bad_inputs_name_the_node(changed, cause):
    proto, feeds = layer("RNN", lengths=[6, 6, 6])
    with pytest.raises(tercet.InputError, match=f"node 'layer'.*{cause}"):
        run(proto, feeds | changed)
