"""Every spelling of attention is one call, and gives what the CPU provider gives."""

import numpy as np
import onnx
import pytest
import support
from cuda_audit import audit
from fusion_support import TYPES, assert_matches_cpu, decline, graph, names_of, scheduled
from support import normal

from gpu_ep.descriptors import FlashAttention
from gpu_ep.timing import ResidentRun

HEADS = 2
SPLIT = """
    qs = Reshape(q, heads) qh = Transpose<perm=[0,2,1,3]>(qs)
    ks = Reshape(k, heads) kh = Transpose<perm=[0,2,3,1]>(ks)
    vs = Reshape(v, heads) vh = Transpose<perm=[0,2,1,3]>(vs)"""
MERGE = "o = MatMul(p, vh) ot = Transpose<perm=[0,2,1,3]>(o) y = Reshape(ot, merged)"
SPELLINGS = {
    "BERT": f"{SPLIT} d = MatMul(qh, kh) s = Div(d, four) m = Add(s, mask) p = Softmax(m) {MERGE}",
    "ViT": f"{SPLIT} a = Mul(qh, half) b = Mul(kh, half) s = MatMul(a, b) p = Softmax(s) {MERGE}",
    "NaN as zero": f"""{SPLIT} d = MatMul(qh, kh) s = Div(d, four) m = Add(s, mask) e = Softmax(m)
        bad = IsNaN(e) p = Where(bad, zero, e) {MERGE}""",
    "Where": f"""{SPLIT} d = MatMul(qh, kh) s = Div(d, four) kept = Equal(mask, zero) m = Where(kept, s, lowest)
        p = Softmax(m) {MERGE}""",
}


def attention(spelling="BERT", kind="float", batch=2, queries=5, keys=7, depth=16):
    dtype, lengths = TYPES[kind], {"q": queries, "k": keys, "v": keys}
    feeds = {
        name: normal(batch, n, HEADS * depth, dtype=dtype, seed=ord(name)) for name, n in lengths.items()
    }
    feeds["mask"] = np.where(normal(batch, 1, queries, keys) > 1, -np.inf, 0).astype(dtype)
    numbers = {"four": 4, "half": 0.5, "zero": 0, "lowest": -np.inf}
    constants = {name: np.array(number, dtype) for name, number in numbers.items()}
    shapes = {"heads": np.array([0, 0, HEADS, -1]), "merged": np.array([0, 0, -1])}
    return graph(SPELLINGS.get(spelling, spelling), feeds, opset=23, **constants, **shapes), feeds


def with_awkward_rows(proto, feeds):
    """Rows masked by -inf, by a finite number, and up to their last key; NaN in a query and in a masked key."""
    mask = feeds["mask"]
    mask[0, 0, 0], mask[0, 0, 1, :-1], mask[0, 0, 1, -1], mask[0, 0, 2] = -np.inf, -np.inf, 0, -3e4
    feeds["q"][0, 3, 0] = feeds["k"][1, 2, 0] = np.nan
    mask[1, 0, :, 2] = -np.inf
    return proto, feeds


@pytest.mark.parametrize("spelling", ["BERT", "ViT", "NaN as zero"])
def test_float32_attention_is_one_launch(spelling):
    proto, feeds = attention(spelling)
    assert audit(proto, feeds).kernels == ["tiled"]
    assert_matches_cpu(proto, feeds)


@pytest.mark.parametrize(
    ("queries", "keys", "depth", "kernel"),
    [
        (37, 131, 40, "tiled"),
        (33, 65, 128, "tiled"),
        (3, 9, 5, "tiled"),
        (1, 300, 40, "single"),
        (1, 9, 5, "single"),
    ],
)
def test_sizes_that_fill_no_tile(queries, keys, depth, kernel):
    proto, feeds = attention(queries=queries, keys=keys, depth=depth)
    assert audit(proto, feeds).kernels == [kernel]
    assert_matches_cpu(proto, feeds)


def test_a_new_length_or_batch_needs_no_new_kernel():
    sizes = [(1, 2, 2), (2, 5, 7), (3, 40, 70)]
    audits = [audit(*attention(batch=batch, queries=queries, keys=keys)) for batch, queries, keys in sizes]
    assert len({launch.kernel for each in audits for launch in each.launches}) == 1


@pytest.mark.parametrize("spelling", ["BERT", "NaN as zero"])
def test_masked_rows_and_nan_are_as_on_the_cpu(spelling):
    proto, feeds = with_awkward_rows(*attention(spelling, keys=70))
    # In float32, adding a number this large leaves the scores a few bits, which rounding decides.
    feeds["mask"][0, 0, 2] = np.finfo(np.float32).min
    (y,) = assert_matches_cpu(proto, feeds)
    assert np.isnan(y[0, 0]).all() == (spelling == "BERT") and np.isfinite(y[0, 1:3]).all()


def test_a_single_query_that_is_wholly_masked_gives_nan():
    proto, feeds = attention(queries=1, depth=40)
    feeds["mask"][0] = -np.inf
    (y,) = assert_matches_cpu(proto, feeds)
    assert np.isnan(y[0]).all() and np.isfinite(y[1]).all()


