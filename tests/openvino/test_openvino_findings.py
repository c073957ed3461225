"""Each kind of fault that plain OpenVINO is known to have, and that the probes do not already hold."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import support
from openvino_harness import assert_matches_cpu, check, floats, integers, mixed_session
from support import model, normal

import tercet

LARGE = 2**24 + 1
INT32 = np.array([[LARGE, -7], [3, LARGE + 2]], np.int32)
MINUS_INFINITY = np.full((1, 2, 4, 4), -np.inf, np.float32)
NOTHING = np.zeros(0, np.int64)

# Nodes, the input x, and constants.
FAULTS = {
    "float64 is computed as float32": ("y = Add(x, x)", np.array([1 + 1e-12]), {}),
    "int64 is 32 bits": ("y = Identity(x)", integers(2**40 + 3), {}),
    "uint64 is 32 bits": ("y = Identity(x)", np.array([2**63 + 3], np.uint64), {}),
    **{f"int32 {op}": (f"y = {op}(x, k)", INT32, {"k": np.int32(1)}) for op in ("Div", "Mod", "Pow")},
    **{f"int32 {op}": (f"y = {op}(x)", INT32, {}) for op in ("Relu", "ReduceSum", "ReduceMax")},
    "int32 MatMul": ("y = MatMul(x, k)", INT32, {"k": np.eye(2, dtype=np.int32)}),
    **{f"uint8 {op} saturates": (f"y = {op}(x, x)", np.uint8([200, 3]), {}) for op in ("Add", "Mul")},
    "a shift by the width": ('y = BitShift<direction = "LEFT">(x, x)', np.uint8([8, 1]), {}),
    "a window of -inf": ("y = MaxPool<kernel_shape = [2, 2]>(x)", MINUS_INFINITY, {}),
    "a window of -inf with indices": ("p, y = MaxPool<kernel_shape = [2, 2]>(x)", MINUS_INFINITY, {}),
    "a plane of -inf": ("y = GlobalMaxPool(x)", MINUS_INFINITY, {}),
    "3-D ceil_mode": (
        "y = MaxPool<kernel_shape = [1, 1, 1], strides = [2, 2, 2], ceil_mode = 1>(x)",
        normal(1, 1, 2, 2, 2),
        {},
    ),
    "ceil_mode into the padding": (
        "y = AveragePool<kernel_shape = [3], strides = [3], pads = [1, 1], ceil_mode = 1>(x)",
        normal(1, 1, 2),
        {},
    ),
    "a window of padding": (
        "y = AveragePool<kernel_shape = [2], pads = [2, 2], count_include_pad = 1>(x)",
        normal(1, 1, 4),
        {},
    ),
    "SAME with dilation": (
        'y = MaxPool<kernel_shape = [2, 2], dilations = [2, 2], auto_pad = "SAME_UPPER">(x)',
        normal(1, 1, 5, 5),
        {},
    ),
    "int8 pooling": ("y = MaxPool<kernel_shape = [2], pads = [1, 1]>(x)", np.int8([[[-128, -5, -9]]]), {}),
    "padding folded into an average": (
        "p = Pad(x, k) y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(p)",
        normal(1, 2, 4, 4),
        {"k": integers(0, 0, 1, 1, 0, 0, 1, 1)},
    ),
    "padding folded into a maximum": (
        "p = Pad(x, k) y = MaxPool<kernel_shape = [2, 2]>(p)",
        -np.abs(normal(1, 2, 4, 4)),
        {"k": integers(0, 0, 1, 1, 0, 0, 1, 1)},
    ),
    "pads that crash": ("y = Pad(x, k)", normal(3), {"k": integers(-4, 2)}),
    "empty indices": ("y = Gather(x, k)", normal(3), {"k": NOTHING}),
    "empty index tuples": ("y = ScatterND(x, k, u)", normal(3), {"k": NOTHING[None], "u": normal(1, 3)}),
    "no updates": ("y = ScatterND(x, k, u)", normal(3), {"k": NOTHING[:, None], "u": normal(0)}),
    "many duplicates": (
        'y = ScatterND<reduction = "add">(x, k, u)',
        normal(2, 8),
        {"k": np.arange(4096)[:, None] % 2, "u": np.ones((4096, 8), np.float32)},
    ),
    "the last duplicate wins": (
        "y = ScatterElements(x, k, u)",
        normal(2, 64),
        {"k": np.zeros((512, 64), np.int64), "u": normal(512, 64)},
    ),
    "float16 scatter": (
        'y = ScatterElements<reduction = "add">(x, k, x)',
        np.float16([1, 2]),
        {"k": integers(0, 0)},
    ),
    "bfloat16 scatter": (
        'y = ScatterND<reduction = "max">(x, k, x)',
        np.array([1, 2], ml_dtypes.bfloat16),
        {"k": integers(0, 0)[:, None]},
    ),
    "strings": ("y = ScatterND(x, k, x)", np.array(["a", "b"], object), {"k": integers(1, 0)[:, None]}),
    "a volume": ("y = GridSample(x, k)", normal(1, 1, 2, 3, 4), {"k": normal(1, 2, 2, 2, 3)}),
    "cubic at the border": (
        'y = GridSample<mode = "cubic", padding_mode = "border">(x, k)',
        normal(1, 1, 3, 4),
        {"k": floats(-0.95, 0.95).reshape(1, 1, 1, 2)},
    ),
    "unpooling to an odd shape": (
        "p, i = MaxPool<kernel_shape = [2], strides = [2]>(x) "
        "y = MaxUnpool<kernel_shape = [2], strides = [2]>(p, i, k)",
        normal(1, 2, 5),
        {"k": integers(1, 2, 5)},
    ),
    "dynamic quantization": ("y, s, z = DynamicQuantizeLinear(x)", normal(64), {}),
    "a fused integer reduction": (
        "s = ReduceSum(x, k) y = Sub(s, k)",
        np.arange(60).reshape(3, 4, 5),
        {"k": integers(1)},
    ),
}


@pytest.mark.parametrize(("nodes", "x", "constants"), FAULTS.values(), ids=FAULTS)
def test_a_known_fault_gives_the_cpu_providers_result(nodes, x, constants):
    proto = model(f"g (x) => (y) {{ {nodes} }}", **constants)
    kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    proto.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", kind, x.shape))
    assert_matches_cpu(mixed_session(proto), proto, {"x": x}, reruns=True)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = RoiAlign<sampling_ratio = 2>(x, boxes, i)",
        "j = Reshape(i, ones) y = MaxUnpool<kernel_shape = [1, 1]>(x, j)",
    ],
)
def test_a_position_out_of_range_is_an_error(nodes):
    text = f"g (float[1, 1, 1, 1] x, int64[1] i) => (y) {{ {nodes} }}"
    session = mixed_session(model(text, boxes=floats(0, 0, 1, 1)[None], ones=integers(1, 1, 1, 1)))
    with pytest.raises(tercet.InputError, match="out of range"):
        session.run(None, {"x": normal(1, 1, 1, 1), "i": integers(5)})


def test_an_input_with_a_default_can_be_given_or_left_out():
    proto = model("g (float[3] x, float[3] k) => (y) { y = Sub(x, k) }", k=normal(3, seed=1))
    session = support.session(proto, "openvino")
    assert_matches_cpu(session, proto, {"x": normal(3)})
    assert_matches_cpu(session, proto, {"x": normal(3), "k": normal(3, seed=2)})


@pytest.mark.parametrize("pads", ["0, 0, 0, 0", "1, 1, 0, 1"])
@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [
        ("a = Add(p, q)", "y"),
        ("a = Relu(q)", "y"),
        ("a = Max(q, p)", "y, q"),
        ("s = Sigmoid(q) a = Mul(p, s)", "y"),
        ("s = Add(q, row) a = Relu(s)", "y, s"),
        ("v, i = TopK<axis = 1>(x, two) a = Mul(v, q)", "y, i"),
        ("c = Conv<pads = [1, 1, 1, 1]>(q, w) a = Relu(c)", "y"),
    ],
)
def test_the_stride_of_a_pointwise_convolution_stays_with_it(nodes, outputs, pads):
    text = f"""g (float[1, 4, 6, 5] x) => ({outputs}) {{
        p, q = Split<axis = 1>(x, halves)
        {nodes}
        y = Conv<strides = [2, 2], pads = [{pads}]>(a, w, b)
    }}"""
    constants = {"w": normal(2, 2, 1, 1), "b": normal(2), "row": normal(5)}
    check(model(text, halves=integers(2, 2), two=integers(2), **constants), x=normal(1, 4, 6, 5))


FUSIONS = {
    "a sum without its axis": "e = Exp(x) s = ReduceSum<keepdims = 0>(e, last) y = Div(e, s)",
    "a maximum without its axis": (
        "m = ReduceMax<keepdims = 0>(x, last) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, last) y = Div(e, s)"
    ),
    "a mean without its axis": (
        "p = Pow(x, two) m = ReduceMean<keepdims = 0>(p, last) a = Add(m, two) s = Sqrt(a) "
        "n = Div(x, s) y = Mul(row, n)"
    ),
    "a factor for each row": "a = Mul(x, column) y = Conv<pads = [1, 1, 1, 1]>(a, w)",
    "a divisor for each column": "a = Div(x, row) p = Pad(a, pads) y = Conv(p, w)",
    "a factor ahead of a zero": "a = Mul(x, column) b = Add(a, zero) y = Conv<pads = [1, 1, 1, 1]>(b, w)",
    "a slope for each channel": "a = MatMul(x, square) b = Add(a, row) y = PRelu(b, channels)",
    "padding ahead of ConvTranspose": (
        "p = Pad(x, pads) c = ConvTranspose<pads = [1, 1, 1, 1], strides = [2, 2]>(p, w) y = GlobalAveragePool(c)"
    ),
    "a product with a vector": "m = ReduceMax<keepdims = 0>(x, outer) a = MatMul(m, row) y = Mul(a, row)",
    "PRelu from Relu": "a = Relu(x) n = Neg(x) r = Relu(n) m = Mul(r, row) y = Sub(a, m)",
    "PRelu from Abs": "a = Relu(x) n = Abs(x) d = Sub(x, n) m = Mul(d, row) h = Div(m, two) y = Add(a, h)",
    "a rotation by one angle": (
        "a, b = Split<axis = 3>(x, halves) n = Neg(b) c = Concat<axis = -1>(n, a) "
        "s = Mul(c, column) t = Mul(x, column) y = Add(t, s)"
    ),
    "padding ahead of ceil_mode": (
        "p = Pad(x, pads) y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(p)"
    ),
    "rounding by a large offset": "a = Add(x, large) y = Sub(a, large)",
    "a number with more axes": "y = Add(x, deep)",
}


@pytest.mark.parametrize("nodes", FUSIONS.values(), ids=FUSIONS)
def test_a_pattern_that_it_fuses_wrongly_gives_the_cpu_providers_result(nodes, monkeypatch):
    monkeypatch.setattr("ov_ep.work.pays_for_its_boundary", lambda region: True)
    shapes = {"row": [4], "column": [4, 1], "channels": [4, 1, 1], "square": [4, 4], "deep": [1] * 5}
    proto = model(
        f"g (float[1, 4, 4, 4] x) => (y) {{ {nodes} }}",
        w=normal(4, 4, 4, 4) / 16,
        zero=np.float32(0),
        two=np.float32(2),
        large=np.float32(12582912),
        last=integers(-1),
        outer=integers(0, 1),
        halves=integers(2, 2),
        pads=integers(0, 0, 1, 1, 0, 0, 1, 1),
        **{name: normal(*shape) for name, shape in shapes.items()},
    )
    assert_matches_cpu(mixed_session(proto), proto, {"x": normal(1, 4, 4, 4, seed=1)})
