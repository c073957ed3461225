"""Host memory for results, reused so that a repeated call takes no page faults."""

import sys

import numpy as np

ALIGNMENT = 128


class OutputMemory:
    """The memory of one large output. A block is used again only once nothing refers to its last result."""

    # One is still held by `y = session.run(...)` in a loop while the next is written.
    _BLOCKS = 2

    def __init__(self) -> None:
        self._blocks: list[tuple[np.ndarray, int]] = []

    def array(self, shape: tuple[int, ...], dtype: np.dtype, nbytes: int) -> np.ndarray:
        for block in self._blocks:
            # Every view of a result refers to its block, so an idle block has only our tuple's reference.
            if sys.getrefcount(block[0]) == _IDLE and nbytes <= block[0].size - ALIGNMENT <= 2 * nbytes:
                return np.ndarray(shape, dtype, *block)
        raw = np.empty(nbytes + ALIGNMENT, np.uint8)
        block = (raw, -raw.ctypes.data % ALIGNMENT)
        self._blocks = [block, *self._blocks[: self._BLOCKS - 1]]
        return np.ndarray(shape, dtype, *block)


_probe = (np.empty(0), 0)
_IDLE = sys.getrefcount(_probe[0])
