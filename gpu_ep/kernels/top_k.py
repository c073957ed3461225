"""The kernels of TopK. An entry is a key and an index, compared in that order, which makes the sort stable."""

from collections.abc import Callable
from typing import Any

from gpu_ep.kernels.intrinsics import (
    barrier,
    block_index,
    device_function,
    evaluate,
    index,
    index_type,
    shared,
    static,
    thread_in_block,
    thread_index,
    where,
)
from gpu_ep.kernels.packs import gather, lane_numbers
from gpu_ep.schedules.top_k import TILE
from gpu_ep.steps import THREADS
from tercet.formula import Formula

TURNS = TILE // THREADS


def _keys(key: Formula) -> Any:
    """A function that gives the keys at some indices of a row. An entry that is not there comes last."""
    function = static(key)

    @device_function
    def keys_at(given: Any, row: Any, indices: Any) -> Any:
        keys = evaluate(function, (gather(given.x, row * given.length + min(indices, given.length - 1)),))
        return where(indices < given.length, keys, keys | ~keys)

    return keys_at


@device_function
def _precedes(key: Any, place: Any, other_key: Any, other_place: Any) -> Any:
    return (key < other_key) | ((key == other_key) & (place < other_place))


@device_function
def _put_in_order(keys: Any, places: Any, low: Any, high: Any) -> None:
    key, place, other_key, other_place = keys[low], places[low], keys[high], places[high]
    if _precedes(other_key, other_place, key, place):
        keys[low], places[low], keys[high], places[high] = other_key, other_place, key, place


@device_function
def _write_winner(given: Any, group: Any, rank: Any, place: Any) -> None:
    given.winners[group * given.kept + rank] = place
    if given.groups == 1:
        given.values[group * given.kept + rank] = given.x[group * given.length + place]


def select(key: Formula) -> Callable[..., None]:
    """A block sorts the groups of one tile in shared memory, with a bitonic network.

    Once two sorted runs hold `run` entries each, only the better half of their merge is kept in order, so a
    small k costs far less than a sort.
    """
    keys_at, key_type = _keys(key), static(key.dtype)

    def kernel(given: Any, width: Any, run: Any) -> None:
        keys, places = shared(key_type, TILE), shared(index_type(), TILE)
        slots = lane_numbers(TURNS) * THREADS + thread_in_block()
        first_group = block_index() * (TILE // width)
        within, offsets = divmod(slots, width)
        rows, groups = divmod(min(first_group + within, given.all_groups - 1), given.groups)
        positions = groups * width + offsets
        indices = positions
        if not given.is_first:
            nearest = rows * given.candidate_count + min(positions, given.candidate_count - 1)
            indices = index(gather(given.candidates, nearest))
        indices = where(positions < given.candidate_count, indices, given.length)
        found = keys_at(given, rows, indices)
        for turn in range(TURNS):
            keys[slots[turn]], places[slots[turn]] = found[turn], indices[turn]
        barrier()

        # Runs of `length` start `half` apart. Thread numbers are spread over the pairs of them by `gaps`.
        half, length, gaps, pairs = index(1), index(1), index(1), index(TILE // 2)
        while half < width:
            for pair in range(thread_in_block(), pairs, THREADS):
                offset = pair & (length - 1)
                start = 2 * (pair - offset) * gaps
                _put_in_order(keys, places, start + offset, start + half + length - 1 - offset)
            barrier()
            if length < run:
                length += length
            else:
                gaps, pairs = 2 * gaps, pairs >> 1
            distance = min(half, length) >> 1
            while distance > 0:
                for pair in range(thread_in_block(), pairs, THREADS):
                    offset = pair & ((length >> 1) - 1)
                    low = 2 * (pair - offset) * gaps + 2 * offset - (offset & (distance - 1))
                    _put_in_order(keys, places, low, low + distance)
                barrier()
                distance >>= 1
            half += half

        for winner in range(
            thread_in_block(), min(TILE // width, given.all_groups - first_group) * given.kept, THREADS
        ):
            group, rank = divmod(winner, given.kept)
            _write_winner(given, first_group + group, rank, places[group * width + rank])

    return kernel


def merge(key: Formula) -> Callable[..., None]:
    """A thread has one entry of a sorted run, and finds its rank by a binary search of the neighbouring run."""
    keys_at = _keys(key)

    def kernel(given: Any, run: Any) -> None:
        number, offset = divmod(thread_index(), run)
        group, side = number >> 1, number & 1
        if group >= given.all_groups:
            return
        row, pair = divmod(group, given.groups)
        candidates = given.candidates + row * given.candidate_count
        own, other = (2 * pair + side) * run + offset, (2 * pair + 1 - side) * run
        place = where(
            own < given.candidate_count, index(candidates[min(own, given.candidate_count - 1)]), given.length
        )
        own_key = keys_at(given, row, place)
        low, high = index(0), where(other < given.candidate_count, run, 0)
        while low < high:
            middle = (low + high) >> 1
            rival = index(candidates[other + middle])
            # Absent entries are all equal. Those of the left run go first.
            if _precedes(keys_at(given, row, rival), rival, own_key, place + side):
                low = middle + 1
            else:
                high = middle
        if offset + low < given.kept:
            _write_winner(given, group, offset + low, place)

    return kernel
