"""Chooses the tile of outputs that a block computes, and lays it out in shared memory."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from gpu_ep.schedules.pool_arguments import TILE_THREADS, Box, Runs
from gpu_ep.steps import SECTOR_BYTES, VECTOR_BYTES, WARP, Divisor, ceil_div
from tercet.tensor import Shape, dense_strides

DEPTH, ROW, COLUMN = 1, 2, 3
# With fewer tiles for each SM than this, larger tiles save no time.
TILES_PER_SM = 4
# Costs in instructions of one thread: to start a block, to move a byte, and to start a run or a patch.
BLOCK_COST, BYTE_COST, RUN_COST, PATCH_COST = 200 * TILE_THREADS, 4, 16 * SECTOR_BYTES, 40
TAP_COST = 4
# A run wastes about a sector at its ends, so tiles whose runs are this long on average come first.
LONG_RUN_BYTES = 16 * SECTOR_BYTES


@dataclass(frozen=True)
class Side:
    """The input or the output, on the five axes. A tile of n outputs covers (n - 1) * stride + reach."""

    extents: Shape
    strides: Shape
    reaches: Shape
    itemsize: int
    capacity: int

    def layout(self, tile: Shape, cut: int) -> tuple[Shape, Shape]:
        """A tile's extents, and its strides in shared memory. Axes after `cut` are whole."""
        spans = ((n - 1) * stride + reach for n, stride, reach in zip(tile, self.strides, self.reaches))
        shape = (*map(min, spans, self.extents[: cut + 1]), *self.extents[cut + 1 :])
        lanes, pitches = VECTOR_BYTES // self.itemsize, list(_dense(self.extents))
        for axis in reversed(range(cut)):
            # The gap lets each run be widened to whole packs.
            least = shape[axis + 1] * pitches[axis + 1] + 2 * lanes * (axis + 1 == cut)
            pitches[axis] = least + (pitches[axis] - least) % lanes
        return shape, tuple(pitches)

    def fits(self, tile: Shape, cut: int) -> bool:
        shape, pitches = self.layout(tile, cut)
        last = sum((extent - 1) * pitch for extent, pitch in zip(shape, pitches))
        return last + 2 * VECTOR_BYTES // self.itemsize <= self.capacity

    def traffic(self, tile: Shape, cut: int) -> tuple[int, int]:
        """A tile's bytes, and the runs that they come in."""
        shape, _ = self.layout(tile, cut)
        return math.prod(shape) * self.itemsize, math.prod(shape[:cut])

    def box(self, tile: Shape, cut: int, widest: int) -> Box:
        """`widest` is the size of the largest element that is laid out this way."""
        (shape, pitches), strides = self.layout(tile, cut), _dense(self.extents)
        runs = None
        if math.prod(shape[:cut]) > 1:
            packs = ceil_div(math.prod(shape[cut:]) * widest, VECTOR_BYTES) + 1
            rows = shape[ROW] if cut > ROW else 1
            runs = Runs(
                Divisor(rows), Divisor(packs), (strides[DEPTH], strides[ROW]), (pitches[DEPTH], pitches[ROW])
            )
        return Box(pitches, runs)


def _dense(extents: Shape) -> Shape:
    return dense_strides(extents, tuple(range(len(extents))))


def _lengths(extent: int, step: int, growth: float) -> Iterator[int]:
    """Rising lengths that cut an axis about evenly, in whole patches."""
    patches, length = ceil_div(extent, step), 1
    while length < patches:
        yield ceil_div(patches, ceil_div(patches, length)) * step
        length = max(length + 1, int(length * growth))
    yield extent


def _candidates(x: Side, y: Side, steps: Shape) -> Iterator[tuple[Shape, int]]:
    """Tiles that fit, each with the innermost axis that it cuts. Only whole images go several to a tile."""
    for cut in range(COLUMN + 1):
        outer = [
            sorted(set(itertools.islice(_lengths(y.extents[axis], steps[axis], 2), 5))) if axis else [1]
            for axis in range(cut)
        ]
        for lead in itertools.product(*outer):
            for length in dict.fromkeys(_lengths(y.extents[cut], steps[cut], 1.2)):
                tile = (*lead, length, *y.extents[cut + 1 :])
                if not (x.fits(tile, cut) and y.fits(tile, cut)):
                    break
                yield tile, cut


@functools.lru_cache(maxsize=1024)
def best_tile(x: Side, y: Side, steps: Shape, loads: int, sm_count: int) -> tuple[Shape, int] | None:
    """The cheapest candidate, if a patch of `steps` outputs has `loads` taps."""

    def cost(candidate: tuple[Shape, int]) -> tuple[bool, int]:
        tile = candidate[0]
        tiles, patches = math.prod(map(ceil_div, y.extents, tile)), math.prod(map(ceil_div, tile, steps))
        work = ceil_div(patches, WARP) * WARP * (PATCH_COST + TAP_COST * loads)
        nbytes, runs = map(sum, zip(x.traffic(*candidate), y.traffic(*candidate)))
        each = BLOCK_COST + nbytes * BYTE_COST + runs * RUN_COST + work
        return nbytes < runs * LONG_RUN_BYTES, max(tiles, TILES_PER_SM * sm_count) * each

    return min(_candidates(x, y, steps), key=cost, default=None)
