"""ConvTranspose."""

import numpy as np
import pytest
from indexing_support import assert_matches_ort, attributes, graph, pick
from support import LAYOUTS, cpu, cuda, normal, run, session

import tercet


def random_case(seed):
    rng = np.random.default_rng(seed)
    rank, groups = pick(rng, 1, 2, 2, 3), pick(rng, 1, 1, 2, 3)
    channels, filters = rng.integers(1, 5, 2)
    extents, kernel, strides, dilations = (rng.integers(1, top, rank) for top in (7, 6, 5, 4))
    extra = rng.integers(0, strides)
    full = (extents - 1) * strides + (kernel - 1) * dilations + 1 + extra
    padding = pick(
        rng,
        {"pads": rng.integers(0, np.tile((full + 1) // 2, 2)).tolist()},
        {"output_shape": rng.integers(np.maximum(full - strides + 1, 1), full + 1).tolist()},
        {"auto_pad": pick(rng, "SAME_UPPER", "SAME_LOWER") if all(full >= extents * strides) else "VALID"},
    )
    lists = {"strides": strides.tolist(), "dilations": dilations.tolist(), "output_padding": extra.tolist()}
    node = f"y = ConvTranspose{attributes(group=groups, **lists, **padding)}(x, w{pick(rng, '', ', b')})"
    feeds = {"x": normal(2, groups * channels, *extents)}
    weights = {"w": normal(groups * channels, filters, *kernel), "b": normal(groups * filters)}
    if rng.random() < 0.3:
        return graph(node, feeds | weights), feeds | weights
    return graph(node, feeds, **weights), feeds


@pytest.mark.parametrize("seed", range(30))
def test_matches_onnx_runtime(seed):
    assert_matches_ort(*random_case(seed), cpu(LAYOUTS[seed % 2]), tolerance=2e-5)


@pytest.mark.parametrize("seed", range(4))
def test_cuda_inherits_it(seed):
    assert_matches_ort(*random_case(seed), cuda(LAYOUTS[seed % 2]), tolerance=2e-5)


@pytest.mark.parametrize("groups", [1, 2])
def test_plans_share_packed_weights_and_multiply_no_zeros(groups):
    x, w = normal(1, 8, 20), normal(8, 4, 16)
    ready = session(
        graph(f"y = ConvTranspose<group={groups}, strides=[8], pads=[4, 4]>(x, w)", {"x": x}, w=w)
    )
    packed = []
    for length in (20, 9):
        steps = ready._executor.shortcut([x[..., :length].copy()]).steps
        convs = [(p, launch) for p, launch in steps if isinstance(p, tercet.primitives.Conv)]
        assert [(conv.w.shape[2], conv.y.shape[2]) for conv, _ in convs] == [(2, length)] * 8
        packed.append({t.buffer for _, launch in convs for t in launch.arguments["factors"] if t.is_constant})
    assert packed[0] == packed[1] != set()


def test_same_padding_multiplies_the_size_even_if_the_kernel_is_short():
    feeds = {"x": np.float32([[[1, 2]]])}
    proto = graph('y = ConvTranspose<strides=[3], auto_pad="SAME_UPPER">(x, w)', feeds, w=np.float32([[[5]]]))
    assert run(proto, feeds)[0].tolist() == [[[5, 0, 0, 10, 0, 0]]]


def test_no_channels_leave_the_bias():
    feeds = {"x": normal(1, 0, 2)}
    proto = graph("y = ConvTranspose(x, w, b)", feeds, w=normal(0, 2, 2), b=np.float32([1, 2]))
    assert run(proto, feeds)[0].tolist() == [[[1, 1, 1], [2, 2, 2]]]


@pytest.mark.parametrize(
    ("text", "x", "w", "cause"),
    [
        ("", (1, 3, 4), (2, 2, 3), "must have 2 channels"),
        ("<group=2>", (1, 3, 4), (3, 2, 3), "do not form 2 groups"),
        ("<pads=[3, 3]>", (1, 3, 4), (3, 2, 3), "would have size 0"),
        ("<output_shape=[4, 4]>", (1, 3, 4), (3, 2, 3), "output_shape"),
    ],
)
def test_bad_geometry_names_the_node(text, x, w, cause):
    feeds = {"x": normal(*x), "w": normal(*w)}
    with pytest.raises(tercet.Error, match=f"node 'n'.*{cause}"):
        run(graph(f"[n] y = ConvTranspose{text}(x, w)", feeds), feeds)
