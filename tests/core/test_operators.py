"""The operators around the kernels, on both providers that run primitives."""

import numpy as np
import onnx
import pytest
from support import cpu, cuda, model, normal, run, run_ort

import tercet

PROVIDERS = pytest.mark.parametrize("provider", [cpu(), cuda()], ids=["cpu", "cuda"])
X = normal(2, 5, 4, 9)


def graph(body, opset=22, result="float"):
    return model(f"g (float[2, 5, 4, 9] x) => ({result}[] y) {{ {body} }}", opset)


def ints(name, *values):
    return f"{name} = Constant<value = int64[{len(values)}] {{{', '.join(map(str, values))}}}>() "


@PROVIDERS
@pytest.mark.parametrize(
    "body",
    [
        "a = Sigmoid(x) b = Tanh(x) c = Erf(x) d = Exp(x) y = Sum(a, b, c, d)",
        "a = Abs(x) b = Log(a) c = Sqrt(a) d = Reciprocal(c) e = Pow(a, x) y = Sum(b, d, e)",
        "a = LeakyRelu<alpha=0.3>(x) b = HardSigmoid(x) c = HardSwish(x) d = PRelu(x, b) y = Min(a, c, d)",
        "a = Floor(x) b = Ceil(x) c = Round(x) d = Clip(x) e = Dropout(d) y = Sum(a, b, c, e)",
        "n = Neg(x) a = Less(x, n) b = GreaterOrEqual(x, x) c = Not(a) d = And(c, b) y = Where(d, x, n)",
        "m = Constant<value_float=0.5>() y = Clip(x, , m)",
        "s = Constant<value_floats=[1.0, 2.0, 3.0, 4.0, 5.0]>() y = BatchNormalization(x, s, s, s, s)",
        ints("a", 2, 3) + "y = ReduceMean(x, a)",
        ints("a", 0, -2) + "t = Transpose<perm=[0, 2, 3, 1]>(x) y = ReduceMax<keepdims=0>(t, a)",
        "y = ReduceMean<keepdims=0>(x)",
        ints("s", -1, 1)
        + ints("e", -99, 99)
        + ints("a", 3, 1)
        + ints("t", -2, 3)
        + "y = Slice(x, s, e, a, t)",
        "a, b = Split<axis=1, num_outputs=2>(x) y = Concat<axis=-3>(b, x, a)",
        ints("s", 0, -1, 4) + "t = Transpose(x) y = Reshape(t, s)",
        ints("a", 0, -1) + "u = Unsqueeze(x, a) s = Squeeze(u) y = Flatten<axis=-1>(s)",
        ints("r", 1, 2, 1, 3) + "y = Tile(x, r)",
        ints("s", 3, 1, 1, 1, 1) + "y = Expand(x, s)",
        "s = Shape<start=2>(x) c = ConstantOfShape<value = float[1] {2}>(s) y = Div(x, c)",
        ints("i", 3, -1, 0, 3) + "y = Gather<axis=2>(x, i)",
        ints("p", 0, 1, 2, -3, 0, 0, -1, 4) + "v = Constant<value_float=7.0>() y = Pad(x, p, v)",
        *(
            ints("p", 0, 1, 3, 2, 1, 0, 1, 8) + f'y = Pad<mode="{m}">(x, p)'
            for m in ("edge", "reflect", "wrap")
        ),
    ],
)
def test_an_operator_matches_onnx_runtime(body, provider):
    (result,), (expected,) = run(graph(body), {"x": X}, provider), run_ort(graph(body), {"x": X})
    np.testing.assert_allclose(result, expected, rtol=2e-6, atol=2e-6, strict=True)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_padding_may_be_longer_than_the_axis(mode):
    proto = graph(ints("p", 0, 0, 13, 0, 5, 0, 10, 0) + f'y = Pad<mode="{mode}">(x, p)')
    np.testing.assert_array_equal(
        run(proto, {"x": X})[0], np.pad(X, [(0, 5), (0, 0), (13, 10), (0, 0)], mode)
    )


