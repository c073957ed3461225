"""Gather along one axis."""

from collections.abc import Callable
from typing import Any

from gpu_ep.kernels.intrinsics import checked_index, load, store, thread_index, unravel


def gather(lanes: int) -> Callable[..., None]:
    """A thread copies one pack of y, so a warp writes whole lines and reads runs as long as a slice."""

    def kernel(
        x: Any, indices: Any, y: Any, status: Any, extent: Any, count: Any, inner: Any, packs: Any
    ) -> None:
        pack = thread_index()
        if pack >= packs:
            return
        outer, which, within = unravel(pack, (count, inner))
        chosen = checked_index(indices[which], extent, status)
        store(y, pack * lanes, load(x, ((outer * extent + chosen) * inner + within) * lanes, lanes))

    return kernel
