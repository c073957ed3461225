"""The normalisations, attention and ONNX Runtime's fused layers, against ONNX Runtime."""

import numpy as np
import pytest
import support
from reduction_graphs import assert_matches_ort, ints, run, whole_numbers
from support import normal

import tercet

IMAGE = {
    "x": normal(2, 6, 5, 7),
    "g": normal(6),
    "b": normal(6, seed=1),
    "row": normal(7),
    "plane": normal(5, 7),
}
BATCH, LENGTH, PAST, HEADS, WIDTH = 2, 5, 3, 2, 16
TOKENS = normal(BATCH, LENGTH, WIDTH)
PROJECTION = {"x": TOKENS, "w": normal(WIDTH, 3 * WIDTH) / 4, "b": normal(3 * WIDTH)}


def floats(names):
    return ", ".join(f"float[] {name}" for name in names.split())


@pytest.mark.parametrize(
    ("node", "outputs", "opset"),
    [
        ("y, m, r = LayerNormalization<axis = 2>(t, plane, plane)", "y m r", 17),
        ("y, m, r = LayerNormalization<epsilon = 0.1>(t, row)", "y m r", 12),
        ("y, r = SimplifiedLayerNormalization(t, row)", "y r", 14),
        ("y = RMSNormalization<axis = -2>(t, plane)", "y", 23),
        ("y = InstanceNormalization(t, g, b)", "y", 11),
        ("y = GroupNormalization<num_groups = 2>(t, g, b)", "y", 21),
        ("y = LpNormalization<axis = 1, p = 1>(t)", "y", 11),
        ("y = MeanVarianceNormalization(t)", "y", 13),
        ("y = LRN<size = 3, alpha = 0.5>(t)", "y", 13),
        ("y, m, r = BatchNormalization<training_mode = 1, momentum = 0.7>(t, g, b, b, g)", "y m r", 15),
    ],
)
def test_normalisations_of_a_transposed_input(node, outputs, opset):
    feeds = IMAGE | {"x": np.ascontiguousarray(IMAGE["x"].transpose(0, 2, 3, 1))}
    assert_matches_ort(f"t = Transpose<perm = [0, 3, 1, 2]>(x) {node}", floats(outputs), opset, **feeds)


def test_a_large_mean_does_not_cancel_the_variance():
    x = normal(3, 64) + 1000
    exact = x.astype(np.float64)
    expected = (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 1e-5)
    (y,) = run("y = LayerNormalization(x, g)", x=x, g=np.ones(64, np.float32))
    np.testing.assert_allclose(y, expected, atol=2e-4)


def test_float16_statistics_do_not_overflow():
    x = np.tile(np.float16([60000, -60000]), (2, 16))
    (y,) = run("y = LayerNormalization(x, g)", "float16[] y", x=x, g=np.ones(32, np.float16))
    np.testing.assert_array_equal(y, np.sign(x))


@pytest.mark.parametrize(
    "node",
    [
        "LayerNormalization(x, row)",
        "InstanceNormalization(x, g, b)",
        "GroupNormalization<num_groups = 3>(x, g, b)",
        "LRN<size = 2>(x)",
        "LogSoftmax(x)",
    ],
)
@pytest.mark.parametrize("shape", [(0, 6, 5, 7), (2, 6, 0, 7)])
def test_empty_tensors_pass_through(node, shape):
    assert run(f"y = {node}", **IMAGE | {"x": normal(*shape)})[0].shape == shape


@pytest.mark.parametrize("node", ["LayerNormalization(x, row, row)", "Softmax<axis = 1>(x)", "LogSoftmax(x)"])
def test_cuda_inherits_normalisations(node):
    assert_matches_ort(f"y = {node}", provider=support.cuda(), **IMAGE)


