"""Channels-last models are transposed nowhere, and `explain()` marks exactly the nodes that do transpose."""

import numpy as np
import pytest
import support
from support import model, normal, relative_error

from gpu_ep.devices.emulated import recording
from tercet.plan import lowering
from tercet.primitives import Map

CONSTANTS = {
    "w": normal(8, 8, 3, 3) / 8,
    "stem": normal(8, 1, 3, 3),
    "picture": normal(1, 8, 6, 5),
    "gain": normal(8),
    "scales": np.float32([1, 1, 2, 2]),
    "step": np.float32(0.05),
    "steps": np.linspace(0.02, 0.1, 8, dtype=np.float32),
    "zeros": np.zeros(8, np.int8),
    "margins": np.array([0, 0, 1, 2, 0, 0, 1, 1]),
    "size": np.array([2, 8, 6, 5]),
    "twice": np.array([1, 2, 1, 2]),
    "swap": np.array([2, 1, 0]),
    "lines": np.array([2, 8, 30]),
    "groups": np.array([2, 2, 4, 6, 5]),
    "zero": np.array([0]),
    "one": np.array([1]),
    "two": np.array([2]),
    "four": np.array([4]),
    "plane": np.array([2, 3]),
}


def network(body, channels=8):
    """`body` takes `t` to `u`, both NCHW by name. The model's input and output are NHWC, as tf2onnx writes."""
    text = f"""g (float[2, 6, 5, {channels}] x) => (y) {{
        t = Transpose<perm = [0, 3, 1, 2]>(x)
        {body}
        pooled = MaxPool<kernel_shape = [1, 2]>(u)
        y = Transpose<perm = [0, 2, 3, 1]>(pooled)
    }}"""
    return model(text, 21, **{name: np.asarray(a) for name, a in CONSTANTS.items()}), {
        "x": normal(2, 6, 5, channels)
    }


def innermost(tensor):
    walked = [axis for axis in range(tensor.rank) if tensor.shape[axis] > 1 and tensor.strides[axis]]
    return min(walked, key=lambda axis: abs(tensor.strides[axis]), default=None)


def transposes(primitive):
    """Whether a map reads something that changes from run to run across the way that it writes."""
    if not isinstance(primitive, Map) or (along := innermost(primitive.y)) is None:
        return False
    return any(not t.is_constant and t.strides[along] and innermost(t) != along for t in primitive.operands)


@pytest.fixture
def transposing(monkeypatch):
    """The maps that transpose, as lowered and before any is fused. It runs the model and returns the marks too."""
    found = []

    def fuse(program, *arguments, fuse=lowering.fuse):
        found.extend(filter(transposes, program.primitives))
        return fuse(program, *arguments)

    def run(proto, feeds):
        ready = support.session(proto)
        monkeypatch.setattr(lowering, "fuse", fuse)
        assert relative_error(ready.run(None, feeds)[0], support.run_ort(proto, feeds)[0]) < 1e-5
        marked = [row.op_type for row in ready.explain() if "converted" in row.reason]
        return [primitive.node.split()[0] for primitive in found], marked

    return run


KEPT = {
    "elementwise": "s = Sigmoid(t)  m = Mul(t, s)  u = Add(picture, m)",
    "Concat": "r = Relu(t)  u = Concat<axis = 1>(t, r)",
    "Concat of single channels": "a = ReduceMax(t, one)  b = ReduceMean(t, one)  u = Concat<axis = 1>(a, b)",
    "Pad": "u = Pad(t, margins)",
    "Pad by reflection": 'u = Pad<mode = "reflect">(t, margins)',
    "Resize": 'n = Resize(t, , scales)  u = Resize<mode = "linear">(n, , scales)',
    "Resize of one pixel": "m = ReduceMean(t, plane)  r = Resize(m, , , size)  u = Concat<axis = 1>(r, t)",
    "Expand of one pixel": "m = GlobalMaxPool(t)  e = Expand(m, size)  u = Add(e, t)",
    "Slice": "u = Slice(t, one, four, one)",
    "Tile": "u = Tile(t, twice)",
    "Gather": "u = Gather<axis = 1>(t, swap)",
    "a reduction": "u = ReduceSum(t, two)",
    "a reduction that drops its axis": "r = ReduceMax<keepdims = 0>(t, two)  u = Unsqueeze(r, two)",
    "CumSum": "axis = Squeeze(two)  u = CumSum(t, axis)",
    "Softmax and Hardmax": "s = Softmax<axis = 1>(t)  u = Hardmax<axis = 1>(s)",
    "normalisations": "n = InstanceNormalization(t, gain, gain)  u = LRN<size = 3>(n)",
    "Q and DQ": "q = QuantizeLinear(t, step)  u = DequantizeLinear(q, step)",
    "Q and DQ by channel": "q = QuantizeLinear(t, steps, zeros)  u = DequantizeLinear(q, steps, zeros)",
    "Reshape": "flat = Reshape(t, lines)  r = Relu(flat)  u = Reshape(r, size)",
    "DepthToSpace": "u = DepthToSpace<blocksize = 2>(t)",
}


