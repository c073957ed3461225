"""An index out of range is an error that names the node, and the session survives it."""

import numpy as np
import pytest
import support
from parity_support import assert_same, in_each_layout, on_each_provider

import tercet
from tercet.parity.cases.sampling import roi
from tercet.parity.cases.scatter import cache, elements, nd, scatter, unpool
from tercet.parity.cases.types import F16, F32, I32
from tercet.parity.graphs import NODE_NAME, build

# These are in range once cut to 32 bits, or overflow when an extent is added or a stride multiplied in.
HUGE = [2**32, 2**32 + 1, -(2**32), 2**63 - 1, -(2**63)]

# A case, which of its inputs holds indices, and values that its last index may not have.
BAD_INDICES = [
    (scatter(9, F32, (2, 3, 4, 5), (2, 3, 6, 5), axis=2), 1, [4, -5, *HUGE]),
    (elements(16, F32, (4, 67, 3), (9, 67, 3), reduction="add"), 1, [4, -5, *HUGE]),
    (
        elements(18, F32, (2, 3, 6), (2, 3, 9), axis=-1, index=I32, reduction="min"),
        1,
        [6, -7, 2**31 - 1, -(2**31)],
    ),
    (nd(13, F32, (4, 3, 2, 5), (6, 1)), 1, [4, -5, *HUGE]),
    # Its offset would still lie inside the tensor.
    (nd(18, F32, (5, 3, 4), (60, 3), reduction="min"), 1, [4, -5, *HUGE]),
    (nd(16, F16, (4, 3, 3), (9, 1), reduction="mul"), 1, [4, -5]),
    (cache(F32, (2, 3, 6, 4), 2, (4, 1)), 2, [5, 6, -1, *HUGE]),
    (unpool(22, F32, (2, 3, 3, 4), (6, 8), (2, 2), strides=(2, 2)), 1, [2 * 3 * 6 * 8, -1, *HUGE]),
    (roi(16, F32, (2, 3, 8, 9), (2, 3), sampling_ratio=2), 2, [2, -1, *HUGE]),
]


@on_each_provider
@in_each_layout
@pytest.mark.parametrize(
    ("case", "position", "indices"), BAD_INDICES, ids=[row[0].name for row in BAD_INDICES]
)
def test_a_bad_index_raises_and_the_session_still_works(case, position, indices, layout, provider):
    graph = build(case, layout)
    session, name = support.session(graph.model, provider(layout)), list(graph.feeds)[position]
    for index in indices:
        bad = graph.feeds[name].copy()
        bad.flat[-1] = index
        with pytest.raises(
            tercet.Error, match=f"{case.op_type} node '{NODE_NAME}': index {index} is out of range"
        ):
            session.run(None, {**graph.feeds, name: bad})
        assert_same(graph.as_channels_first(session.run(None, graph.feeds)), case.expected, case.exact)


@on_each_provider
@in_each_layout
def test_every_index_is_bad_for_an_empty_axis(layout, provider):
    model = support.model("""
        g (float[2, 0, 3] x, int64[2, 1, 3] i, float[2, 1, 3] u) => (float[2, 0, 3] y) {
            y = ScatterElements <axis = 1> (x, i, u)
        }""")
    feeds = {"x": support.normal(2, 0, 3), "i": np.zeros((2, 1, 3), np.int64), "u": support.normal(2, 1, 3)}
    with pytest.raises(tercet.Error, match=r"ScatterElements node.*out of range"):
        support.run(model, feeds, provider(layout))
