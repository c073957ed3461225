"""The cold operators of ai.onnx against ONNX Runtime, because the reference wrote their node cases."""

import importlib.util
import io
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import support
from cold_support import assert_close, assert_matches_ort, node, strings
from onnx import TensorProto
from PIL import Image
from support import normal

import tercet
from tercet.ops import DEFINITIONS

i64, f32 = (lambda v: np.array(v, np.int64)), (lambda v: np.array(v, np.float32))
TRAINING, TOKENIZER = "ai.onnx.preview.training", "com.microsoft.Tokenizer"
WORDS = strings(["The", "café", "", "two words", "the", "a1"])
TEXTS = strings(["the cat, the  hat", "", "abc ab a", "naïve café 42"])
NUMBERS = f32([0, -0.0, 1, 0.1, 1e-7, 123456789, 1e20, np.nan, np.inf, -np.inf])
TOKENS = np.random.default_rng(0).integers(0, 4, (3, 20))
GRAMS = {
    "pool_int64s": [0, 3, 1, 2, 2, 2, 0, 1, 2],
    "ngram_counts": [0, 2, 6],
    "ngram_indexes": [4, 0, 2, 1, 3],
    "weights": [0.5, 1.5, 2.0, 3.0, 4.0],
    "max_gram_length": 3,
}
BOXES, SCORES = normal(2, 300, 4), normal(2, 3, 300).round(1)
ROIS = f32(
    [[0, 0, 0, 10, 8], [1, 2.5, 1.5, 7.2, 6.9], [1, -4, -3, 2, 30], [0, 5, 5, 3, 3], [0, 40, 40, 50, 50]]
)
TOKEN_OPTIONS = {"mark": 0, "mincharnum": 1, "pad_value": "#"}

CASES = [
    node("StringConcat", WORDS.reshape(2, 3), WORDS[:3]),
    node("StringConcat", strings("a"), strings("b")),
    node("Equal", WORDS.reshape(6, 1), WORDS),
    node("StringSplit", TEXTS.reshape(2, 2), outputs=2),
    node("StringSplit", TEXTS, outputs=2, delimiter=" ", maxsplit=2),
    node("StringSplit", strings("a b"), outputs=2),
    node("StringNormalizer", WORDS, stopwords=["the", "two"], is_case_sensitive=1),
    node("StringNormalizer", WORDS[None], stopwords=["THE"], case_change_action="UPPER", locale="C.UTF-8"),
    *(node("RegexFullMatch", WORDS, pattern=p) for p in (r"\w+", r"[[:alpha:]]+\d?\z", "(?i)the|.* .*")),
    *(
        node("Cast", x, to=TensorProto.STRING)
        for x in (NUMBERS, NUMBERS.astype(float), NUMBERS > 0, i64(-(2**62)))
    ),
    node("Cast", strings(["1e-3", "-2.5", "NaN", "+INF", "-inf", "7"]), to=TensorProto.FLOAT),
    node("Cast", strings(["9007199254740993", "-3", "100.5"]), to=TensorProto.INT64),
    node("Cast", strings(["0", "1", "2"]), to=TensorProto.BOOL),
    node("Cast", WORDS, to=TensorProto.STRING),
    node("CastLike", NUMBERS, WORDS),
    node("CastLike", strings(["1.5", "2"]), NUMBERS),
    *(
        node("TfIdfVectorizer", x, mode=mode, min_gram_length=shortest, max_skip_count=skips, **GRAMS)
        for x, mode, shortest, skips in (
            (TOKENS, "TF", 1, 2),
            (TOKENS[0], "IDF", 3, 1),
            (TOKENS, "TFIDF", 2, 0),
        )
    ),
    node(TOKENIZER, TEXTS, tokenexp="[a-z]+", **TOKEN_OPTIONS | {"mincharnum": 2}),
    node(TOKENIZER, TEXTS, tokenexp="a|ab|abc", **TOKEN_OPTIONS),
    node(TOKENIZER, TEXTS.reshape(2, 2), separators=[" ", ","], **TOKEN_OPTIONS | {"mark": 1}),
    node(TOKENIZER, TEXTS, separators=[""], **TOKEN_OPTIONS),
    node("Det", normal(2, 3, 4, 4)),
    node("Det", normal(0, 2, 2)),
    *(node("Unique", x, outputs=4, sorted=s) for x in (TOKENS, WORDS, f32([])) for s in (0, 1)),
    *(node("Unique", x, outputs=4, axis=-1, sorted=0) for x in (TOKENS - 2, WORDS[TOKENS[:2]])),
    node("NonMaxSuppression", BOXES, SCORES, i64([50]), f32([0.3]), f32([0.2])),
    node("NonMaxSuppression", np.abs(BOXES), SCORES, i64(2**62), f32(0.5), center_point_box=1),
    node("NonMaxSuppression", BOXES.round(), SCORES, i64(20)),
    node("NonMaxSuppression", BOXES, SCORES),
    node("NonMaxSuppression", BOXES[:, :0], SCORES[..., :0], i64(5)),
    *(
        node("MaxRoiPool", normal(2, 3, 9, 11), ROIS, pooled_shape=[3, 7], spatial_scale=s)
        for s in (1.0, 0.5)
    ),
    node("DeformConv", normal(2, 3, 6, 7), normal(4, 3, 3, 2), normal(2, 12, 4, 6) * 3),
    node(
        "DeformConv",
        *(normal(2, 4, 9, 8), normal(6, 2, 2, 3), normal(2, 24, 5, 7), normal(6), normal(2, 12, 5, 7)),
        group=2,
        offset_group=2,
        strides=[2, 1],
        dilations=[1, 2],
        pads=[1, 2, 0, 1],
    ),
    node("DFT", normal(2, 6, 5, 1), opset=17),
    node("DFT", normal(2, 6, 5, 2), i64(8), i64(-3), inverse=1),
    node("DFT", normal(2, 9, 1), i64(7), onesided=1),
    node("DFT", normal(2, 5, 2), onesided=1, inverse=1),
    node("STFT", normal(2, 50, 1), i64(7), normal(16)),
    node("STFT", normal(2, 50), i64(7), normal(15), i64(15)),
    node("STFT", normal(1, 40, 2), i64(5), None, i64(8), onesided=0),
    node("MelWeightMatrix", i64(20), i64(256), i64(16000), f32(20), f32(7600)),
]


