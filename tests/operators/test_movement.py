"""Padding, blocks, and the corners of the shape operators."""

import ml_dtypes
import numpy as np
import pytest
from indexing_support import PROVIDERS, assert_matches_ort, attributes, graph, of_type, pick
from support import normal, run, session

import tercet


@pytest.mark.parametrize("seed", range(16))
def test_negative_pads_crop_before_the_rest_is_padded(seed):
    rng = np.random.default_rng(seed)
    mode, pads, x = (
        pick(rng, "constant", "edge", "reflect", "wrap"),
        rng.integers(-2, 7, (2, 2)),
        normal(5, 6),
    )
    (top, left), (bottom, right) = np.maximum(-pads, 0)
    expected = np.pad(x[top : 5 - bottom, left : 6 - right], np.maximum(pads, 0).T, mode)
    proto = graph(f'y = Pad<mode="{mode}">(x, pads)', {"x": x}, pads=pads.reshape(-1))
    np.testing.assert_array_equal(run(proto, {"x": x})[0], expected)


@pytest.mark.parametrize("dtype", [str, np.complex128, ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_any_type_can_be_padded(dtype):
    feeds = {"x": of_type(dtype, 3), "v": of_type(dtype, 5)[4:].reshape(())}
    body = 'a = Pad(x, p) b = Pad(x, p, v) c = Pad<mode="reflect">(x, p)'
    results = run(graph(body, feeds, outputs="a b c", p=[1, -1]), feeds)
    (one, two, _), five, zero = feeds["x"].tolist(), feeds["v"].item(), "" if dtype is str else 0
    assert [y.tolist() for y in results] == [[first, one, two] for first in (zero, five, two)]


@pytest.mark.parametrize(
    ("shape", "body", "constants"),
    [
        ((3, 4), "y = Pad(x, p)", {"p": [-5, 0, 4, 0]}),
        ((3, 4), "y = Pad(x, p, , a)", {"p": [2, -4], "a": [-1]}),
        ((0, 4), "y = Pad(x, p)", {"p": [1, 0, 1, 0]}),
        ((0, 4), 'y = Pad<mode="edge">(x, p)', {"p": [0, 1, 0, 1]}),
        (
            (3, 4),
            "y = Slice(x, s, e, , t)",
            {"s": [2**63 - 1, -99], "e": [-(2**63), -99], "t": [-(2**63), -1]},
        ),
        ((3, 4), "y = Slice(x, s, e)", {"s": [2, 9], "e": [1, 99]}),
        ((0, 4), "y = Slice(x, s, e, , t)", {"s": [-1, -1], "e": [-9, -9], "t": [-1, -2]}),
        ((3, 4), "a, y, b = Split<axis=1>(x, s)", {"s": [4, 0, 0]}),
        ((0, 7), "a, b, y = Split<axis=-1, num_outputs=3>(x)", {}),
        ((1, 3, 1), "y = Squeeze(x, a)", {"a": np.int64([])}),
        ((), "y = Unsqueeze(x, a)", {"a": 0}),
        ((1, 1), "y = Reshape(x, s)", {"s": np.int64([])}),
        ((0, 3, 4), "y = Reshape(x, s)", {"s": [-1, 12]}),
        ((0, 3), "y = Reshape<allowzero=1>(x, s)", {"s": [5, 0]}),
        ((3, 1), "y = Expand(x, s)", {"s": [0]}),
        ((3, 1), "y = Expand(x, s)", {"s": np.int64([])}),
        ((3, 2), "y = Tile(x, r)", {"r": [0, 2]}),
        ((), "y = Tile(x, r)", {"r": np.int64([])}),
        ((), "y = Flatten<axis=0>(x)", {}),
        ((3, 2), "y = Concat<axis=1>(e, x, e)", {"e": normal(3, 0)}),
        ((3, 2), "y = Concat<axis=1>(e, x)", {"e": normal(0, 0)}),
        ((3, 2), "y = Concat<axis=0>(x, e)", {"e": normal(0, 5)}),
        ((3, 2), "y = Gather(x, i)", {"i": np.int64([[]])}),
        ((3,), "c = ConstantOfShape(s) y = Mul(x, c)", {"s": np.int64([])}),
        ((3, 0), "y = MatMul(x, w)", {"w": normal(0, 2)}),
        ((0, 2, 3), "y = MatMul(x, w)", {"w": normal(3)}),
        ((0, 3), "y = Gemm<transA=1, beta=2.0>(x, w, c)", {"w": normal(0, 2), "c": normal(3, 1)}),
        ((5, 6), "y = CenterCropPad<axes=[1, 0]>(x, s)", {"s": [3, 8]}),
    ],
)
def test_a_corner_matches_onnx_runtime(shape, body, constants):
    feeds = {"x": np.asarray(normal(*shape))}
    assert_matches_ort(graph(body, feeds, **constants), feeds)


@pytest.mark.parametrize(
    ("shape", "node", "given", "cause"),
    [
        ((3,), "Pad(x, g)", [-2, -2], "negative dimension"),
        ((0,), 'Pad<mode="edge">(x, g)', [1, 0], "empty axis"),
        ((0,), "Reshape<allowzero=1>(x, g)", [0, 2**62, 2**62], "too large"),
        ((0,), "Reshape<allowzero=1>(x, g)", [0, -1], "cannot be reshaped"),
        ((0, 3), "Reshape(x, g)", [0, -1], "cannot be reshaped"),
        ((1,), "Reshape(x, g)", [1] * 70, "axes"),
        ((1,), "Expand(x, g)", [-1], "negative dimension"),
        ((4,), "Split<num_outputs=2>(x)", [], "num_outputs"),
        ((4,), "CenterCropPad(x, g)", [-1], "negative dimension"),
        ((1, 6, 2, 2), "DepthToSpace<blocksize=2>(x)", [], "do not form blocks"),
        ((1, 1, 4, 3), "SpaceToDepth<blocksize=2>(x)", [], "multiples of 2"),
        ((1, 4, 2), "Col2Im(x, g, g)", [2, 2], "must hold 1 blocks"),
    ],
)
def test_bad_geometry_names_the_node(shape, node, given, cause):
    feeds = {"x": normal(*shape), "g": np.int64(given)}
    with pytest.raises(tercet.Error, match=f"node 'n'.*{cause}"):
        run(graph(f"[n] y = {node}", feeds), feeds)


@pytest.mark.parametrize(
    "node", ["Conv(x, x)", "ConvTranspose(x, x)", "MaxPool<kernel_shape=[1, 1, 1, 1]>(x)"]
)
def test_four_spatial_axes_are_refused_at_load(node):
    with pytest.raises(tercet.UnsupportedError, match="more than 3 spatial axes"):
        session(graph(f"y = {node}", {"x": normal(1, 1, 2, 2, 2, 2)}))


@PROVIDERS
@pytest.mark.parametrize("perm", [[0, 1, 2, 3], [0, 3, 1, 2]], ids=["NCHW", "NHWC"])
@pytest.mark.parametrize("node", ["SpaceToDepth<blocksize=2>", 'DepthToSpace<blocksize=2, mode="CRD">'])
def test_blocks_move_in_either_layout(node, perm, provider):
    feeds = {"x": normal(2, 8, 6, 12)}
    assert_matches_ort(graph(f"t = Transpose<perm={perm}>(x) y = {node}(t)", feeds), feeds, provider)


@PROVIDERS
def test_col2im_sums_blocks_that_overlap(provider):
    text, feeds = attributes(strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 3]), {"x": normal(2, 18, 28)}
    proto = graph(f"y = Col2Im{text}(x, image, block)", feeds, image=[7, 6], block=[3, 2])
    assert_matches_ort(proto, feeds, provider, tolerance=1e-6)
