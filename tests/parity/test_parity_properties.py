"""Random cases. Kernels are compiled for a window or a mode, so those are few, and sizes vary freely."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from parity_support import in_each_layout, on_each_provider
from support import cpu

from tercet import parity
from tercet.ops.definition import Call
from tercet.ops.window import sliding_window
from tercet.parity.cases import pooling, sampling, scatter
from tercet.parity.cases.types import F32, I32
from tercet.parity.loops.pooling import max_pool

seeded = settings(max_examples=12, derandomize=True, deadline=None, database=None)

batches, channels, extents = st.integers(1, 3), st.sampled_from([2, 3, 5, 16, 17]), st.integers(2, 9)
images = st.tuples(batches, channels, extents, extents)
spreads = st.sampled_from(["any", "same"])


def assert_passes(case, provider, layout):
    cell = parity.check(case, provider(), layout)
    assert cell.status == "passed", f"{case}: {cell.cause}"


@st.composite
def paddings(draw):
    if auto_pad := draw(st.sampled_from([None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER"])):
        return {"auto_pad": auto_pad}
    return {"pads": draw(st.tuples(*[st.integers(0, 3)] * 4)), "ceil_mode": draw(st.integers(0, 1))}


@settings(seeded, max_examples=500)
@given(st.data(), paddings())
def test_output_shapes_agree_with_the_loops_for_any_window(data, padding):
    kernel, strides, dilations = (data.draw(st.tuples(*[st.integers(1, 4)] * 2)) for _ in range(3))
    shape = tuple((size - 1) * step + data.draw(st.integers(1, 9)) for size, step in zip(kernel, dilations))
    attributes = {"strides": strides, "dilations": dilations, "auto_pad": "NOTSET", **padding}
    _, outputs = sliding_window(Call("MaxPool", "", 22, attributes, None, (), (), (), 0), shape, kernel)
    assert outputs == max_pool(np.zeros((0, 0, *shape)), kernel_shape=kernel, **attributes)[0].shape[2:]


@on_each_provider
@in_each_layout
@pytest.mark.parametrize(
    ("make", "fill", "attributes"),
    [
        (pooling.argmax, "special", {}),
        (pooling.maximum, "negative", {}),
        (pooling.average, "random", {"count_include_pad": 1}),
    ],
    ids=["argmax", "max", "average"],
)
@seeded
@given(st.tuples(batches, channels, st.integers(3, 8), st.integers(3, 40)), paddings())
def test_pooling(provider, layout, make, fill, attributes, shape, padding):
    assert_passes(
        make(22, F32, shape, (3, 3), fill, strides=(2, 2), **attributes, **padding), provider, layout
    )


@in_each_layout
@pytest.mark.parametrize("make", [pooling.maximum, pooling.average], ids=["max", "average"])
@settings(seeded, max_examples=40)
@given(
    st.tuples(batches, st.sampled_from([2, 7]), st.integers(4, 9), st.integers(32, 40)),
    st.tuples(st.integers(1, 5), st.integers(1, 5)),
    st.sampled_from(["SAME_UPPER", "SAME_LOWER"]),
)
def test_pooling_that_keeps_the_size_on_the_cpu(layout, make, shape, dilations, auto_pad):
    assert_passes(
        make(22, F32, shape, (2, 3), "special", dilations=dilations, auto_pad=auto_pad), cpu, layout
    )


@on_each_provider
@in_each_layout
@seeded
@given(st.tuples(batches, channels, st.integers(1, 300)))
def test_global_pooling(provider, layout, shape):
    assert_passes(pooling.global_average(22, F32, shape), provider, layout)


@on_each_provider
@in_each_layout
@pytest.mark.parametrize("reduction", ["none", "add"])
@seeded
@given(st.tuples(extents, channels, extents), st.integers(-3, 2), spreads, st.data())
def test_scatter_elements(provider, layout, reduction, shape, axis, spread, data):
    limits = [20 if at == axis % 3 else size for at, size in enumerate(shape)]
    written = tuple(data.draw(st.integers(2, limit)) for limit in limits)
    case = scatter.elements(18, I32, shape, written, spread=spread, axis=axis, reduction=reduction)
    assert_passes(case, provider, layout)


@on_each_provider
@in_each_layout
@pytest.mark.parametrize("reduction", ["none", "max"])
@seeded
@given(st.tuples(extents, channels, extents), st.tuples(st.integers(0, 40), st.integers(1, 3)), spreads)
def test_scatter_nd(provider, layout, reduction, shape, index_shape, spread):
    case = scatter.nd(18, F32, shape, index_shape, "nan", spread=spread, reduction=reduction)
    assert_passes(case, provider, layout)


@on_each_provider
@in_each_layout
@seeded
@given(images, st.data())
def test_circular_cache(provider, layout, shape, data):
    length, starts = (
        data.draw(st.integers(1, shape[2])),
        data.draw(st.tuples(*[st.integers(0, 40)] * shape[0])),
    )
    assert_passes(scatter.cache(F32, shape, length, starts, mode="circular"), provider, layout)


@on_each_provider
@in_each_layout
@seeded
@given(images, st.sampled_from(["inside", "outside"]), st.integers(2, 5))
def test_roi_align(provider, layout, shape, boxes, count):
    assert_passes(sampling.roi(22, F32, shape, (2, 3), boxes, count=count), provider, layout)


@on_each_provider
@in_each_layout
@pytest.mark.parametrize("padding", ["zeros", "reflection"])
@seeded
@given(images, st.tuples(extents, extents), st.sampled_from(["random", "far", "eighths"]))
def test_grid_sample(provider, layout, padding, shape, outputs, points):
    assert_passes(sampling.grid(22, F32, shape, outputs, "linear", padding, points), provider, layout)
