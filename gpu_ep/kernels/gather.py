"""Gather along one axis."""

from collections.abc import Callable
from typing import Any

from gpu_ep.kernels.intrinsics import (
    index,
    inside,
    load,
    report_bad_index,
    store,
    thread_index,
    unravel,
    where,
)


def gather(lanes: int) -> Callable[..., None]:
    """A thread copies one pack of y, so a warp writes whole lines and reads runs as long as a slice."""

    def kernel(
        x: Any, indices: Any, y: Any, status: Any, extent: Any, count: Any, inner: Any, packs: Any
    ) -> None:
        pack = thread_index()
        if pack >= packs:
            return
        outer, which, within = unravel(pack, (count, inner))
        given = indices[which]
        chosen = where(given < 0, given + extent, given)
        if not inside(chosen, extent):
            report_bad_index(status, given)
            # The run fails, but the kernels after this one still need something defined to read.
            chosen = 0
        store(y, pack * lanes, load(x, ((outer * extent + index(chosen)) * inner + within) * lanes, lanes))

    return kernel