@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
def test_unmasked_16_bit_attention_is_one_cudnn_call(kind):
    (call,) = scheduled(*attention("ViT", kind))
    assert (type(call.descriptor), call.descriptor.scale) == (FlashAttention, 0.25)
    assert_matches_cpu(*attention("ViT", kind))


@pytest.mark.parametrize("spelling", ["BERT", "NaN as zero", "Where"])
def test_rows_that_cudnn_promises_nothing_for_are_repaired(spelling):
    proto, feeds = attention(spelling, "float16", queries=40)
    assert names_of(scheduled(proto, feeds))[-2:] == ["FlashAttention", "attention_tiled"]
    assert_matches_cpu(proto, feeds)
    # Each sits in a block of its own, so none is repaired only thanks to another.
    feeds["mask"][0, 0, 0], feeds["mask"][0, 0, 35], feeds["mask"][1, 0, :, 2] = -np.inf, -65504, -np.inf
    feeds["q"] *= np.float16(0.25)
    feeds["k"][1, 2, 0] = np.nan
    assert_matches_cpu(proto, feeds)


@pytest.mark.parametrize("offset", [-100, 100, 3000])
def test_a_large_float32_bias_is_not_rounded_to_16_bits(offset):
    body = f"""{SPLIT} d = MatMul(qh, kh) s = Cast<to=1>(d) m = Add(s, mask) e = Softmax(m)
        p = Cast<to=16>(e) {MERGE}"""
    _, feeds = attention(kind="bfloat16")
    feeds["q"] /= 8
    feeds["mask"] = normal(2, 1, 5, 7) + offset
    proto = graph(body, feeds, heads=np.array([0, 0, HEADS, -1]), merged=np.array([0, 0, -1]))
    assert "FlashAttention" in names_of(scheduled(proto, feeds))
    assert_matches_cpu(proto, feeds)


def test_a_shared_mask_is_made_before_the_attention_that_ends_first():
    body = f"""{SPLIT} d = MatMul(qh, kh) m = Add(d, mask) p = Softmax(m)
        d2 = MatMul(vh, kh) m2 = Add(d2, mask) p2 = Softmax(m2) inner = MatMul(p2, qh) y = MatMul(p, inner)"""
    proto, feeds = attention(body, "float16", keys=5)
    feeds["k"] /= 8
    assert names_of(scheduled(proto, feeds)).count("FlashAttention") == 2
    assert_matches_cpu(proto, feeds)


def test_rows_that_need_no_repair_cost_next_to_nothing():
    proto, feeds = attention("BERT", "float16")
    quiet = audit(proto, feeds).launches[-1].stats.thread_instructions
    assert 10 * quiet < audit(*with_awkward_rows(proto, feeds)).launches[-1].stats.thread_instructions


def test_attention_that_cudnn_declines_runs_on_our_kernel(monkeypatch):
    decline(monkeypatch, lambda descriptor: True)
    proto, feeds = attention("ViT", "float16")
    assert names_of(scheduled(proto, feeds)) == ["attention_tiled"]
    assert_matches_cpu(proto, feeds, emulate=True)


OPERATORS = {
    "ONNX": "y = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(q, k, v, mask)",
    "MultiHeadAttention": 'y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v, "", "", mask)',
}


@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize("operator", OPERATORS)
def test_the_operators_are_recognised(operator, kind):
    proto, feeds = attention(OPERATORS[operator], kind, queries=7)
    feeds["mask"][0, 0, 3] = -np.inf
    names = names_of(scheduled(proto, feeds))
    assert names[-1] == "attention_tiled" and "Gemm" not in names
    assert ("FlashAttention" in names) == (kind == "float16")
    assert_matches_cpu(proto, feeds)


def test_projections_of_one_input_are_one_product_with_shared_weights():
    feeds = {"x": normal(2, 5, 12), "mask": np.zeros((2, 1, 1, 5), np.float32)}
    weights = {name: normal(12, 32, seed=ord(name[1])) / 4 for name in ("wq", "wk", "wv")}
    biases = {"bq": normal(32), "bv": normal(32, seed=1)}
    shapes = {"heads": np.array([0, 0, HEADS, -1]), "merged": np.array([0, 0, -1])}
    body = "pq = MatMul(x, wq) q = Add(bq, pq) k = MatMul(x, wk) pv = MatMul(x, wv) v = Add(pv, bv)"
    proto = graph(body + SPELLINGS["BERT"], feeds, four=np.float32(4), **weights, **biases, **shapes)
    assert names_of(scheduled(proto, feeds)) == ["Gemm", "attention_tiled"]
    assert_matches_cpu(proto, feeds)
    session = support.session(proto, support.cuda())
    smaller = {name: array[:1] for name, array in feeds.items()}
    first, second = (ResidentRun(session, each).steps[0].operands[0] for each in (feeds, smaller))
    assert first.buffer is second.buffer


@pytest.mark.parametrize(
    ("spelling", "outputs"),
    [(SPELLINGS["ViT"], ["p"]), (SPELLINGS["ViT"].replace("Softmax", "Softmax<axis=2>"), [])],
)
def test_probabilities_that_are_needed_or_taken_down_columns_stay_apart(spelling, outputs):
    proto, feeds = attention(spelling, keys=5)
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    assert names_of(scheduled(proto, feeds)).count("Gemm") == 2
    assert_matches_cpu(proto, feeds)
