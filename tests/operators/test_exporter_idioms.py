"""Graphs written the way tf2onnx and Paddle2ONNX write them."""

import numpy as np
import onnx
import pytest
from indexing_support import PROVIDERS, assert_matches_ort
from support import model, normal, session

INT32_MAX, INT64_MAX = 2**31 - 1, 2**63 - 1


def tensors(**values):
    return {name: np.asarray(value) for name, value in values.items()}


TF_NETWORK = model(
    """g (float[unk__1, unk__2, unk__3, 3] x) => (float[unk__4, unk__5, unk__6, 4] y) {
        t0 = Transpose<perm=[0, 3, 1, 2]>(x)
        c0 = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(t0, w)
        n0 = Transpose<perm=[0, 2, 3, 1]>(c0)
        biased = Add(n0, b)
        active = Relu(biased)
        t1 = Transpose<perm=[0, 3, 1, 2]>(active)
        p1 = MaxPool<auto_pad="SAME_UPPER", kernel_shape=[3, 3]>(t1)
        c1 = ConvTranspose<strides=[2, 2], pads=[0, 0, 1, 1]>(p1, up)
        y = Transpose<perm=[0, 2, 3, 1]>(c1)
    }""",
    13,
    w=normal(16, 3, 3, 3),
    b=normal(16),
    up=normal(16, 4, 3, 3) / 8,
)


@PROVIDERS
def test_tf_transposes_around_each_layer_move_nothing(provider):
    assert not any(row.converts_input for row in session(TF_NETWORK, provider).explain())
    for shape in ((1, 9, 12, 3), (2, 6, 5, 3)):
        assert_matches_ort(TF_NETWORK, {"x": normal(*shape)}, provider, tolerance=2e-5)


@pytest.mark.parametrize(
    "how",
    [
        'mode="nearest", nearest_mode="floor", coordinate_transformation_mode="asymmetric"',
        'mode="nearest", nearest_mode="floor", coordinate_transformation_mode="tf_half_pixel_for_nn"',
        'mode="nearest", nearest_mode="round_prefer_ceil", coordinate_transformation_mode="align_corners"',
        'mode="linear", nearest_mode="floor", coordinate_transformation_mode="half_pixel"',
        'mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1, coordinate_transformation_mode="half_pixel"',
    ],
)
def test_tf_resizes_to_a_size_computed_in_int32(how):
    proto = model(
        f"""g (float[N, H, W, 16] x) => (float[?, ?, ?, 16] y) {{
            shape = Shape(x)
            narrow = Cast<to=6>(shape)
            hw = Slice(narrow, one, three, zero)
            tripled = Mul(hw, i3)
            scaled = Div(tripled, i2)
            wide = Cast<to=7>(scaled)
            t = Transpose<perm=[0, 3, 1, 2]>(x)
            turned = Shape(t)
            nc = Slice(turned, zero, two)
            sizes = Concat<axis=0>(nc, wide)
            r = Resize<{how}>(t, empty, empty, sizes)
            y = Transpose<perm=[0, 2, 3, 1]>(r)
        }}""",
        11,
        **tensors(
            zero=[0], one=[1], two=[2], three=[3], i2=np.int32(2), i3=np.int32(3), empty=np.float32([])
        ),
    )
    assert [row.op_type for row in session(proto).explain() if row.provider] == [
        "Transpose",
        "Resize",
        "Transpose",
    ]
    for shape in ((1, 4, 6, 16), (2, 7, 5, 16)):
        assert_matches_ort(proto, {"x": normal(*shape)}, tolerance=1e-5)


@pytest.mark.parametrize(("dtype", "most"), [(np.int32, INT32_MAX), (np.int64, INT64_MAX)])
def test_tf_strided_slices_end_at_the_largest_integer(dtype, most):
    bounds = {"starts": [0, -1, 1], "ends": [most, -most, most], "axes": [0, 1, 2], "steps": [1, -1, 2]}
    proto = model(
        "g (float[N, T, 7] x) => (float[?, ?, 3] y) { y = Slice(x, starts, ends, axes, steps) }",
        13,
        **{name: np.array(values, dtype) for name, values in bounds.items()},
    )
    assert_matches_ort(proto, {"x": normal(2, 5, 7)})