@pytest.mark.parametrize(
    "body",
    [
        "y = Clip<min=-0.5>(x)",
        "y = Slice<starts=[1], ends=[3], axes=[1]>(x)",
        "y = Pad<pads=[0,0,1,0,0,0,0,2], value=3.0>(x)",
    ],
)
def test_old_opsets_take_attributes_where_new_ones_take_inputs(body):
    np.testing.assert_array_equal(run(graph(body, 9), {"x": X})[0], run_ort(graph(body, 9), {"x": X})[0])


@PROVIDERS
@pytest.mark.parametrize("body", ["Relu(x)", "Max(z, x)", "Min(x, z)", "Clip(x, z, z)"])
def test_nan_propagates(body, provider):
    proto = model(f"g (float[20] x) => (float[20] y) <float z = {{0}}> {{ y = {body} }}")
    x = np.float32([np.nan, 0] * 10)
    np.testing.assert_array_equal(run(proto, {"x": x}, provider)[0], x)


@PROVIDERS
def test_integer_division_truncates_and_never_traps(provider):
    proto, lowest = model("g (int32[5] a, int32[5] b) => (int32[5] y) { y = Div(a, b) }"), -(2**31)
    feeds = {"a": np.int32([7, -7, 5, lowest, 9]), "b": np.int32([2, 2, 0, -1, -1])}
    assert run(proto, feeds, provider)[0].tolist() == [3, -3, 0, lowest, -9]


@PROVIDERS
@pytest.mark.parametrize("to", ["FLOAT16", "BFLOAT16", "DOUBLE", "INT8", "INT64", "BOOL"])
def test_cast_matches_numpy(to, provider):
    code = getattr(onnx.TensorProto, to)
    x = np.concatenate([normal(40) * 30, np.float32([0, -0.0, 1e-7, 1 + 2**-11, 1 + 2**-8])])
    proto = model(f"g (float[45] x) => ({to.lower()}[45] y) {{ y = Cast<to={code}>(x) }}")
    expected = x.astype(onnx.helper.tensor_dtype_to_np_dtype(code))
    assert run(proto, {"x": x}, provider)[0].tobytes() == expected.tobytes()


def test_exp_is_accurate_from_underflow_to_overflow():
    x = np.concatenate([np.linspace(-110, 95, 20001), [np.nan, np.inf, -np.inf]]).astype(np.float32)
    with np.errstate(over="ignore"):
        expected = np.exp(x.astype(np.float64)).astype(np.float32)
    result = run(model("g (float[N] x) => (float[N] y) { y = Exp(x) }"), {"x": x})[0]
    np.testing.assert_allclose(result, expected, rtol=2.4e-7, atol=1.5e-45)


def test_strings_can_be_moved():
    proto = model('g (string[2] x) => (string[?] y) <string[1] c = {"é"}> { y = Concat<axis=0>(x, c, x) }')
    assert run(proto, {"x": np.array(["a", ""])})[0].tolist() == ["a", "", "é", "a", ""]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (ints("s", 7, -1) + "[n] y = Reshape(x, s)", "cannot be reshaped"),
        ("[n] y = Transpose<perm=[0, 1, 1, 2]>(x)", "not a permutation"),
        ("[n] y = Concat<axis=4>(x, x)", "axis 4 is out of range"),
        (ints("i", 0, 5) + "[n] y = Gather<axis=1>(x, i)", "index 5 is out of range"),
        ("[n] y = MaxPool<kernel_shape=[9, 9]>(x)", "does not fit"),
        ("[n] y = MaxPool<kernel_shape=[2, 2], strides=[0, 1]>(x)", "strides"),
        ("[n] y = MatMul(x, x)", "inner dimensions"),
        (ints("s", 1 << 50, 1, 1, 1, 1) + "[n] y = Expand(x, s)", "too large"),
    ],
)
def test_bad_geometry_names_the_node(body, cause):
    with pytest.raises(tercet.Error, match=f"node 'n'.*{cause}"):
        run(graph(body), {"x": X})
