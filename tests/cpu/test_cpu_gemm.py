import ml_dtypes
import numpy as np
import onnx
import pytest
from support import LAYOUTS, cpu, model, normal, relative_error, run, run_ort


def random_conv(seed):
    rng = np.random.default_rng(seed)
    rank, groups = int(rng.integers(1, 4)), int(rng.choice([1, 1, 2, 5, 24]))
    channels, filters = rng.choice([1, 3, 8, 37, 130], 2) if groups < 5 else rng.choice([1, 1, 2], 2)
    kernel, strides, dilations = (rng.integers(1, top, rank) for top in (4, 4 if seed % 2 else 2, 3))
    extents = (kernel - 1) * dilations + rng.integers(1, (300, 22, 7)[rank - 1], rank)
    pads = rng.integers(0, 3, 2 * rank)
    attributes = (
        f"group={groups}, strides={strides.tolist()}, dilations={dilations.tolist()}, pads={pads.tolist()}"
    )
    x = normal(int(rng.integers(1, 4)), channels * groups, *extents)
    return attributes, x, normal(filters * groups, channels, *kernel)


def conv_model(attributes, x, w, tail="y = Relu(c)", **constants):
    text = f"g (float{list(x.shape)} x) => (float[] y) {{ c = Conv<{attributes}>(x, w, b) {tail} }}"
    return model(text, w=w, b=normal(len(w)), **constants)


def assert_matches_ort(proto, feeds, layout="auto"):
    assert relative_error(run(proto, feeds, cpu(layout))[0], run_ort(proto, feeds)[0]) < 5e-6


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(60))
def test_conv_matches_onnx_runtime(seed, layout):
    attributes, x, w = random_conv(seed)
    assert_matches_ort(conv_model(attributes, x, w), {"x": x}, layout)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("other", [(2, 20, 9, 11), (20, 1, 1), (2, 1, 9, 11), (9, 1), (3, 2, 20, 9, 11)])
def test_a_residual_of_any_broadcast_is_added(other, layout):
    x = normal(2, 300, 9, 11)
    proto = conv_model("group=1", x, normal(20, 300, 1, 1), "s = Add(c, r) y = Relu(s)", r=normal(*other))
    assert_matches_ort(proto, {"x": x}, layout)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("channels", [3, 70])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_depthwise_conv_matches_onnx_runtime(seed, channels, layout):
    attributes, x, w = random_conv(seed)
    attributes = f"group={channels}," + attributes.partition(",")[2]
    x, w = normal(len(x), channels, *x.shape[2:]), normal(channels, 1, *w.shape[2:])
    proto = conv_model(attributes, x, w, "s = Mul(c, r) y = Relu(s)", r=normal(len(x), *[1] * (x.ndim - 1)))
    assert_matches_ort(proto, {"x": x}, layout)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_conv_pads_itself_and_takes_weights_as_an_input(auto_pad):
    proto = model(
        f'g (float[] x, float[] w) => (float[] y) {{ y = Conv<auto_pad="{auto_pad}", strides=[2, 1]>(x, w) }}'
    )
    assert_matches_ort(proto, {"x": normal(1, 6, 11, 10), "w": normal(18, 6, 2, 4)})


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 700), (700, 33)),
        ((203, 530), (530, 300)),
        ((7,), (7,)),
        ((7,), (2, 7, 5)),
        ((2, 5, 7), (7,)),
        ((2, 3, 13, 7), (7, 17)),
        ((2, 1, 13, 7), (3, 7, 17)),
        ((4, 0), (0, 3)),
        ((0, 4), (4, 3)),
    ],
)
@pytest.mark.parametrize("constant", [False, True])
def test_matmul_matches_numpy(left, right, constant):
    a, b = normal(*left), normal(*right, seed=1)
    text = f"g (float[] a{'' if constant else ', float[] b'}) => (float[] y) {{ y = MatMul(a, b) }}"
    (y,) = run(model(text, b=b), {"a": a}) if constant else run(model(text), {"a": a, "b": b})
    assert relative_error(y, np.asarray(a.astype(np.float64) @ b, np.float32)) < 1e-6


@pytest.mark.parametrize(
    ("trans_a", "trans_b", "bias"), [(0, 0, (9,)), (1, 0, (14, 1)), (0, 1, ()), (1, 1, (14, 9))]
)
def test_gemm_scales_and_transposes(trans_a, trans_b, bias):
    node = f"Gemm<transA={trans_a}, transB={trans_b}, alpha=0.5, beta=-2.0>(a, b, c)"
    feeds = {"a": normal(*(14, 20)[:: -1 if trans_a else 1]), "b": normal(*(20, 9)[:: -1 if trans_b else 1])}
    assert_matches_ort(
        model(f"g (float[] a, float[] b) => (float[] y) {{ y = {node} }}", c=normal(*bias)), feeds
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, np.int32, np.uint64])
def test_matmul_sums_exactly_in_every_type(dtype):
    name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()
    a, b = (np.random.default_rng(0).integers(0, 5, shape) for shape in ((7, 3000), (3000, 19)))
    proto = model(f"g ({name}[] a, {name}[] b) => ({name}[] y) {{ y = MatMul(a, b) }}")
    np.testing.assert_array_equal(
        run(proto, {"a": a.astype(dtype), "b": b.astype(dtype)})[0], (a @ b).astype(dtype)
    )
