"""Attention a tile of scores at a time, so that no score reaches global memory."""

import math
from collections.abc import Callable
from typing import Any

from gpu_ep.kernels.attention_parts import (
    along_rows,
    among_threads,
    applied,
    block_combiner,
    element,
    matrix_of,
    plus_dots,
    spread,
    store_rows,
    transposed,
)
from gpu_ep.kernels.intrinsics import (
    barrier,
    block_index,
    cast,
    device_function,
    full,
    load,
    shared,
    static,
    store,
    thread_in_block,
    unravel,
    where,
)
from gpu_ep.kernels.packs import lane_numbers, load_each
from gpu_ep.schedules.attention import PACK, TILE_KEYS, TILE_QUERIES, TILE_THREADS
from gpu_ep.steps import WARP
from tercet.formula import Formula
from tercet.plan.attention_masks import MODERATE_MASK

# A thread has SIDE adjacent queries, and SIDE keys that lie a TEAM apart. A team thus has whole rows.
SIDE = 4
SCORES, TEAM = SIDE * SIDE, TILE_KEYS // SIDE
# Queries and keys are staged this many features at a time.
CHUNK = 32
# One pack of padding puts the packs of neighbouring rows in different banks.
CHUNK_PITCH, WEIGHT_PITCH = CHUNK + PACK, TILE_KEYS + PACK
WARPS, THREADS_PER_ROW = TILE_THREADS // WARP, TILE_THREADS // TILE_QUERIES