@pytest.mark.parametrize("name", KEPT)
def test_nhwc_is_kept_through(name, transposing):
    assert transposing(*network(KEPT[name])) == ([], [])


def test_an_image_of_one_channel_takes_the_layout_that_its_result_is_wanted_in(transposing):
    proto = model(
        """g (float[2, 1, 6, 5] x) => (y) {
            wide = Concat<axis = 1>(x, x, x)  pooled = MaxPool<kernel_shape = [1, 2]>(wide)
            y = Transpose<perm = [0, 2, 3, 1]>(pooled) }"""
    )
    assert transposing(proto, {"x": normal(2, 1, 6, 5)}) == ([], [])


@pytest.mark.parametrize(
    ("body", "nodes"),
    [
        (
            "g = Reshape(t, groups)  s = Transpose<perm = [0, 2, 1, 3, 4]>(g)  u = Reshape(s, size)",
            ["Reshape", "Transpose"],
        ),
        ("other = Reshape(x, size)  u = Add(t, other)", ["Add"]),
        ("u, i = TopK(t, four)", ["TopK", "Transpose"]),
    ],
)
def test_explain_marks_the_nodes_that_transpose(body, nodes, transposing):
    assert transposing(*network(body)) == (nodes, nodes)


def test_a_channels_last_network_launches_no_transpose_on_cuda():
    body = """padded = Pad(t, margins)  c = Conv<pads = [0, 0, 0, 0]>(padded, stem)
        cut = Slice(c, zero, five, three)  placed = Add(cut, picture)
        q = QuantizeLinear(placed, step)  d = DequantizeLinear(q, step)
        both = Concat<axis = 1>(d, placed)  u = Resize(both, , scales)"""
    proto, feeds = network("five = Add(four, one)  three = Add(two, one)" + " " + body, channels=1)
    ready = support.session(proto, support.cuda(emulate=True))
    with recording() as launches:
        (y,) = ready.run(None, feeds)
    assert relative_error(y, support.run_ort(proto, feeds)[0]) < 1e-5
    assert launches and "tiled" not in [launch.kernel.kernel.factory for launch in launches]
    assert {row.layout for row in ready.explain()} == {"NHWC", None}
    assert not any("converted" in row.reason for row in ready.explain())


def test_a_weight_that_lies_across_its_image_is_relaid_once():
    weight = normal(1, 32, 4, 8)
    proto = model(
        """g (float[N, 4, 8, 32] x) => (y) {
            t = Transpose<perm = [0, 3, 1, 2]>(x)  u = Add(t, weight)  y = Transpose<perm = [0, 2, 3, 1]>(u) }""",
        weight=weight,
    )
    ready = support.session(proto, support.cuda(emulate=True))
    with recording() as launches:
        for x in (normal(2, 4, 8, 32), normal(3, 4, 8, 32)):
            np.testing.assert_array_equal(ready.run(None, {"x": x})[0], x + weight.transpose(0, 2, 3, 1))
    assert [launch.kernel.kernel.factory for launch in launches] == ["strided"] * 2
    (versions,) = ready._providers[0]._context.relaid_constants.values()
    assert len(versions) == 1
