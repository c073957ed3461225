import numpy as np
import pytest
import support
from openvino_harness import assert_matches_cpu, check, floats, integers, mixed_session
from support import model, normal

import tercet
from ov_ep import capability
from tercet.ops import DEFINITIONS
from tercet.registry import CPU, OPENVINO

X = normal(2, 4, 5, 6)
CONSTANTS = {
    "w": normal(8, 4, 3, 3),
    "m": normal(6, 20),
    "channel": floats(1, 2, 3, 4),
    "half": np.float32(0.5),
    "one": integers(1),
    "end": integers(2**63 - 1),
    "picks": integers(-1, 0, 2),
    "counts": integers(1, 2, 1, 2),
    "pads": integers(0, 0, 1, 2, 0, 0, 2, 1),
    "negative_pads": integers(0, 0, -4, 2, 0, 0, 2, 1),
    "minus_infinity": np.float32(-np.inf),
    "huge": integers(2**40 + 3),
    "rows": integers(1, 0).reshape(2, 1),
    "grid": normal(2, 3, 3, 2),
    "boxes": floats(0.5, 1, 4, 3.5).reshape(1, 4),
}
CLAIMED = [
    *(f"y = {op}(x)" for op in ("Neg", "Abs", "Exp", "Tanh", "Erf", "Floor", "Ceil", "Round", "Reciprocal")),
    *(f"y = {op}(x)" for op in ("Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Clip")),
    *(f"y = {op}(x)" for op in ("Identity", "Dropout", "Sum", "Max", "Min", "Flatten", "Transpose")),
    *(f"y = {op}(x)" for op in ("GlobalMaxPool", "GlobalAveragePool")),
    *(f"y = {op}(x, half)" for op in ("Add", "Sub", "Mul", "Div", "Max", "Min", "PRelu", "Clip")),
    *(f"y = {op}(x, one)" for op in ("Unsqueeze", "ReduceMean", "ReduceMax", "Expand")),
    *(f"y = {op}(x, half)" for op in ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")),
    *(f"a = Less(x, half) b = Not(a) y = {op}(a, b)" for op in ("And", "Or", "Xor")),
    "a = Abs(x) b = Sqrt(a) c = Log(b) y = Pow(a, c)",
    "a = Less(x, half) b = Cast<to = 1>(a) y = Where(a, x, b)",
    "a = Unsqueeze(x, one) y = Squeeze(a, one)",
    "y = Slice(x, one, end, one)",
    "a, y = Split<axis = 1, num_outputs = 2>(x)",
    "y = Concat<axis = 2>(x, x)",
    "y = Tile(x, counts)",
    "y = Gather<axis = 1>(x, picks)",
    "y = Pad(x, pads, half)",
    "s = Shape(x) z = ConstantOfShape(s) y = Add(x, z)",
    "y = Conv<pads = [1, 0, 1, 2], strides = [2, 1]>(x, w)",
    "y = MatMul(x, m)",
    "a = Flatten<axis = 3>(x) y = Gemm<alpha = 0.5>(a, m, half)",
    "y = BatchNormalization(x, channel, channel, channel, channel)",
    "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x)",
    "y = AveragePool<kernel_shape = [3, 2], pads = [1, 1, 1, 0]>(x)",
    'y = ScatterND<reduction = "add">(x, rows, x)',
    "y = GridSample(x, grid)",
    "y = RoiAlign<sampling_ratio = 2>(x, boxes, one)",
]
REFUSED = {
    "y = LpPool<kernel_shape = [2, 2]>(x)": "not in its capability table",
    "y = Cast<to = 11>(x)": "only float32",
    "y = Cast<to = 7>(x)": "outside its exact range",
    "y = Max(x, minus_infinity)": "constant NaN or infinity",
    "s = Shape(x) y = Add(s, huge)": "not exact",
    "v = ReduceMax<keepdims = 0>(x) y = Pad(x, pads, v)": "fill value",
    "y, b = Split<axis = 2, num_outputs = 2>(x)": "unequal parts",
    "y = Pad(x, negative_pads)": "can crash it",
    "p, y = MaxPool<kernel_shape = [2, 2], storage_order = 1>(x)": "its indices",
    "y = MaxPool<kernel_shape = [2, 2], strides = [3, 3], ceil_mode = 1>(x)": "starts in the padding",
    "y = AveragePool<kernel_shape = [6, 6], strides = [2, 2], ceil_mode = 1>(x)": "longer than the input",
    "y = AveragePool<kernel_shape = [4, 4], ceil_mode = 1, count_include_pad = 1>(x)": "beyond the padding",
    'y = RoiAlign<mode = "max">(x, boxes, one)': "max mode",
}


def graph(nodes):
    return model(f"g (float[n, 4, 5, 6] x) => (y) {{ {nodes} }}", **CONSTANTS)


@pytest.mark.parametrize("nodes", CLAIMED)
def test_claimed_operators_match_the_cpu_provider(nodes):
    check(graph(nodes), x=X)


@pytest.mark.parametrize(("nodes", "reason"), REFUSED.items())
def test_refused_nodes_fall_back_with_their_reason(nodes, reason):
    session = mixed_session(graph(nodes))
    row = session.explain()[-1]
    assert row.provider == CPU
    assert reason in row.reason
    assert_matches_cpu(session, graph(nodes), {"x": X})


def test_strict_makes_a_refusal_an_error():
    with pytest.raises(tercet.UnsupportedError, match=r"LpPool.*not in its capability table"):
        support.session(graph("y = LpPool<kernel_shape = [2, 2]>(x)"), "openvino")


def test_regions_alternate_with_the_cpu_provider():
    proto = graph("a = Relu(x) b = LpPool<kernel_shape = [1, 1]>(a) c = Add(a, b) y = Conv(c, w)")
    session = mixed_session(proto)
    assert [row.provider for row in session.explain()] == [OPENVINO, CPU, OPENVINO, OPENVINO]
    assert_matches_cpu(session, proto, {"x": X})


def test_a_flatten_through_shape_arithmetic_stays_in_one_region():
    proto = model("""g (float[n, 4, h, 6] x) => (y)
    <int64 first = {0}, int64[1] axes = {0}, int64[1] rest = {-1}> {
        a = Relu(x)
        shape = Shape(a)
        batch = Gather(shape, first)
        head = Unsqueeze(batch, axes)
        target = Concat<axis = 0>(head, rest)
        flat = Reshape(a, target)
        y = Neg(flat)
    }""")
    session = support.session(proto, "openvino")
    assert len(session._executor.compiled) == 1
    for x in (X, normal(3, 4, 1, 6)):
        assert_matches_cpu(session, proto, {"x": x})


def test_integer_arithmetic_on_data_is_refused():
    proto = model("g (int64[2] x) => (y) { y = Mul(x, x) }")
    session = mixed_session(proto)
    assert "exact range" in session.explain()[0].reason
    assert_matches_cpu(session, proto, {"x": integers(2**20, 3)})


def test_rows_name_only_operators_that_are_defined_and_claimed():
    named = {capability.Claim: set(), capability.Need: set()}
    for row in capability.TABLE:
        named[type(row)].update(row.operators.split())
    assert named[capability.Need] - {capability.ANY} <= named[capability.Claim] <= set(DEFINITIONS)


def test_a_row_can_be_for_some_releases_and_devices():
    row = capability.Need("Relu", lambda node: False, "reason", fixed_in=(2026, 3), devices=("GPU",))
    assert row.applies("Relu", (2026, 2), "GPU")
    assert not row.applies("Relu", (2026, 3), "GPU")
    assert not row.applies("Relu", (2026, 2), "CPU")
    assert not row.applies("PRelu", (2026, 2), "GPU")
