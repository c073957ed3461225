"""The gathers, ReverseSequence, Trilu, OneHot and EyeLike."""

import numpy as np
import pytest
from indexing_support import PROVIDERS, assert_matches_ort, graph, of_type, pick
from support import normal, run

import tercet


@pytest.mark.parametrize("seed", range(12))
def test_gather_elements(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 5, rng.integers(1, 5))
    axis, extents = rng.integers(-len(shape), len(shape)), rng.integers(1, shape + 1)
    extents[axis] = rng.integers(0, 7)
    feeds = {"x": normal(*shape), "i": rng.integers(-shape[axis], shape[axis], extents)}
    assert_matches_ort(graph(f"y = GatherElements<axis={axis}>(x, i)", feeds), feeds)


@PROVIDERS
def test_gather_elements_with_an_index_expanded_over_rows(provider):
    feeds = {"x": normal(2, 5, 3, 16), "i": np.int32([[4, -5, 4], [1, 0, -1]]).reshape(2, 3, 1, 1)}
    proto = graph("e = Expand(i, s) y = GatherElements<axis=1>(x, e)", feeds, s=[2, 3, 3, 16])
    assert_matches_ort(proto, feeds, provider)


@pytest.mark.parametrize("seed", range(12))
def test_gather_nd(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 5, rng.integers(1, 5))
    batch = rng.integers(len(shape))
    indexed = shape[batch : rng.integers(batch, len(shape)) + 1]
    indices = rng.integers(-indexed, indexed, (*shape[:batch], *pick(rng, (), (3,), (2, 3)), len(indexed)))
    feeds = {"x": normal(*shape), "i": indices}
    assert_matches_ort(graph(f"y = GatherND<batch_dims={batch}>(x, i)", feeds), feeds)


@PROVIDERS
@pytest.mark.parametrize(
    ("node", "indices", "cause"),
    [
        # Each of these would still be inside the flat tensor.
        ("GatherElements<axis=1>", [[4], [0]], "index 4 is out of range for an axis of size 4"),
        ("GatherND", [[1, -5]], "index -5 is out of range for an axis of size 4"),
        ("GatherND<batch_dims=1>", [[0], [4], [0]], "index 4 is out of range for an axis of size 4"),
        ("ReverseSequence", [1, 4, 1, 1], "4 is out of range"),
        ("ReverseSequence", [1, -1, 1, 1], "out of range"),
        ("ReverseSequence", [1, 1, 1], "sequence_lens must have shape"),
        ("GatherElements", [[0] * 5], "larger than data only along axis 0"),
        ("GatherND", [0, 0, 0], "more parts than data has axes"),
        ("GatherND<batch_dims=1>", [[0]], "batch axes"),
    ],
)
def test_a_bad_index_names_the_node(node, indices, cause, provider):
    feeds = {"x": normal(3, 4), "i": np.int64(indices)}
    with pytest.raises(tercet.InputError, match=f"node 'n'.*{cause}"):
        run(graph(f"[n] y = {node}(x, i)", feeds), feeds, provider)


@PROVIDERS
@pytest.mark.parametrize(("time", "lengths"), [(0, [3, 0, 1, 2, 3]), (1, [5, 4, 0])])
def test_reverse_sequence(time, lengths, provider):
    feeds = {"x": normal(3, 5, 2), "n": np.int64(lengths)}
    proto = graph(f"y = ReverseSequence<time_axis={time}, batch_axis={1 - time}>(x, n)", feeds)
    expected = feeds["x"].copy()
    for sequence, length in zip(expected.swapaxes(0, 1 - time), lengths):
        sequence[:length] = sequence[:length][::-1].copy()
    np.testing.assert_array_equal(run(proto, feeds, provider)[0], expected)


@PROVIDERS
@pytest.mark.parametrize("k", [-(2**63), -2, 0, 3, 2**63 - 1])
def test_trilu_clears_even_nan(k, provider):
    feeds = {"x": np.where(normal(2, 9, 20) > 1, np.nan, normal(2, 9, 20)), "k": np.array(k)}
    proto = graph("u = Trilu(x, k) l = Trilu<upper=0>(x, k)", feeds, outputs="u l")
    for result, keep in zip(run(proto, feeds, provider), (np.triu, np.tril)):
        np.testing.assert_array_equal(result, keep(feeds["x"], np.clip(k, -99, 99)))


@PROVIDERS
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot_leaves_an_index_out_of_range_cold(axis, provider):
    feeds = {"v": np.float32([-1, 5]), "i": np.int64([[0, -1, 4], [-4, -5, 2]])}
    assert_matches_ort(graph(f"y = OneHot<axis={axis}>(i, d, v)", feeds, d=[4]), feeds, provider)


@pytest.mark.parametrize("k", [-7, -1, 0, 2])
def test_eye_like(k):
    feeds = {"x": normal(3, 5)}
    (y,) = run(graph(f"y = EyeLike<k={k}>(x)", feeds), feeds)
    np.testing.assert_array_equal(y, np.eye(3, 5, k, np.float32), strict=True)


@pytest.mark.parametrize("dtype", [str, np.complex128, bool])
def test_any_type_can_be_picked(dtype):
    x, zero = of_type(dtype, 2, 2), "" if dtype is str else 0
    body = "e = GatherElements(x, i) n = GatherND(x, i) t = Trilu(x) h = OneHot(j, d, n)"
    proto = graph(body, {"x": x}, outputs="e n t h", i=[[1, 0], [0, 1]], j=[1], d=2)
    (a, b), (c, d) = x.tolist()
    expected = [[[c, b], [a, d]], [c, b], [[a, b], [zero, d]], [[c, b]]]
    assert [y.tolist() for y in run(proto, {"x": x})] == expected