@pytest.mark.parametrize("steps", [1, 5])
def test_tf_while_loop_reads_and_writes_tensor_arrays(steps):
    proto = model(
        """g (float[N, T, 4] x) => (float[?, ?, 4] y, float[?, 4] last) {
            by_time = Transpose<perm=[1, 0, 2]>(x)
            shape = Shape(by_time)
            narrow = Cast<to=6>(shape)
            first = Slice(narrow, zero, one)
            limit = Squeeze(first, zero)
            rest = Slice(shape, one, most)
            state = Expand(blank, rest)
            go = Less(i0, limit)
            done, last, stacked = Loop(forever, go, i0, state) <body = step (
                int64 n, bool going, int32 time, float[?, ?] h
            ) => (bool again, int32 later, float[?, ?] h2, float[?, ?] out) {
                index = Unsqueeze(time, zero)
                picked = Gather(by_time, index)
                item = Squeeze(picked, zero)
                mixed = MatMul(h, w)
                total = Add(item, mixed)
                h2 = Tanh(total)
                out = Identity(h2)
                later = Add(time, i1)
                again = Less(later, limit)
            }>
            y = Transpose<perm=[1, 0, 2]>(stacked)
        }""",
        13,
        **tensors(zero=[0], one=[1], most=[INT64_MAX], forever=INT64_MAX, i0=np.int32(0), i1=np.int32(1)),
        **tensors(w=normal(4, 4), blank=np.float32(0)),
    )
    assert_matches_ort(proto, {"x": normal(3, steps, 4)}, tolerance=1e-5)


def paddle(body, opset, **weights):
    """Weights in Constant nodes, and -1 for each dimension that is not fixed."""
    proto = model(f"g (float[-1, 3, -1, -1] x) => (float[] y) {{ {body} }}", opset)
    for name, value in tensors(**weights).items():
        proto.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(value))
        )
    return proto


@pytest.mark.parametrize(
    ("opset", "clip", "upsample"),
    [
        (9, "Clip<min=0.0, max=6.0>(shifted)", 'Upsample<mode="nearest">(swish, scales)'),
        (10, "Clip<min=0.0, max=6.0>(shifted)", 'Resize<mode="linear">(swish, scales)'),
        (
            11,
            "Clip(shifted, low, six)",
            'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(swish, none, scales)',
        ),
    ],
)
def test_paddle_detection_head(opset, clip, upsample):
    proto = paddle(
        f"""same = Identity(x)
            still = Identity(same)
            kernel = Identity(w)
            c = Conv<dilations=[1, 1], group=1, kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2]>(still, kernel)
            n = BatchNormalization<epsilon=0.00001, momentum=0.9>(c, b, b, b, variance)
            shifted = Add(n, three)
            clipped = {clip}
            product = Mul(n, clipped)
            swish = Div(product, six)
            large = {upsample}
            d = ConvTranspose<kernel_shape=[2, 2], strides=[2, 2], pads=[0, 0, 0, 0]>(large, up)
            bias = Reshape(one, unit)
            logits = Add(d, bias)
            p = Sigmoid(logits)
            y = Identity(p)""",
        opset,
        **{
            "w": normal(8, 3, 3, 3) / 4,
            "b": normal(8),
            "variance": normal(8) ** 2 + 1,
            "up": normal(8, 1, 2, 2),
        },
        **{name: np.float32([value]) for name, value in {"low": 0, "one": 1, "three": 3, "six": 6}.items()},
        **{"scales": np.float32([1, 1, 2, 2]), "none": np.float32([]), "unit": [1, 1, 1, 1]},
    )
    for shape in ((1, 3, 8, 10), (2, 3, 5, 7)):
        assert_matches_ort(proto, {"x": normal(*shape)}, tolerance=1e-5)


def test_paddle_recognition_head():
    proto = paddle(
        """shape = Shape(x)
            narrow = Cast<to=6>(shape)
            batch = Slice(narrow, zero, one, zero, one)
            wide = Cast<to=7>(batch)
            target = Concat<axis=0>(wide, rest)
            flat = Reshape(x, target)
            by_time = Transpose<perm=[2, 0, 1]>(flat)
            state_shape = Concat<axis=0>(two, wide, twenty)
            state = ConstantOfShape<value = float[1] {0}>(state_shape)
            gates = Concat<axis=0>(w, w)
            h, h_last, c_last = LSTM<direction="bidirectional", hidden_size=20>(by_time, gates, r, b, , state, state)
            by_batch = Transpose<perm=[2, 0, 1, 3]>(h)
            joined = Reshape(by_batch, merge)
            ahead, behind = Split<axis=2, split=[20, 20]>(joined)
            y = Sub(ahead, behind)""",
        11,
        **{"zero": [0], "one": [1], "two": [2], "twenty": [20], "rest": [3, -1], "merge": [0, 0, -1]},
        **{"w": normal(1, 80, 3), "r": normal(2, 80, 20) / 4, "b": normal(2, 160)},
    )
    for shape in ((2, 3, 1, 7), (3, 3, 2, 2)):
        assert_matches_ort(proto, {"x": normal(*shape)}, tolerance=1e-5)