@pytest.mark.parametrize(
    "node", ["SkipLayerNormalization(x, skip, g, g, b)", "SkipSimplifiedLayerNormalization(x, skip, g, b)"]
)
def test_skip_normalisation(node):
    feeds = {"x": TOKENS, "skip": normal(LENGTH, WIDTH), "g": normal(WIDTH), "b": normal(WIDTH, seed=1)}
    assert_matches_ort(f'y, "", "", s = com.microsoft.{node}', floats("y s"), **feeds)


def embedding_feeds():
    return {
        "ids": whole_numbers(BATCH, LENGTH, dtype=np.int32, low=0, high=9),
        "kinds": whole_numbers(BATCH, LENGTH, dtype=np.int32, low=0, high=2),
        "words": normal(9, WIDTH),
        "places": normal(7, WIDTH),
        "segments": normal(2, WIDTH),
        "g": normal(WIDTH),
        "mask": ints([1, 1, 1, 0, 0], [1, 1, 1, 1, 1], dtype=np.int32),
        "order": ints([6, 0, 2, 2, 1], dtype=np.int32),
    }


@pytest.mark.parametrize(
    "inputs",
    ["ids, kinds, words, places, segments, g, g, mask", 'ids, "", words, places, "", g, g, "", order'],
)
def test_embedding_normalisation(inputs):
    body = f"y, n, s = com.microsoft.EmbedLayerNormalization({inputs})"
    assert_matches_ort(body, "float[] y, int32[] n, float[] s", **embedding_feeds())


@pytest.mark.parametrize("word", [-1, 9])
def test_an_unknown_word_is_an_error(word):
    feeds = embedding_feeds()
    feeds["ids"][1, 2] = word
    with pytest.raises(tercet.Error, match="out of range"):
        run('y = com.microsoft.EmbedLayerNormalization(ids, "", words, places, "", g, g)', **feeds)


@pytest.mark.parametrize(
    ("attributes", "a", "b"),
    [
        ("alpha = 0.5, transB = 1", (2, 3, 4), (5, 4)),
        ("transA = 1, transB = 1", (4,), (2, 5, 4)),
        ("transBatchA = 1, transBatchB = 1, transB = 1", (5, 2, 3, 4), (6, 2, 3, 4)),
        ("transBatchA = 1, transA = 1", (4, 2, 5), (2, 4, 3)),
    ],
)
def test_fused_matmul(attributes, a, b):
    assert_matches_ort(f"y = com.microsoft.FusedMatMul<{attributes}>(a, b)", a=normal(*a), b=normal(*b))


