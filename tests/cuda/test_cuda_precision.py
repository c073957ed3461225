"""precision="fp16" and "bf16": what runs in 16 bits, and what must not."""

import numpy as np
import pytest
from cuda_runs import device_of
from support import cuda, model, normal, relative_error, run, session

import tercet

# A few roundings of each type.
TOLERANCES = {"fp16": 4 * 2.0**-11, "bf16": 4 * 2.0**-8}
W = normal(8, 8) / 3


def narrowed(running):
    return [row.op_type for row in running.explain() if "; runs in " in row.reason]


def compare(proto, feeds, precision="fp16", providers=()):
    running = tercet.InferenceSession(proto, providers=[cuda(precision=precision), *providers])
    for actual, expected in zip(running.run(None, feeds), run(proto, feeds), strict=True):
        assert relative_error(actual, expected) < TOLERANCES[precision]
    return running


@pytest.mark.parametrize(("precision", "name"), [("fp16", "float16"), ("bf16", "bfloat16")])
def test_a_network_runs_in_16_bits_between_float32_inputs_and_outputs(precision, name):
    proto = model(
        """g (float[N,8,4,4] x) => (float[] b, float[] y) {
            c = Conv(x, w)
            a = BatchNormalization(c, s, s, s, variance)
            b = Relu(a)
            d = Conv(b, w)
            y = Sigmoid(d)
        }""",
        w=W.reshape(8, 8, 1, 1),
        s=normal(8),
        variance=np.full(8, 1e5, np.float32),
    )
    network = compare(proto, {"x": normal(1, 8, 4, 4)}, precision)
    assert narrowed(network) == ["Conv", "BatchNormalization", "Relu", "Conv"]
    assert network.explain()[3].reason == f"first provider; runs in {name}"
    assert network.explain()[3].layout == "NHWC"
    assert [(output.name, output.type) for output in network.get_outputs()] == [
        (n, "tensor(float)") for n in "by"
    ]


def test_weights_are_converted_once_for_every_shape_and_reader():
    proto = model("g (float[N,8] x) => (float[] y) { a = MatMul(x, w) y = MatMul(a, w) }", w=W)
    twice = compare(proto, {"x": normal(16, 8)})
    twice.run(None, {"x": normal(8, 8)})
    weights, _ = sorted(device_of(twice).allocations.values())
    assert weights == W.nbytes // 2


def test_a_factor_out_of_range_keeps_its_product_in_float32():
    proto = model("g (float[N,8] x) => (float[] y) { y = Gemm<alpha=1e5>(x, w) }", w=W)
    assert narrowed(compare(proto, {"x": normal(2, 8)})) == []


@pytest.mark.filterwarnings("error")
def test_a_clip_at_the_largest_float32_gives_no_warning():
    body = "c = Conv(x, w) d = Clip<min=0.0>(c) y = Conv(d, w)"
    proto = model(f"g (float[N,8,4,4] x) => (float[] y) {{ {body} }}", 10, w=W.reshape(8, 8, 1, 1))
    compare(proto, {"x": normal(1, 8, 4, 4)})


def test_it_is_opt_in_and_checked():
    proto = model("g (float[N,8] x) => (float[] y) { y = MatMul(x, w) }", w=W)
    assert narrowed(session(proto, cuda())) == []
    with pytest.raises(tercet.OptionError, match="fp32, fp16, bf16"):
        session(proto, cuda(precision="int8"))


def test_other_providers_and_bodies_get_float32():
    proto = model(
        """g (float[8,8] x, bool c) => (float y, float[8,8] z) {
            a = MatMul(x, w)
            b = MatMul(a, w)
            y = Det(b)
            z = If(c) <then_branch = t () => (float[8,8] p) { p = MatMul(x, w) },
                       else_branch = e () => (float[8,8] q) { q = Identity(x) }>
        }""",
        w=np.eye(8, dtype=np.float32) * 2,
    )
    # The determinant is far beyond float16.
    mixed = compare(proto, {"x": 8 * np.eye(8, dtype=np.float32), "c": np.array(True)}, providers=["cpu"])
    assert narrowed(mixed) == ["MatMul"] * 3


