"""Quantizers and quantized products, against ONNX Runtime and exact integer arithmetic."""

import numpy as np
import pytest
import support
from single_node import PROVIDERS, assert_identical, node_model, run_both, run_node

import tercet
from tercet.ops import quantized_products

on_both = pytest.mark.parametrize("provider", PROVIDERS)


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng([1, *shape]).integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(*shape):
    return np.asarray(abs(support.normal(*shape)) / 50 + 0.01, np.float32)


@pytest.mark.parametrize(
    ("call", "shape", "dtype", "provider"),
    [
        ("{}", (), np.uint8, "cpu"),
        ("{} <axis = -2>", (10,), np.int8, "cpu"),
        ("{} <axis = 1, block_size = 4>", (2, 3, 21), np.int16, "cpu"),
        ("{} <axis = 2, block_size = 16>", (2, 10, 2), np.uint8, "cpu"),
        ("{} <axis = 2, block_size = 16>", (2, 10, 2), np.uint8, "cuda"),
        ("com.microsoft.{} <axis = 0>", (2,), np.uint16, "cpu"),
    ],
)
def test_quantizers_at_each_granularity(call, shape, dtype, provider):
    x, parameters = support.normal(2, 10, 21) * 3, (scales(*shape), codes(dtype, *shape))
    actual, expected = run_both(
        call.format("QuantizeLinear"), x, *parameters, output=dtype, provider=provider
    )
    assert_identical(actual, expected)
    back = run_both(
        call.format("DequantizeLinear"), expected, *parameters, output=np.float32, provider=provider
    )
    assert_identical(*back)


def test_ties_round_before_the_zero_point_is_added():
    x = np.float32([0.5, 1.5, 2.5, -0.5, 1e30, -np.inf, np.nan])
    actual = run_node("QuantizeLinear", x, np.float32(1), np.uint8(1), output=np.uint8)
    assert actual.tolist() == [1, 3, 3, 1, 255, 0, 0]


@on_both
@pytest.mark.parametrize(
    "x",
    [support.normal(3, 50), abs(support.normal(3, 50)), np.zeros((3, 50), np.float32), support.normal(0, 50)],
)
def test_dynamic_quantization(provider, x):
    proto = support.model(
        "g (float[n, m] x) => (uint8[n, m] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }"
    )
    for pair in zip(
        support.run(proto, {"x": x}, PROVIDERS[provider]), support.run_ort(proto, {"x": x}), strict=True
    ):
        assert_identical(*pair)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "a_zero", "b_zero"),
    [
        ((7, 2000), (2000, 19), (7,), (19,)),
        ((2, 7, 30), (2, 30, 19), (2, 7, 1), (2, 1, 19)),
        ((30,), (30, 19), (), (19,)),
        ((7, 0), (0, 19), (1,), ()),
    ],
)
def test_integer_products_are_exact(a_shape, b_shape, a_zero, b_zero):
    a, b = codes(np.uint8, *a_shape), codes(np.int8, *b_shape)
    rows, columns = codes(np.uint8, *a_zero), codes(np.int8, *b_zero)
    expected = (a.astype(np.int32) - (rows[:, None] if rows.ndim == 1 else rows)) @ (
        b.astype(np.int32) - columns
    )
    assert_identical(run_node("MatMulInteger", a, b, rows, columns, output=np.int32), expected)


def test_constant_weights_are_widened_once(monkeypatch):
    widened, centred = [], quantized_products.centred
    monkeypatch.setattr(
        quantized_products, "centred", lambda x, *zero: widened.append(x.dtype) or centred(x, *zero)
    )
    b = codes(np.int8, 30, 19)
    session = support.session(
        node_model("MatMulInteger", [codes(np.uint8, 1, 30), b], np.int32, constant=[1])[0]
    )
    for rows in (2, 3, 4):
        a = codes(np.uint8, rows, 30)
        assert_identical(session.run(None, {"x0": a})[0], a.astype(np.int32) @ b)
    assert widened.count(np.int8) == 1


def test_cuda_leaves_integer_products_to_the_cpu():
    with pytest.raises(tercet.Error, match="MatMulInteger"):
        run_node(
            "MatMulInteger", codes(np.uint8, 2, 2), codes(np.uint8, 2, 2), output=np.int32, provider="cuda"
        )


def test_qlinear_matmul_with_a_scale_for_each_column():
    a = codes(np.uint8, 2, 7, 30), scales(), codes(np.uint8)
    b = codes(np.uint8, 30, 19), scales(19), codes(np.uint8, 19)
    assert_identical(*run_both("QLinearMatMul", *a, *b, np.float32(0.7), np.uint8(101), constant=range(1, 8)))