def _stager(rows: int, columns: int, pitch: int, lanes: int) -> Any:
    """A function that copies a tile from `corner` on to shared memory, scaled, with zeros beyond `end`."""
    packs = columns // lanes
    step = TILE_THREADS // packs

    @device_function
    def stage(tile: Any, view: Any, batch: Any, corner: Any, end: Any, scale: Any) -> None:
        first, pack = divmod(thread_in_block(), packs)
        column = corner[1] + pack * lanes
        source = matrix_of(view, batch) + min(column, end[1] - lanes) * view.strides[-1]
        for turn in range(rows // step):
            row = first + turn * step
            values = load(source, min(corner[0] + row, end[0] - 1) * view.strides[-2], lanes)
            exists = (corner[0] + row < end[0]) & (column < end[1])
            store(tile, row * pitch + pack * lanes, where(exists, values * scale, 0))

    return stage


def _scorer(scoring: Formula, lanes: int) -> Any:
    """A function that gives a thread its scores in the tile at `corner`, with -inf for keys past the end."""
    formula = static(scoring)
    stage_queries = _stager(TILE_QUERIES, CHUNK, CHUNK_PITCH, lanes)
    stage_keys = _stager(TILE_KEYS, CHUNK, CHUNK_PITCH, lanes)

    @device_function
    def score(
        tile: Any, q: Any, k: Any, operands: Any, batch: Any, corner: Any, sizes: Any, scale: Any
    ) -> Any:
        team, member = divmod(thread_in_block(), TEAM)
        queries, keys = team * SIDE + lane_numbers(SIDE), member + lane_numbers(SIDE) * TEAM
        key_tile, sums = tile + TILE_QUERIES * CHUNK_PITCH, full(0, "float32", SCORES)
        for first in range(0, sizes.depth, CHUNK):
            stage_queries(tile, q, batch, (corner[0], first), (sizes.queries, sizes.depth), scale)
            stage_keys(key_tile, k, batch, (corner[1], first), (sizes.keys, sizes.depth), 1)
            barrier()
            for feature in range(0, CHUNK, PACK):
                left = load_each(tile + feature, queries * CHUNK_PITCH, PACK)
                sums = plus_dots(sums, left, load_each(key_tile + feature, keys * CHUNK_PITCH, PACK))
            barrier()
        rows, columns, exists = _places(corner, sizes)
        return where(exists, applied(formula, sums, operands, batch, rows, columns), -math.inf)

    return score


@device_function
def _places(corner: Any, sizes: Any) -> Any:
    """The query and the key of each of a thread's scores, kept in range, and whether that key exists."""
    team, member = divmod(thread_in_block(), TEAM)
    row, column = divmod(lane_numbers(SCORES), SIDE)
    keys = corner[1] + member + column * TEAM
    return min(corner[0] + team * SIDE + row, sizes.queries - 1), min(keys, sizes.keys - 1), keys < sizes.keys


@device_function
def _advance(scores: Any, top: Any, total: Any) -> Any:
    """Each row's new maximum and the thread's share of its total, the powers, and how earlier ones shrink."""
    highest = max(top, among_threads("maximum", along_rows("maximum", scores, SIDE), TEAM))
    # A row that is all masked so far must not turn to NaN yet. If it stays so, its total is 0.
    shift = where(highest == -math.inf, 0, highest)
    powers, shrink = math.exp(scores - spread(shift, SIDE)), math.exp(top - shift)
    return highest, total * shrink + along_rows("add", powers, SIDE), powers, shrink


def _inspector(weighting: Formula | None) -> Any:
    """A function that says whether any of a block's rows is one that a library cannot be trusted with."""
    formula, in_block = static(weighting), block_combiner("maximum", TILE_THREADS)

    @device_function
    def needs_repair(y: Any, operands: Any, mask: Any, batch: Any, first: Any, sizes: Any) -> Any:
        row, member = divmod(thread_in_block(), THREADS_PER_ROW)
        row = min(first + row, sizes.queries - 1)
        # A choice of one of these numbers cannot pass for both.
        suspect = applied(formula, 0.5, operands, batch, row, 0) != 0.5
        suspect |= applied(formula, 0.25, operands, batch, row, 0) != 0.25
        if mask is not None:
            is_masked = True
            for key in range(sizes.keys):
                if element(mask, batch, row, key) > -MODERATE_MASK:
                    is_masked = False
                    break
            suspect |= is_masked
        for column in range(member, sizes.width, THREADS_PER_ROW):
            suspect |= not math.isfinite(element(y, batch, row, column))
        return in_block(shared("int32", WARPS), cast(suspect, "int32")) > 0

    return needs_repair


def tiled(
    scoring: Formula, weighting: Formula | None, lanes: int, width: int, repairs: bool
) -> Callable[..., None]:
    """A block takes a tile of queries past all the keys, and rescales its sums whenever a row's maximum rises.

    A thread computes 4 x 4 scores from shared memory, and then 4 rows of a few columns of y. `weighting` needs
    finished probabilities, so with it the keys are passed twice. If it `repairs`, y holds a library's result
    already, and a block goes on only if one of its rows is suspect.
    """
    score, needs_repair = _scorer(scoring, lanes), _inspector(weighting)
    stage_values, formula = _stager(TILE_KEYS, width, width, lanes), static(weighting)
    is_weighted, share = weighting is not None, width // TEAM
    results, tile_size = SIDE * share, max(TILE_KEYS * width, (TILE_QUERIES + TILE_KEYS) * CHUNK_PITCH)
    weights_size = TILE_QUERIES * WEIGHT_PITCH

    def kernel(
        q: Any, k: Any, v: Any, y: Any, operands: Any, sizes: Any, scale: Any, blocks: Any, mask: Any
    ) -> None:
        place = unravel(block_index(), blocks)
        batch, first_query = place[:-1], place[-1] * TILE_QUERIES
        if repairs:  # noqa: SIM102 (Numba drops only a branch whose whole condition is a constant)
            if not needs_repair(y, operands, mask, batch, first_query, sizes):
                return
        tile, weight_tile = shared("float32", tile_size), shared("float32", weights_size)
        team, member = divmod(thread_in_block(), TEAM)
        own_weights = weight_tile + team * SIDE * WEIGHT_PITCH
        top, total = full(-math.inf, "float32", SIDE), full(0, "float32", SIDE)
        if is_weighted:
            for first_key in range(0, sizes.keys, TILE_KEYS):
                scores = score(tile, q, k, operands, batch, (first_query, first_key), sizes, scale)
                top, total, _, _ = _advance(scores, top, total)
            total = among_threads("add", total, TEAM)

        sums = full(0, "float32", results)
        for first_key in range(0, sizes.keys, TILE_KEYS):
            scores = score(tile, q, k, operands, batch, (first_query, first_key), sizes, scale)
            if is_weighted:
                rows, columns, exists = _places((first_query, first_key), sizes)
                weights = math.exp(scores - spread(top, SIDE)) * spread(1 / total, SIDE)
                weights = where(exists, applied(formula, weights, operands, batch, rows, columns), 0)
            else:
                top, total, weights, shrink = _advance(scores, top, total)
                sums *= spread(shrink, share)
            store_rows(own_weights + member, (WEIGHT_PITCH, TEAM), weights, SIDE, 1)
            stage_values(tile, v, batch, (first_key, 0), (sizes.keys, sizes.width), 1)
            barrier()
            for key in range(0, min(sizes.keys - first_key, TILE_KEYS), PACK):
                left = load_each(own_weights + key, lane_numbers(SIDE) * WEIGHT_PITCH, PACK)
                values = load_each(tile + member * share, (key + lane_numbers(PACK)) * width, share)
                sums = plus_dots(sums, left, transposed(values))
            barrier()

        if not is_weighted:
            sums *= spread(1 / among_threads("add", total, TEAM), share)
        row, column = first_query + team * SIDE, member * share
        corner = matrix_of(y, batch) + (row * y.strides[-2] + column * y.strides[-1])
        store_rows(corner, y.strides[-2:], sums, SIDE, lanes, sizes.queries - row, sizes.width - column)

    return kernel