@pytest.mark.parametrize("square", ["Pow(d, two)", "Mul(d, d)"])
def test_a_spelt_out_normalisation_of_values_whose_squares_overflow(square):
    proto = model(
        f"""g (float[N,8] x) => (float[] y) <float two = {{2}}, float epsilon = {{1e-12}}> {{
            a = MatMul(x, w)
            mean = ReduceMean <axes = [-1]> (a)
            d = Sub(a, mean)
            squares = {square}
            variance = ReduceMean <axes = [-1]> (squares)
            padded = Add(variance, epsilon)
            spread = Sqrt(padded)
            b = Div(d, spread)
            y = MatMul(b, w)
        }}""",
        opset=17,
        w=W,
    )
    x = 2000 * normal(8, 8)
    x[0] = 0
    assert narrowed(compare(proto, {"x": x})) == ["MatMul"] * 2


def test_a_row_that_is_wholly_masked_stays_finite():
    mask = np.zeros((8, 8), np.float32)
    mask[0] = mask[:, 5:] = np.finfo(np.float32).min
    proto = model(
        "g (float[8,8] x) => (float[] y) { a = MatMul(x, w) b = Add(a, mask) p = Softmax(b) y = MatMul(p, w) }",
        w=W,
        mask=mask,
    )
    assert narrowed(compare(proto, {"x": normal(8, 8)})) == ["MatMul"] * 2


HEAD = "a = MatMul(x, w) b = Relu(a) c = MatMul(b, w) d = Add(c, c)"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"{HEAD} y = RoiAlign(image, d, i)", ["MatMul"]),
        (f"{HEAD} s = Shape(image) g = Reshape(d, s) y = GridSample(image, g)", ["MatMul"]),
        (f"{HEAD} j = Cast <to = 7> (d) y = Gather(w, j)", ["MatMul"]),
        (f"{HEAD} e = Sin(d) y = Abs(e)", ["MatMul"]),
        ("p = Cast <to = 1> (i) q = Neg(p) y = MatMul(q, w)", []),
        ("y = Gemm <transB = 1> (points, thin)", []),
        ("y = MatMul(x, huge)", []),
        ("y = MatMul(x, tiny)", []),
        ("a = MatMul(x, w) b = Mul(a, a) y = MatMul(b, w)", ["MatMul", "MatMul"]),
        ("a = MatMul(x, w) b = Add(a, tiny) y = MatMul(b, w)", ["MatMul", "MatMul"]),
    ],
)
def test_coordinates_counts_and_extreme_constants_stay_in_float32(body, expected):
    inputs = "float[8,8] x, float[A,B,C,D] image, int64[8] i, float[N,3] points"
    constants = {"w": W, "huge": W * 1e6, "tiny": W * 1e-8, "thin": normal(8, 3)}
    running = session(model(f"g ({inputs}) => (float[] y) {{ {body} }}", **constants), cuda(precision="fp16"))
    assert narrowed(running) == expected
    products = [row for row in running.explain() if row.op_type in ("MatMul", "Gemm")]
    assert all("runs in float16" in row.reason or "kept in float32 because" in row.reason for row in products)


def test_boxes_keep_their_fractions_between_16_bit_layers():
    proto = model(
        """g (float[1,8,2,512] x, float[1,4] boxes, int64[1] i) => (float[] y) {
            a = Conv(x, w)
            b = RoiAlign <output_height = 2, output_width = 4, sampling_ratio = 1> (a, boxes, i)
            y = Conv(b, w)
        }""",
        w=W.reshape(8, 8, 1, 1),
    )
    feeds = {"x": normal(1, 8, 2, 512), "boxes": np.float32([[500.3, 0, 504.6, 2]]), "i": np.int64([0])}
    assert narrowed(compare(proto, feeds, "bf16")) == ["Conv", "Conv"]
