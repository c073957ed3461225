"""Kinds of fault that users have reported in ONNX runtimes. Expected values are worked out by hand."""

import numpy as np
import pytest
import support
from parity_support import assert_same

import tercet

INF = np.inf


@pytest.fixture(params=support.LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture(params=[support.cpu, support.cuda], ids=["cpu", "cuda"])
def provider(request, layout):
    return request.param(layout)


@pytest.fixture
def run(provider):
    """Runs a graph in ONNX text. Feeds are flat lists, and take the declared types and shapes."""

    def run(text, **feeds):
        session = support.session(support.model(text), provider)
        shapes = {value.name: value.shape for value in session.get_inputs()}
        return session.run(None, {n: np.reshape(list(v), shapes[n]).tolist() for n, v in feeds.items()})

    return run


def floats(values, *shape, dtype=np.float32):
    return np.array(values, dtype).reshape(shape)


def test_ceil_mode_allows_a_kernel_longer_than_the_input(run):
    text = """g (float[1, 2, 3] x) => (float[1, 2, 1] y) {
        y = AveragePool <ceil_mode = 1, kernel_shape = [5], strides = [5]> (x)
    }"""
    assert_same(run(text, x=[1, 2, 6, -4, 0, 1]), [floats([3, -1], 1, 2, 1)])


def test_a_pad_may_be_as_large_as_the_kernel(run):
    text = """g (float[1, 2, 3] x) => (float[1, 2, 4] y) {
        y = AveragePool <count_include_pad = 1, kernel_shape = [2], pads = [2, 0]> (x)
    }"""
    assert_same(run(text, x=[2, 4, 8, -2, 6, 0]), [floats([0, 1, 3, 6, 0, -1, 2, 3], 1, 2, 4)])


def test_average_pool_drops_a_ceil_window_that_starts_in_the_padding(run):
    text = """g (float[1, 2, 3, 3] x) => (float[1, 2, 2, 2] y) {
        y = AveragePool <ceil_mode = 1, kernel_shape = [2, 2], pads = [1, 1, 1, 1], strides = [2, 2]> (x)
    }"""
    assert_same(run(text, x=range(18)), [floats([0, 1.5, 4.5, 6, 9, 10.5, 13.5, 15], 1, 2, 2, 2)])


def test_max_pool_3d_drops_a_ceil_window_that_starts_in_the_padding(run):
    text = """g (float[1, 2, 3, 1, 4] x) => (float[1, 2, 2, 1, 2] y) {
        y = MaxPool <
            ceil_mode = 1, kernel_shape = [2, 2, 3], pads = [1, 1, 0, 1, 1, 0], strides = [2, 2, 2]
        > (x)
    }"""
    assert_same(run(text, x=range(24)), [floats([2, 3, 10, 11, 14, 15, 22, 23], 1, 2, 2, 1, 2)], exact=True)


def test_global_max_of_minus_infinity_is_minus_infinity(run):
    text = "g (float[1, 2, 2, 2] x) => (float[1, 2, 1, 1] y) { y = GlobalMaxPool (x) }"
    assert_same(run(text, x=[-3, -INF, -2, -5, *[-INF] * 4]), [floats([-2, -INF], 1, 2, 1, 1)], exact=True)


def test_a_window_of_minus_infinity_has_a_valid_index(run):
    text = """g (float[1, 2, 1, 4] x) => (float[1, 2, 1, 3] y, int64[1, 2, 1, 3] i) {
        y, i = MaxPool <kernel_shape = [2, 2], pads = [1, 1, 0, 1], strides = [2, 2]> (x)
    }"""
    expected = [floats([-INF, 2, 0, *[-INF] * 3], 1, 2, 1, 3), np.reshape([0, 2, 3, 4, 5, 7], (1, 2, 1, 3))]
    assert_same(run(text, x=[-INF, 1, 2, 0, *[-INF] * 4]), expected, exact=True)


def test_column_major_indices_count_within_each_plane(run):
    text = """g (float[1, 2, 2, 4] x) => (float[1, 2, 1, 2] y, int64[1, 2, 1, 2] i) {
        y, i = MaxPool <kernel_shape = [2, 2], storage_order = 1, strides = [2, 2]> (x)
    }"""
    x = [[0, 5, 0, 0], [0, 0, 6, 0], [0, 0, 0, 8], [7, 0, 0, 0]]
    expected = [floats([5, 6, 7, 8], 1, 2, 1, 2), np.reshape([2, 5, 9, 14], (1, 2, 1, 2))]
    assert_same(run(text, x=x), expected, exact=True)


def test_same_upper_pads_for_the_dilated_kernel(run):
    text = """g (float[1, 2, 1, 5] x) => (float[1, 2, 1, 5] y) {
        y = MaxPool <auto_pad = "SAME_UPPER", dilations = [1, 3], kernel_shape = [1, 2]> (x)
    }"""
    expected = floats([3, 4, 5, 3, 4, -3, -1, -2, -3, -4], 1, 2, 1, 5)
    assert_same(run(text, x=[1, 2, 3, 4, 5, -1, -2, -3, -4, -5]), [expected], exact=True)


def test_int8_channels_last_padding_never_wins(run):
    text = """g (int8[1, 3, 2] x) => (int8[1, 2, 2] y) {
        planes = Transpose <perm = [0, 2, 1]> (x)
        pooled = MaxPool <kernel_shape = [3], pads = [1, 1], strides = [2]> (planes)
        y = Transpose <perm = [0, 2, 1]> (pooled)
    }"""
    expected = np.array([[[-128, -7], [-100, 127]]], np.int8)
    assert_same(run(text, x=[-128, -7, -128, -9, -100, 127]), [expected])


def test_zeros_from_a_pad_node_count_in_the_average(run):
    text = """g (float[1, 2, 2, 2] x) => (float[1, 2, 2, 2] y) <int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}> {
        padded = Pad (x, pads)
        y = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (padded)
    }"""
    assert_same(run(text, x=range(4, 36, 4)), [floats(range(1, 9), 1, 2, 2, 2)])


def test_max_unpool_restores_an_odd_shape(run):
    text = """g (float[1, 2, 1, 1] x, int64[1, 2, 1, 1] i) => (float[1, 2, 3, 3] y)
    <int64[4] s = {1, 2, 3, 3}> {
        y = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2]> (x, i, s)
    }"""
    expected = np.zeros((1, 2, 3, 3), np.float32)
    expected[0, 0, 1, 1], expected[0, 1, 1, 0] = 5, 7
    assert_same(run(text, x=[5, 7], i=[4, 12]), [expected], exact=True)


def test_cubic_border_clamps_each_tap_and_not_the_coordinate(run):
    text = """g (float[1, 2, 1, 4] x, float[1, 1, 1, 2] grid) => (float[1, 2, 1, 1] y) {
        y = GridSample <mode = "cubic", padding_mode = "border"> (x, grid)
    }"""
    # Half a pixel outside, the second pixel has weight -3/32, and the first has the rest.
    assert_same(run(text, x=[0, 32, 9, 9, 32, 0, 9, 9], grid=[-1, 0]), [floats([-3, 35], 1, 2, 1, 1)])


def test_a_volume_grid_lists_width_then_height_then_depth(run):
    text = """g (float[1, 2, 2, 2, 2] x, float[1, 1, 1, 2, 3] grid) => (float[1, 2, 1, 1, 2] y) {
        y = GridSample <mode = "linear"> (x, grid)
    }"""
    outputs = run(text, x=range(16), grid=[0.5, 0, -0.25, 1, 0.5, 0.5])
    assert_same(outputs, [floats([3, 3.5, 11, 7.5], 1, 2, 1, 1, 2)])


def test_float16_updates_add_up(run):
    text = """g (float16[2, 2] x, int64[2, 3] i, float16[2, 3] u) => (float16[2, 2] y) {
        y = ScatterElements <axis = 1, reduction = "add"> (x, i, u)
    }"""
    # In float16, 2048 + 1 is 2048.
    outputs = run(text, x=[1, 2, 2048, 4], i=[1, -1, 0, 0, -2, 1], u=[0.25, 0.5, -2, 1, 1, 3])
    assert_same(outputs, [floats([-1, 2.75, 2050, 7], 2, 2, dtype=np.float16)], exact=True)


def test_no_update_is_lost_among_many_duplicates(run):
    text = """g (float[3, 2] x, int64[3, 1] i, float[3, 2] u) => (float[3, 2] y)
    <int64[2] times = {30000, 1}> {
        indices = Tile (i, times)
        updates = Tile (u, times)
        y = ScatterND <reduction = "add"> (x, indices, updates)
    }"""
    outputs = run(text, x=range(6), i=[2, 0, 2], u=[1, 2, 3, 4, 5, 6])
    assert_same(outputs, [floats([90000, 120001, 2, 3, 180004, 240005], 3, 2)], exact=True)


def test_bfloat16_takes_the_max(run):
    text = """g (float[2, 2] x, int64[3, 1] i, float[3, 2] u) => (float[2, 2] y) {
        data = Cast <to = 16> (x)
        updates = Cast <to = 16> (u)
        scattered = ScatterND <reduction = "max"> (data, i, updates)
        y = Cast <to = 1> (scattered)
    }"""
    outputs = run(text, x=[-4, 1, -9, 0], i=[1, 0, 1], u=[-7, 2, -5, 3, -8, -1])
    assert_same(outputs, [floats([-4, 3, -7, 2], 2, 2)], exact=True)


def test_no_updates_leave_the_data(provider):
    model = support.model("""g (float[3, 2] x, int64[0, 1] i, float[0, 2] u) => (float[3, 2] y) {
        y = ScatterND (x, i, u)
    }""")
    feeds = {"x": support.normal(3, 2), "i": np.zeros((0, 1), np.int64), "u": support.normal(0, 2)}
    assert_same(support.run(model, feeds, provider), [feeds["x"]], exact=True)


def test_an_empty_index_tuple_addresses_the_whole_tensor(run):
    text = """g (float[1, 2] x, int64[2, 0] i, float[2, 1, 2] u) => (float[1, 2] y) {
        y = ScatterND <reduction = "add"> (x, i, u)
    }"""
    assert_same(run(text, x=[1, 2], i=[], u=[10, 20, 100, 200]), [floats([111, 222], 1, 2)], exact=True)


def test_strings_of_any_length_scatter_on_the_host(provider):
    model = support.model("""g (string[2, 2] x, int64[2, 2] i, string[2] u) => (string[2, 2] y) {
        y = ScatterND (x, i, u)
    }""")
    session = tercet.InferenceSession(model, providers=[provider])
    feeds = {"x": [["p", "qq"], ["", "r"]], "i": [[1, 1], [0, 0]], "u": ["longer than all the others", "ü"]}
    assert session.run(None, feeds)[0].tolist() == [["ü", "qq"], ["", "longer than all the others"]]
    assert [row.provider for row in session.explain()] == ["CPUExecutionProvider"]


def test_scatter_does_not_overwrite_data_that_is_read_later(run):
    text = """g (float[1, 2, 2] x, int64[1, 1, 2] i, float[1, 1, 2] u) => (float[1, 2, 2] y) {
        data = Relu (x)
        once = ScatterElements <axis = 1> (data, i, u)
        twice = ScatterElements <axis = 1, reduction = "add"> (once, i, u)
        y = Sub (twice, data)
    }"""
    assert_same(
        run(text, x=[1, 2, 3, 4], i=[1, 0], u=[10, 20]), [floats([0, 38, 17, 0], 1, 2, 2)], exact=True
    )


def test_max_unpool_refuses_an_index_past_the_output(run):
    text = """g (float[1, 2, 1] x, int64[1, 2, 1] i) => (float[1, 2, 2] y) {
        y = MaxUnpool <kernel_shape = [2], strides = [2]> (x, i)
    }"""
    with pytest.raises(tercet.Error, match="MaxUnpool node with output 'y': index 4"):
        run(text, x=[1, 2], i=[0, 4])


def test_roi_align_refuses_a_batch_index_past_the_batch(run):
    text = """g (float[2, 2, 2, 2] x, float[1, 4] rois, int64[1] batch) => (float[1, 2, 1, 1] y) {
        y = RoiAlign <sampling_ratio = 2> (x, rois, batch)
    }"""
    with pytest.raises(tercet.Error, match="RoiAlign node with output 'y': index 2"):
        run(text, x=range(16), rois=[0, 0, 1, 1], batch=[2])


def test_scatter_elements_refuses_an_index_that_lands_in_the_next_row(run):
    text = """g (float[2, 2] x, int64[2, 1] i, float[2, 1] u) => (float[2, 2] y) {
        y = ScatterElements <axis = 1> (x, i, u)
    }"""
    with pytest.raises(tercet.Error, match="ScatterElements node with output 'y': index 2"):
        run(text, x=range(4), i=[2, 0], u=[8, 9])
