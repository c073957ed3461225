"""What a launch executed, and how well it used the 32-byte sectors that global memory is fetched in."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from .datatypes import Array
from .memory import GLOBAL_BASE
from .syntax import Instruction
from .threads import Group

SECTOR_BYTES = 32
SECTOR_INDEX_BITS = 46  # leaves 17 bits of a sort key for the warp or block
KINDS = {"ld": "load", "ldu": "load", "st": "store", "atom": "atomic", "red": "atomic"}


@dataclass
class Traffic:
    """Global-memory traffic, summed over requests."""

    requests: int = 0
    bytes_requested: int = 0  # counting each thread
    bytes_used: int = 0  # distinct within a request
    sectors: int = 0  # distinct within a request

    @property
    def sector_use(self) -> float:
        """The share of the fetched bytes that was wanted; 1 when nothing was fetched."""
        return self.bytes_used / (SECTOR_BYTES * self.sectors) if self.sectors else 1.0

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(
            self.requests + other.requests,
            self.bytes_requested + other.bytes_requested,
            self.bytes_used + other.bytes_used,
            self.sectors + other.sectors,
        )


@dataclass
class Stats:
    """Instruction counts of one launch and, if it ran with `count=True`, its traffic."""

    threads: int = 0
    thread_instructions: int = 0
    warp_instructions: int = 0
    counted: bool = False
    # A request is one warp executing the instruction once.
    accesses: dict[Instruction, Traffic] = field(default_factory=dict)
    # By kind. A request is everything one block does, as if its L1 cache never evicted.
    block_accesses: dict[str, Traffic] = field(default_factory=dict)

    @property
    def loads(self) -> Traffic:
        return self._by_warp("load")

    @property
    def stores(self) -> Traffic:
        return self._by_warp("store")

    @property
    def atomics(self) -> Traffic:
        return self._by_warp("atomic")

    @property
    def total(self) -> Traffic:
        return self._sum(self.accesses.values())

    @property
    def sector_use(self) -> float:
        return self.total.sector_use

    @property
    def block_loads(self) -> Traffic:
        return self._sum([self.block_accesses.get("load", Traffic())])

    @property
    def block_stores(self) -> Traffic:
        return self._sum([self.block_accesses.get("store", Traffic())])

    @property
    def block_sector_use(self) -> float:
        return self._sum(self.block_accesses.values()).sector_use

    def _by_warp(self, kind: str) -> Traffic:
        return self._sum(traffic for access, traffic in self.accesses.items() if KINDS[access.name] == kind)

    def _sum(self, parts: Iterable[Traffic]) -> Traffic:
        if not self.counted:
            raise ValueError("traffic was not counted: launch with count=True")
        return sum(parts, Traffic())


class SectorCounter:
    """Adds the global accesses of one batch to a launch's statistics."""

    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._by_block: dict[str, list[tuple[Array, Array, int]]] = {}

    def record(self, instruction: Instruction, group: Group, addresses: Array, size: int) -> None:
        in_global = addresses >= GLOBAL_BASE
        if not in_global.any():
            return
        sectors, offsets = np.divmod(addresses[in_global], SECTOR_BYTES)
        byte_masks = ((1 << size) - 1) << offsets
        requested = size * sectors.size
        by_warp = _distinct(group.warps[in_global] << SECTOR_INDEX_BITS | sectors, byte_masks)
        accesses = self._stats.accesses
        accesses[instruction] = accesses.get(instruction, Traffic()) + _traffic(*by_warp, requested)
        by_block = _distinct(group.blocks[in_global] << SECTOR_INDEX_BITS | sectors, byte_masks)
        self._by_block.setdefault(KINDS[instruction.name], []).append((*by_block, requested))

    def finish(self) -> None:
        totals = self._stats.block_accesses
        for kind, records in self._by_block.items():
            keys, byte_masks, requested = zip(*records, strict=True)
            merged = _distinct(np.concatenate(keys), np.concatenate(byte_masks))
            totals[kind] = totals.get(kind, Traffic()) + _traffic(*merged, sum(requested))


def _distinct(keys: Array, byte_masks: Array) -> tuple[Array, Array]:
    """Each (requester, sector) key once, in order, with all the bytes wanted from that sector."""
    order = keys.argsort(kind="stable")
    keys = keys[order]
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    return keys[starts], np.bitwise_or.reduceat(byte_masks[order], starts)


def _traffic(keys: Array, byte_masks: Array, requested: int) -> Traffic:
    requests = int(np.count_nonzero(np.diff(keys >> SECTOR_INDEX_BITS))) + 1
    return Traffic(requests, requested, int(np.bitwise_count(byte_masks).sum()), keys.size)
