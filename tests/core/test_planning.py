"""Folding, partitioning, layouts and fusion: what runs, where, and what it moves."""

import numpy as np
import pytest
from support import LAYOUTS, cpu, model, normal, relative_error, run, run_ort, session

import tercet
from cpu_ep.provider import CpuProvider
from tercet import primitives, registry
from tercet.demo import demo_model
from tercet.plan.arena import place
from tercet.tensor import Buffer


def primitives_of(ready, *arrays):
    plan = ready._executor.shortcut(arrays)
    return list({id(primitive): primitive for primitive, _ in plan.steps}.values())


def kinds_of(ready, *arrays):
    return [type(primitive).__name__ for primitive in primitives_of(ready, *arrays)]


def test_explain_has_a_row_for_every_node_of_the_model():
    ready = session(
        model(
            """g (float[N, 2, 3] x) => (float[?, ?] y) <int64[1] zero = {0}, int64[1] one = {1}> {
                [rest] minus = Neg(one)
                [shape] dims = Shape(x)
                [batch] n = Gather(dims, zero)
                [target] both = Concat<axis=0>(n, minus)
                [flat] r = Reshape(x, both)
                [spare] unused = Neg(x)
                [relu] y = Relu(r)
            }"""
        )
    )
    assert [(row.name, row.provider, row.reason) for row in ready.explain()] == [
        ("rest", None, "folded into a constant"),
        ("shape", None, "only computes shapes"),
        ("batch", None, "only computes shapes"),
        ("target", None, "only computes shapes"),
        ("flat", "CPUExecutionProvider", "first provider"),
        ("spare", None, "no output depends on it"),
        ("relu", "CPUExecutionProvider", "first provider"),
    ]
    assert kinds_of(ready, normal(5, 2, 3)) == ["Map"]
    assert [ready.run(None, {"x": normal(n, 2, 3)})[0].shape for n in (5, 1)] == [(5, 6), (1, 6)]


def test_a_name_cannot_put_control_characters_on_the_terminal():
    proto = model("g (float[1] x) => (float[1] y) { y = Relu(x) }")
    proto.graph.node[0].name = "a\x1b[2J\nb"
    explanation = session(proto).explain()
    assert explanation[0].name == "a\x1b[2J\nb"
    assert str(explanation).splitlines()[1].startswith("a\\x1b[2J\\nb  Relu")


def test_a_shape_that_depends_on_data_ends_a_plan():
    ready = session(
        model("g (float[6] x, int64[2] s) => (float[?, ?] y) { t = Abs(s) r = Neg(x) y = Reshape(r, t) }")
    )
    for shape in ([2, 3], [-3, 2], [2, 3]):
        (y,) = ready.run(None, {"x": normal(6), "s": np.int64(shape)})
        np.testing.assert_array_equal(y, -normal(6).reshape(np.abs(shape)))


class Picky(CpuProvider):
    name = registry.OPENVINO

    def supports(self, node):
        return "it dislikes Neg" if node.op_type == "Neg" else None


DIAMOND = model(
    "g (float[4] x) => (float[4] y) { a = Relu(x) [odd] b = Neg(a) c = Abs(x) d = Mul(a, c) y = Add(b, d) }"
)


@pytest.fixture
def picky(monkeypatch):
    monkeypatch.setitem(registry._CLASSES, registry.OPENVINO, (__name__, "Picky"))


def test_a_refused_node_falls_back_with_its_reason(picky):
    ready, x = tercet.InferenceSession(DIAMOND, providers=["openvino"]), normal(4)
    row = ready.explain()[1]
    assert (row.provider, row.reason) == (registry.CPU, f"not on {registry.OPENVINO}: it dislikes Neg")
    assert [len(region.nodes) for region, _ in ready._executor.compiled] == [3, 1, 1]
    np.testing.assert_allclose(ready.run(None, {"x": x})[0], np.maximum(x, 0) * (abs(x) - 1), atol=1e-6)


def test_strict_makes_falling_back_an_error(picky):
    with pytest.raises(tercet.UnsupportedError, match=r"(?s)strict.*Neg node 'odd'.*it dislikes Neg"):
        session(DIAMOND, "openvino")


def test_transposes_around_a_pool_cancel():
    proto = model(
        """g (float[1, 9, 9, 8] x) => (float[1, 4, 4, 8] y) {
            first = Transpose<perm=[0, 3, 1, 2]>(x)
            active = Relu(first)
            pooled = MaxPool<kernel_shape=[3, 3], strides=[2, 2]>(active)
            y = Transpose<perm=[0, 2, 3, 1]>(pooled)
        }"""
    )
    ready, x = session(proto), normal(1, 9, 9, 8)
    assert [(row.layout, row.converts_input) for row in ready.explain()[1:3]] == [("NHWC", False)] * 2
    assert kinds_of(ready, x) == ["Map", "Pool"]
    np.testing.assert_array_equal(ready.run(None, {"x": x})[0], run_ort(proto, {"x": x})[0])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_network_changes_layout_at_most_once_and_fuses_its_epilogues(layout):
    ready, x = session(demo_model(), cpu(layout)), normal(2, 3, 64, 64)
    conversion = ["Map"] if layout == "NHWC" else []
    assert kinds_of(ready, x) == [*conversion, "Conv", "Pool", "Conv", "Pool", "MatMul"]
    assert [row.name for row in ready.explain() if row.converts_input] == ["stem"] * len(conversion)
    assert {row.layout for row in ready.explain()} == {layout, None}
    assert relative_error(ready.run(None, {"image": x})[0], run_ort(demo_model(), {"image": x})[0]) < 1e-5


def test_scatter_is_in_place_only_when_its_data_is_dead():
    text = "g (float[4, 3] x) => (float[4, 3] y) {{ d = MatMul(x, w) s = ScatterND(d, i, u) y = {} }}"
    constants, x = {"w": normal(3, 3), "i": np.int64([[2]]), "u": normal(1, 3)}, normal(4, 3)
    dead, live = (model(text.format(last), **constants) for last in ("Identity(s)", "Sub(s, d)"))
    assert kinds_of(session(dead), x) == ["MatMul", "Scatter"]
    assert kinds_of(session(live), x) == ["MatMul", "Map", "Scatter", "Map"]
    for proto in (dead, live):
        np.testing.assert_allclose(run(proto, {"x": x})[0], run_ort(proto, {"x": x})[0], atol=1e-6)


def test_fusion_keeps_the_rounding_of_float16():
    proto = model("g (float16[2] x) => (float16[2] y) { big = Mul(x, x) y = Div(big, x) }")
    ready, x = session(proto), np.float16([300, 3])
    assert [type(p) for p in primitives_of(ready, x)] == [primitives.Map]
    assert ready.run(None, {"x": x})[0].tolist() == [np.inf, 3]


def test_the_arena_reuses_dead_space_and_never_overlaps_live_buffers():
    rng = np.random.default_rng(0)
    buffers = [Buffer(int(size)) for size in rng.integers(1, 1000, 60)]
    steps = [[buffers[i], buffers[max(i - int(rng.integers(1, 4)), 0)]] for i in range(60)]
    offsets, size = place(steps, 64)
    for now in range(60):
        seen, needed = ({b for step in part for b in step} for part in (steps[: now + 1], steps[now:]))
        spans = sorted((offsets[b], offsets[b] + b.nbytes) for b in seen & needed)
        assert all(end <= start for (_, end), (start, _) in zip(spans, [*spans[1:], (size, 0)]))
    assert size < sum(buffer.nbytes for buffer in buffers) / 4