MASKS = {
    "ends": ints(3, 5, dtype=np.int32),
    "nothing kept": ints(0, 2, dtype=np.int32),
    "ends and starts": ints(4, 5, 0, 2, dtype=np.int32),
    "keys": ints([1, 1, 0, 1, 0], [0, 0, 1, 1, 1], dtype=np.int32),
    "pairs": whole_numbers(BATCH, LENGTH, LENGTH, dtype=np.int32, low=0, high=2),
    "broadcast": ints([1], [0], dtype=np.int32),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention_masks(mask, unidirectional):
    # With the default of -10000, the scores of a row that is all masked keep only three digits.
    attributes = f"num_heads = {HEADS}, unidirectional = {unidirectional}, mask_filter_value = -12.0"
    assert_matches_ort(f"y = com.microsoft.Attention<{attributes}>(x, w, b, m)", m=MASKS[mask], **PROJECTION)


@pytest.mark.parametrize("provider", ["cpu", support.cuda()], ids=["cpu", "cuda"])
def test_attention_with_its_own_sizes_and_a_bias(provider):
    attributes = f"num_heads = {HEADS}, qkv_hidden_sizes = [12, 12, 24], scale = 0.3"
    body = f'y = com.microsoft.Attention<{attributes}>(x, w, b, m, "", extra)'
    extra = normal(1, HEADS, LENGTH, LENGTH)
    assert_matches_ort(body, provider=provider, m=MASKS["ends"], extra=extra, **PROJECTION)


@pytest.mark.parametrize("past", [0, PAST])
def test_attention_continues_its_past(past):
    body = f'y, p = com.microsoft.Attention<num_heads = {HEADS}, unidirectional = 1>(x, w, b, "", past)'
    assert_matches_ort(body, floats("y p"), past=normal(2, BATCH, HEADS, past, WIDTH // HEADS), **PROJECTION)


@pytest.mark.parametrize("columns", [(), (3 * WIDTH,)])
def test_quantized_attention(columns):
    assert_matches_ort(
        f"y = com.microsoft.QAttention<num_heads = {HEADS}>(x, w, b, xs, ws, m, xz, wz)",
        x=whole_numbers(BATCH, LENGTH, WIDTH, dtype=np.uint8, low=0, high=256),
        w=whole_numbers(WIDTH, 3 * WIDTH, dtype=np.int8, low=-64, high=64),
        b=PROJECTION["b"],
        xs=np.array(0.01, np.float32),
        ws=np.array(0.01 + 0.001 * normal(*columns), np.float32),
        m=MASKS["keys"],
        xz=np.array(120, np.uint8),
        wz=whole_numbers(*columns, 1, dtype=np.int8).reshape(columns),
    )


@pytest.mark.parametrize(
    ("call", "outputs"),
    [
        (">(q, k, v, b, m)", "y"),
        ('>(q, cache, cache, "", "", extra)', "y"),
        (">(q, cache, cache, b)", "y"),
        (', unidirectional = 1>(q, q, q, b, "", "", cache, cache)', "y pk pv"),
    ],
)
def test_multi_head_attention(call, outputs):
    assert_matches_ort(
        f"{', '.join(outputs.split())} = com.microsoft.MultiHeadAttention<num_heads = {HEADS}{call}",
        floats(outputs),
        q=TOKENS,
        k=normal(BATCH, PAST, WIDTH),
        v=normal(BATCH, PAST, WIDTH, seed=1),
        b=PROJECTION["b"],
        m=ints([1, 1, 0], [1, 0, 1], dtype=np.int32),
        cache=normal(BATCH, HEADS, PAST, WIDTH // HEADS),
        extra=normal(BATCH, 1, LENGTH, PAST),
    )


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("Attention<num_heads = 2, do_rotary = 1>(x, w, b)", "do_rotary is not supported"),
        ('Attention<num_heads = 2>(x, w, b, "", "", "", m)', "past_sequence_length is not supported"),
        ("Attention<num_heads = 2>(x, w, b, m)", r"mask of shape \[8\] is not supported"),
        ("Attention<num_heads = 3>(x, w, b)", "num_heads 3"),
        ("Attention(x, w, b)", "num_heads 0"),
        ('Attention<num_heads = 2>(x, w, b, "", x)', "past must have 5 axes"),
        ("MultiHeadAttention<num_heads = 2>(x)", "packed"),
        ("SkipLayerNormalization(x, x, b)", "gamma must have shape"),
    ],
)
def test_what_is_not_implemented_or_valid_is_named(node, cause):
    with pytest.raises(tercet.Error, match=cause):
        run(f"y = com.microsoft.{node}", m=np.ones(3 * BATCH + 2, np.int32), **PROJECTION)


def test_flex_attention_modifiers_read_outer_values():
    # The function's body has a value named Score too.
    q, bias = normal(1, 2, 4, 8), normal(4, 4)
    modifier = "modify (float[1, 2, 4, 4] s) => (float[1, 2, 4, 4] t) { t = Add(s, Score) }"
    (y,) = run(f"y = ai.onnx.preview.FlexAttention<score_mod = {modifier}>(q, q, q)", q=q, Score=bias)
    weights = np.exp(q @ q.swapaxes(2, 3) / np.float32(8**0.5) + bias)
    assert support.relative_error(y, weights / weights.sum(3, keepdims=True) @ q) < 1e-5