def name_of(case):
    return case[0].graph.node[0].op_type


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_it_matches_onnx_runtime(case):
    assert_matches_ort(*case)


FAULTS = [
    node("Cast", WORDS, to=TensorProto.FLOAT),
    node("Cast", strings(["inf"]), to=TensorProto.INT32),
    node("StringConcat", WORDS, TEXTS),
    node("RegexFullMatch", WORDS, pattern="("),
    node("TfIdfVectorizer", WORDS, mode="TF", min_gram_length=1, max_skip_count=0, **GRAMS),
    node("Det", normal(2, 3)),
    node("Unique", TOKENS, axis=2),
    node("NonMaxSuppression", BOXES, SCORES[..., 1:], i64(5)),
    node("MaxRoiPool", normal(1, 3, 9, 11), ROIS, pooled_shape=[2, 2]),
    node("DeformConv", normal(2, 3, 6, 7), normal(4, 3, 3, 2), normal(2, 12, 6, 4)),
    node("DFT", normal(2, 6, 3)),
    node("DFT", normal(2, 6, 1), i64(0)),
    node("STFT", normal(2, 5, 1), i64(7), normal(16)),
    node("MelWeightMatrix", i64(20), i64(256), i64(100), f32(20), f32(7600)),
    node("Multinomial", f32([[np.nan, 0]])),
    node(f"{TRAINING}.Adam", f32(0.1), i64(1), normal(2), normal(2), normal(2), outputs=3),
]


@pytest.mark.parametrize("case", FAULTS, ids=name_of)
def test_a_fault_is_an_error_that_names_the_node(case):
    with pytest.raises(tercet.Error, match="node 'subject'"):
        support.run(*case)


def test_cold_operators_are_defined_in_one_package():
    homes = {d.run.__module__ for each in DEFINITIONS.values() for d in each if d.is_cold}
    assert homes == {"tercet.ops.cold.adapter"}


def test_explain_marks_a_cold_operator():
    (row,) = support.session(node("Det", normal(2, 2))[0]).explain()
    assert "cold operator" in row.reason


def test_the_reference_and_pillow_are_not_imported_until_needed():
    code = "import sys, tercet.ops; sys.exit('onnx.reference' in sys.modules or 'PIL' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_are_computed_in_float32(dtype):
    x = normal(3, 16, 2).astype(dtype)
    (wide,), (narrow,) = (support.run(*node("DFT", each)) for each in (x.astype(np.float32), x))
    assert narrow.tobytes() == wide.astype(dtype).tobytes()


def test_deform_conv_without_offsets_is_a_convolution_of_volumes_too():
    x, weights = normal(1, 2, 4, 5, 6), normal(3, 2, 2, 3, 2)
    (actual,) = support.run(*node("DeformConv", x, weights, np.zeros((1, 36, 3, 3, 5), np.float32)))
    assert_close(actual, support.run_ort(*node("Conv", x, weights))[0])


def test_adam_keeps_doubles_with_several_tensors():
    x, gradient = [normal(n, dtype=float) for n in (3, 4)], [normal(n, dtype=float, seed=1) for n in (3, 4)]
    zeros = [np.zeros(3), np.zeros(4)]
    options = {"alpha": 0.5, "beta": 0.75, "epsilon": 0.0}
    case = node(
        f"{TRAINING}.Adam", np.array(0.1), i64(0), *x, *gradient, *zeros, *zeros, outputs=6, **options
    )
    for updated, before, slope in zip(support.run(*case), x, gradient):
        np.testing.assert_allclose(updated, before - 0.1 * np.sign(slope), rtol=1e-12)


def test_multinomial_follows_its_logits_and_its_seed():
    model, feeds = node("Multinomial", f32([[0, -np.inf, np.log(3)]]) + 500, sample_size=20000, seed=1.5)
    session = support.session(model)
    (first,), (second,) = session.run(None, feeds), session.run(None, feeds)
    assert (first.shape, first.dtype) == ((1, 20000), np.int32)
    np.testing.assert_allclose(np.bincount(first[0]) / first.size, [0.25, 0, 0.75], rtol=0.05)
    assert (first != second).any()
    assert (first == support.run(model, feeds)[0]).all()


def test_image_decoder_gives_the_pixels_or_an_empty_image():
    pixels, file = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    stream = np.frombuffer(file.getvalue(), np.uint8)
    assert_close(support.run(*node("ImageDecoder", stream, pixel_format="BGR"))[0], pixels[..., ::-1])
    for damaged in (stream[:200], stream[1:], stream[:0]):
        assert support.run(*node("ImageDecoder", damaged))[0].shape == (0, 0, 3)


def test_image_decoder_says_at_load_that_it_needs_pillow(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "PIL" else find(name))
    with pytest.raises(tercet.UnsupportedError, match="pip install pillow"):
        support.session(node("ImageDecoder", np.zeros(1, np.uint8))[0])
