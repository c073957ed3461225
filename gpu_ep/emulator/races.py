"""Race detection: each memory cell remembers who last touched it, and in which way.

A thread's stamp packs five fields, most significant first:

    block | barriers passed | warp | warp barriers passed | lane

The highest field in which two stamps differ decides. A different block, warp or lane means the accesses
are unordered; a different count means that a barrier lies between them. When unordered threads share a
cell harmlessly, as readers do, the cell's stamp gets that field's "several" bit, which no thread has, so
it then differs from all of them.
"""

import enum

import numpy as np

from .datatypes import Array
from .memory import lazy_zeros

LANE, WARP_EPOCH, WARP, EPOCH, BLOCK, END = (1 << shift for shift in (0, 6, 18, 24, 38, 63))
FIELDS = np.array([LANE, WARP_EPOCH, WARP, EPOCH, BLOCK])
SEVERAL = np.array([0, WARP_EPOCH >> 1, 0, EPOCH >> 1, 0, END >> 1])  # by highest differing field
MAX_PENDING = 1 << 22


class Access(enum.Enum):
    READ = "read"
    WRITE = "write"
    ATOMIC_READ = "volatile read"
    ATOMIC_WRITE = "atomic write"


CONFLICTS = {
    Access.READ: (Access.WRITE, Access.ATOMIC_WRITE),
    Access.WRITE: tuple(Access),
    Access.ATOMIC_READ: (Access.WRITE,),
    Access.ATOMIC_WRITE: (Access.READ, Access.WRITE),
}


def after_barrier(stamps: Array) -> Array:
    return _increment(stamps, EPOCH, BLOCK)


def after_warp_barrier(stamps: Array) -> Array:
    return _increment(stamps, WARP_EPOCH, WARP)


def _increment(stamps: Array, field: int, next_field: int) -> Array:
    mask = next_field - field
    return stamps & ~mask | (stamps + field) & mask


def _unordered(earlier: Array, stamps: Array) -> tuple[Array, Array]:
    """Positions at which an earlier stamp is unordered with the new one, and the "several" bit for each."""
    suspects = ((earlier != stamps) & (earlier != 0)).nonzero()[0]
    if not suspects.size:
        return suspects, suspects
    several = SEVERAL[FIELDS.searchsorted(earlier[suspects] ^ stamps[suspects], "right")]
    return suspects[several != 0], several[several != 0]


class Shadow:
    """The stamps left by accesses of one kind and size.

    Most tensors are only read, and nothing ever asks who read them, so accesses wait in a list.
    """

    def __init__(self, cells: int) -> None:
        self._cells = cells
        self._stamps: Array | None = None
        self._pending: list[tuple[Array, Array]] = []
        self._pending_count = 0

    def record(self, cells: Array, stamps: Array) -> None:
        self._pending.append((cells, stamps))
        self._pending_count += cells.size
        if self._pending_count > MAX_PENDING:
            self.stamps()

    def stamps(self) -> Array:
        if self._stamps is None:
            self._stamps = lazy_zeros(8 * self._cells).view(np.int64)
        for cells, stamps in self._pending:
            before = self._stamps.take(cells)
            self._stamps[cells] = stamps
            for others in (before, self._stamps.take(cells)):
                positions, several = _unordered(others, stamps)
                if positions.size:
                    np.bitwise_or.at(self._stamps, cells[positions], several)
        self._pending.clear()
        self._pending_count = 0
        return self._stamps


class RaceDetector:
    """The history of one region of memory during one launch."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._shadows: dict[tuple[Access, int], Shadow] = {}

    def record(self, access: Access, size: int, cells: Array, stamps: Array) -> tuple[int, Access] | None:
        """Note accesses to `size`-byte cells. Returns the position of one that races, and with what."""
        if (access, size) not in self._shadows:
            self._shadows[access, size] = Shadow(self._nbytes // size)
        self._shadows[access, size].record(cells, stamps)
        for (other, other_size), shadow in self._shadows.items():
            if other not in CONFLICTS[access]:
                continue
            for part in range(max(size // other_size, 1)):
                overlapping = cells if size == other_size else cells * size // other_size + part
                positions, _ = _unordered(shadow.stamps().take(overlapping), stamps)
                if positions.size:
                    return int(positions[0]), other
        return None
