"""Chains of maps and reductions on CUDA: one launch, in every regime, with the CPU provider's results."""

import ml_dtypes
import numpy as np
import pytest
import support
from cuda_audit import audit
from cuda_checked import checked, graph
from row_graphs import random_chain
from support import normal

import tercet
from gpu_ep.devices.emulated import SM_COUNT

EXPORTED_LAYER_NORM = """
    biased = Add(bias, x)  sum = Add(biased, residual)
    mean = ReduceMean<axes = [-1]>(sum)  centred = Sub(sum, mean)
    two = Constant<value_float = 2.0>()  squares = Pow(centred, two)  variance = ReduceMean<axes = [-1]>(squares)
    epsilon = Constant<value_float = 1e-5>()  padded = Add(variance, epsilon)  spread = Sqrt(padded)
    unit = Div(centred, spread)  scaled = Mul(unit, gain)  y = Add(scaled, shift)"""


def exported_layer_norm(*shape):
    vectors = {name: normal(shape[-1], seed=seed) for seed, name in enumerate(("bias", "gain", "shift"))}
    return graph(
        EXPORTED_LAYER_NORM, "y, sum", 14, x=normal(*shape), residual=normal(*shape, seed=1), **vectors
    )


def test_an_exported_layer_norm_takes_its_bias_and_residual_into_one_launch():
    report = checked(*exported_layer_norm(2, 70, 384))
    assert report.kernels == ["held"]
    assert report.sector_use > 0.98 and report.blocks[0] >= SM_COUNT


def test_new_shapes_share_a_kernel():
    shapes = [(2, 70, 384), (1, 1, 384), (1, 9, 8), (3, 2, 4096)]
    assert len({checked(*exported_layer_norm(*shape)).launches[0].kernel for shape in shapes}) == 1


@pytest.mark.parametrize(("dtype", "length"), [(np.float32, 9), (np.float16, 64)])
def test_a_scaled_and_masked_softmax_is_one_launch(dtype, length):
    body = "scaled = Div(x, root)  masked = Add(scaled, mask)  y = Softmax(masked)"
    mask = np.where(normal(2, 1, 1, length) > 0.5, -np.inf, 0).astype(dtype)
    x, root = normal(2, 3, length, length, dtype=dtype), np.array([0.3], dtype)
    report = checked(*graph(body, x=x, mask=mask, root=root))
    assert report.kernels == ["held"] and report.block_sector_use > 0.75


IMAGE = {"x": normal(2, 8, 5, 4), "gain": normal(8), "shift": normal(8, seed=1)}
TOKENS = {"x": normal(2, 3, 16), "gain": normal(16), "shift": normal(16, seed=1)}
CHANNELS_LAST = (
    "t = Transpose<perm = [0, 3, 1, 2]>(x)  n = {}(t, gain, shift)  y = Transpose<perm = [0, 2, 3, 1]>(n)"
)
NORMALISATIONS = {
    "LogSoftmax down columns": graph("y = LogSoftmax<axis = 1>(x)", x=IMAGE["x"]),
    "Layer": graph("y, mean, inverse = LayerNormalization(x, gain, shift)", "y, mean, inverse", **TOKENS),
    "RMS": graph(
        "y = RMSNormalization(x, gain)", **{k: TOKENS[k].astype(ml_dtypes.bfloat16) for k in ("x", "gain")}
    ),
    "Skip": graph(
        "y, m, i, sum = com.microsoft.SkipLayerNormalization(x, skip, gain, shift, shift)",
        "y, sum",
        skip=normal(2, 3, 16, seed=2),
        **TOKENS,
    ),
    "Instance": graph("y = InstanceNormalization(x, gain, shift)", **IMAGE),
    "Group and SiLU": graph(
        "n = GroupNormalization<num_groups = 2>(x, gain, shift)  s = Sigmoid(n)  y = Mul(n, s)", **IMAGE
    ),
    "Instance in NHWC": graph(
        CHANNELS_LAST.format("InstanceNormalization"), **IMAGE | {"x": normal(2, 5, 4, 8)}
    ),
    "Group in NHWC": graph(
        CHANNELS_LAST.format("GroupNormalization<num_groups = 2>"), **IMAGE | {"x": normal(2, 5, 4, 8)}
    ),
}


@pytest.mark.parametrize("name", NORMALISATIONS)
def test_a_normalisation_is_one_launch(name):
    assert checked(*NORMALISATIONS[name]).kernels == ["held"]


@pytest.mark.parametrize(
    ("shape", "axis", "kernels"),
    [
        ((3, 5000), 1, ["streamed"]),
        ((1, 550_000), 1, ["reduce_part", "reduce_part", "finish_part"]),
        ((2, 4501, 3), 1, ["reduce_part", "reduce_part", "finish_part"]),
    ],
)
def test_long_rows_are_streamed_or_cut_into_parts(shape, axis, kernels):
    report = checked(*graph(f"y = Softmax<axis = {axis}>(x)", x=normal(*shape)))
    assert report.kernels == kernels and report.block_sector_use > 0.7
    assert shape[1] < 100_000 or min(report.blocks) >= SM_COUNT


def test_a_chain_keeps_each_rounding_to_16_bits():
    body = "up = Add(x, big)  down = Sub(up, big)  top = ReduceMax<axes = [1]>(down)  y = Sub(down, top)"
    proto, feeds = graph(body, opset=13, x=normal(4, 16, dtype=np.float16), big=np.array([512], np.float16))
    report, rounded = audit(proto, feeds), feeds["x"] + feeds["big"] - feeds["big"]
    assert report.kernels == ["held"]
    np.testing.assert_array_equal(report.outputs[0], rounded - rounded.max(1, keepdims=True))


@pytest.mark.parametrize("seed", range(3))
def test_random_chains_match_the_cpu(seed):
    checked(*random_chain(seed, nodes=4))


TABLES = {"words": normal(50, 16), "places": normal(9, 16), "kinds": normal(2, 16), "gain": normal(16)}
EMBEDDINGS = {
    "fused": "y = com.microsoft.EmbedLayerNormalization(ids, segments, words, places, kinds, gain, gain)",
    "exported": """word = Gather(words, ids)  kind = Gather(kinds, segments)
        first = Constant<value_ints = [0, 1, -7, 3, 4]>()  place = Gather(places, first)
        both = Add(word, kind)  all = Add(both, place)  y = LayerNormalization(all, gain)""",
}


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_embeddings_are_looked_up_by_their_normalisation(name):
    ids = np.random.default_rng(0).integers(0, 50, (3, 5), np.int32)
    proto, feeds = graph(EMBEDDINGS[name], constants=TABLES, ids=ids, segments=ids % 2)
    assert checked(proto, feeds).kernels == ["held"]
    session = support.session(proto, support.cuda())
    ids[2, 4] = 50
    with pytest.raises(
        tercet.InputError, match=r"(Gather|EmbedLayerNormalization).*index 50 is out of range"
    ):
        session.run(None, feeds)


def test_an_index_is_checked_even_if_its_row_is_sliced_away():
    body = "word = Gather(words, ids)  some = Slice(word, zero, two)  y = Softmax(some)"
    constants = {"words": TABLES["words"], "zero": np.array([0]), "two": np.array([2])}
    with pytest.raises(tercet.InputError, match="index 50 is out of range"):
        support.run(*graph(body, constants=constants, ids=np.array([1, 2, 50])), support.cuda())