@pytest.mark.parametrize("layout", support.LAYOUTS)
def test_qlinear_conv_pads_with_the_zero_point(layout):
    x = codes(np.uint8, 2, 4, 9, 8), scales(), np.uint8(77)
    w = codes(np.uint8, 6, 2, 3, 3), scales(6), np.full(6, 120, np.uint8)
    arrays = [*x, *w, np.float32(0.3), np.uint8(101), codes(np.int16, 6).astype(np.int32)]
    call = "QLinearConv <group = 2, pads = [1, 0, 2, 1], strides = [2, 1]>"
    proto, feeds = node_model(call, arrays, opset=21, constant=range(1, 9))
    assert_identical(support.run(proto, feeds, support.cpu(layout))[0], support.run_ort(proto, feeds)[0])


@pytest.mark.parametrize("has_options", [False, True])
def test_microsoft_products_to_float(has_options):
    b, b_zero, bias = codes(np.uint8, 30, 19), codes(np.uint8, 19), support.normal(19)
    options = [b_zero, bias] if has_options else []
    dynamic = run_both(
        "com.microsoft.DynamicQuantizeMatMul", support.normal(2, 7, 30), b, scales(19), *options
    )
    assert support.relative_error(*dynamic) < 1e-6
    inputs = [
        codes(np.uint8, 2, 7, 30),
        b,
        scales(1),
        scales(19),
        np.uint8(9) if has_options else None,
        *options,
    ]
    assert (
        support.relative_error(*run_both("com.microsoft.MatMulIntegerToFloat", *inputs, output=np.float32))
        < 1e-6
    )


def n_bits(bits=4, extra=""):
    call = f"com.microsoft.MatMulNBits <K = 80, N = 19, block_size = 32, bits = {bits}{extra}>"
    return call, support.normal(2, 7, 80), codes(np.uint8, 19, 3, 4 * bits), scales(19, 3)


@pytest.mark.parametrize(
    ("bits", "zeros", "provider"),
    [
        (2, "packed", "cpu"),
        (4, None, "cpu"),
        (4, "packed", "cpu"),
        (4, "float", "cpu"),
        (8, "packed", "cpu"),
        (4, "packed", "cuda"),
    ],
)
def test_matmul_n_bits(bits, zeros, provider):
    zero = {None: None, "packed": codes(np.uint8, 19, -(-3 * bits // 8)), "float": support.normal(19, 3) + 8}[
        zeros
    ]
    results = run_both(*n_bits(bits), zero, None, support.normal(19), constant=range(1, 6), provider=provider)
    assert support.relative_error(*results) < 1e-5


@pytest.mark.parametrize("constant", [[], [0]])
def test_packed_blocks_as_weights_and_as_inputs(constant):
    steps, values = np.float16([[0.5], [-2]]), codes(np.int8, 2, 32)
    packed = np.hstack([steps.view(np.uint8), values.view(np.uint8)]).reshape(-1)
    call = 'DequantizePacked <format = "gguf:q8_0", shape = [2, 32]>'
    actual = run_node(call, packed, output=np.float32, opset=29, constant=constant)
    assert_identical(actual, steps.astype(np.float32) * values)
    with pytest.raises(tercet.Error, match="68"):
        run_node(call, packed[1:], output=np.float32, opset=29, constant=constant)


X = support.normal(4, 6)
BYTES = codes(np.uint8, 4, 4)


@pytest.mark.parametrize(
    ("node", "output", "cause"),
    [
        (("QuantizeLinear", X, scales(5)), np.uint8, r"shape \[6\]"),
        (("QuantizeLinear", X, scales(6), codes(np.uint8, 5)), np.uint8, "same shape"),
        (("QuantizeLinear <axis = 2>", X, scales(6)), np.uint8, "axis 2"),
        (("QuantizeLinear <block_size = 2>", X, scales(4, 2)), np.uint8, r"shape \[4, 3\]"),
        (("MatMulInteger", BYTES, BYTES, BYTES), np.int32, "summed axis"),
        (("MatMulInteger", BYTES, BYTES, None, codes(np.uint8, 3)), np.int32, r"shape \[4\]"),
        (n_bits(3), np.float32, "bits=3"),
        (n_bits(extra=", weight_prepacked = 1"), np.float32, "weight_prepacked"),
        ((*n_bits(), None, np.zeros(80, np.int32)), np.float32, "g_idx"),
        ((*n_bits()[:3], scales(19, 2)), np.float32, "scales"),
        ((*n_bits()[:2], *n_bits(8)[2:]), np.float32, "B must have shape"),
    ],
)
def test_faults_are_named(node, output, cause):
    with pytest.raises(tercet.Error, match=cause):
        run_node(*node, output=output)
