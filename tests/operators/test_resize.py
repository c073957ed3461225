"""Resize, Upsample and AffineGrid."""

import numpy as np
import pytest
from indexing_support import PROVIDERS, assert_matches_ort, attributes, graph, of_type, pick
from onnx.reference import ReferenceEvaluator
from support import normal, run, session

import tercet

TRANSFORMATIONS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")


def random_resize(rng, **given):
    x = normal(2, 3, *rng.integers(1, 14, 2))
    transformation = pick(rng, *TRANSFORMATIONS)
    text = attributes(coordinate_transformation_mode=transformation, **given)
    if rng.random() < 0.5:
        sizes = [2, 3, *rng.integers(1, 30, 2)]
        return graph(f"y = Resize{text}(x, , , sizes)", {"x": x}, sizes=sizes), {"x": x}
    scales = [max(pick(rng, 0.3, 0.5, 0.7, 1, 1.5, 2, 2.6, 3), 1.2 / extent) for extent in x.shape[2:]]
    return graph(f"y = Resize{text}(x, , scales)", {"x": x}, scales=np.float32([1, 1, *scales])), {"x": x}


@pytest.mark.parametrize("seed", [*range(30), 73, 98, 317, 809])
def test_nearest_breaks_ties_as_onnx_runtime_does(seed):
    rng = np.random.default_rng(seed)
    rounding = pick(rng, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    assert_matches_ort(*random_resize(rng, nearest_mode=rounding))


@pytest.mark.parametrize("seed", range(30))
def test_interpolation_matches_onnx_runtime(seed):
    rng = np.random.default_rng(seed)
    mode, antialias = pick(rng, "linear", "cubic"), pick(rng, 0, 1)
    exclude = pick(rng, 0, 1) if mode == "cubic" or antialias else 0
    proto, feeds = random_resize(
        rng, mode=mode, antialias=antialias, exclude_outside=exclude, cubic_coeff_a=pick(rng, -0.5, -0.75)
    )
    assert_matches_ort(proto, feeds, tolerance=1e-5)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("opset", "node", "scales"),
    [
        (7, "Upsample<mode={}, scales=[1.0, 1.0, 2.0, 1.7]>(x)", []),
        (9, "Upsample<mode={}>(x, scales)", [1, 1, 2.5, 3]),
        (10, "Resize<mode={}>(x, scales)", [1, 1, 0.6, 1.3]),
        (11, "Resize<mode={}>(x, none, scales)", [1, 1, 0.7, 2]),
        (11, "Resize<mode={}>(x, none, none, sizes)", []),
        (
            11,
            'Resize<mode={}, coordinate_transformation_mode="tf_half_pixel_for_nn">(x, none, none, sizes)',
            [],
        ),
    ],
)
def test_old_versions(opset, node, scales, mode):
    feeds, constants = {"x": normal(2, 3, 10, 9)}, {"scales": np.float32(scales), "none": np.float32([])}
    proto = graph("y = " + node.format(f'"{mode}"'), feeds, opset, sizes=[2, 3, 7, 20], **constants)
    assert_matches_ort(proto, feeds, tolerance=1e-5)


@PROVIDERS
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_crop_may_run_backwards_and_leave_the_image(mode, provider):
    text = attributes(mode=mode, coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=9.0)
    feeds, roi = {"x": normal(2, 3, 10, 9)}, np.float32([0, 0, 0.9, -0.3, 1, 1, 0.15, 1.2])
    proto = graph(f"y = Resize{text}(x, roi, , sizes)", feeds, roi=roi, sizes=[2, 3, 7, 20])
    assert_matches_ort(proto, feeds, provider, tolerance=1e-5)


@pytest.mark.parametrize(("mode", "passes"), [("nearest", 1), ("linear", 4)])
def test_channels_last_stays_so(mode, passes):
    body = f"""t = Transpose<perm=[0, 3, 1, 2]>(x) r = Resize<mode="{mode}">(t, , scales)
        y = Transpose<perm=[0, 2, 3, 1]>(r)"""
    feeds = {"x": normal(2, 5, 6, 16)}
    proto = graph(body, feeds, scales=np.float32([1, 1, 2, 3]))
    assert len(session(proto)._executor.shortcut([feeds["x"]]).steps) == passes
    assert_matches_ort(proto, feeds, tolerance=1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float16, np.float64])
def test_other_types_round_once_and_saturate(dtype):
    feeds = {"x": np.random.default_rng(0).choice([0, 1, 100, 255], (1, 2, 6, 7)).astype(dtype)}
    proto = graph('y = Resize<mode="cubic">(x, , scales)', feeds, scales=np.float32([1, 1, 1, 2]))
    (expected,) = ReferenceEvaluator(proto).run(None, feeds)
    np.testing.assert_array_equal(run(proto, feeds)[0], expected, strict=True)


def test_complex_numbers_are_blended_and_strings_only_moved():
    numbers, strings = ({"x": of_type(dtype, 2)} for dtype in (np.complex64, str))
    nearest, linear = (f'y = Resize<mode="{mode}">(x, , , n)' for mode in ("nearest", "linear"))
    (blended,) = run(graph(linear, numbers, n=[4]), numbers)
    assert blended.tolist() == [value * (1 + 2j) for value in (1, 1.25, 1.75, 2)]
    assert run(graph(nearest, strings, n=[3]), strings)[0].tolist() == ["1", "1", "2"]
    with pytest.raises(tercet.UnsupportedError, match="no meaning for string"):
        session(graph(linear, strings, n=[4]))


def test_an_empty_batch_is_resized():
    feeds = {"x": normal(0, 3, 4, 4)}
    proto = graph('y = Resize<mode="linear">(x, , , sizes)', feeds, sizes=[0, 3, 5, 6])
    assert run(proto, feeds)[0].shape == (0, 3, 5, 6)


@pytest.mark.parametrize(
    ("node", "geometry", "cause"),
    [
        ("Resize(x, , g)", np.float32([1, np.nan]), "positive and finite"),
        ("Resize(x, , g)", np.float32([1, 1e18]), "too large"),
        ("Resize(x, , g)", np.float32([2]), "must have 2 values"),
        ("Resize(x, , g)", np.float32([]), "exactly one"),
        ("Resize(x, , , g)", np.int64([2, -1]), "negative"),
        ('Resize<mode="area">(x, , , g)', np.int64([2, 1]), "mode is 'area'"),
        ('Resize<coordinate_transformation_mode="tf_crop_and_resize">(x, , , g)', np.int64([2, 1]), "roi"),
    ],
)
def test_bad_geometry_names_the_node(node, geometry, cause):
    feeds = {"x": normal(2, 3), "g": geometry}
    with pytest.raises(tercet.InputError, match=f"node 'n'.*{cause}"):
        run(graph(f"[n] y = {node}", feeds), feeds)


@PROVIDERS
@pytest.mark.parametrize(("size", "corners"), [([2, 1, 5, 9], 0), ([2, 1, 2, 9], 1), ([2, 3, 4, 1, 9], 0)])
def test_affine_grid(size, corners, provider):
    feeds = {"theta": normal(2, len(size) - 2, len(size) - 1)}
    proto = graph(f"y = AffineGrid<align_corners={corners}>(theta, size)", feeds, size=size)
    (expected,) = ReferenceEvaluator(proto).run(None, feeds)
    np.testing.assert_allclose(run(proto, feeds, provider)[0], expected, atol=1e-6, strict=True)
