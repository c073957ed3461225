"""Host memory for plans: aligned, and reused so that a repeated call takes no page faults."""

import numpy as np

from tercet.plan.outputs import ALIGNMENT, OutputMemory


def aligned_bytes(count: int) -> np.ndarray:
    raw = np.empty(count + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + count]


class Workspace:
    """What one call needs to itself. A region keeps as many as it has had calls at once."""

    __slots__ = ("arena", "nbytes", "outputs")

    def __init__(self, outputs: int) -> None:
        self.outputs = [OutputMemory() for _ in range(outputs)]
        self.reserve(0)

    def reserve(self, nbytes: int) -> None:
        self.arena, self.nbytes = aligned_bytes(nbytes), nbytes
