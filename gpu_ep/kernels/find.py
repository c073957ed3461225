"""The places of a mask's true elements. A warp has one chunk of the mask, and votes on 32 elements at a time."""

from collections.abc import Callable
from typing import Any

from gpu_ep.kernels.atomics import ballot, count_bits
from gpu_ep.kernels.intrinsics import cast, device_function, index, thread_index
from gpu_ep.kernels.packs import gather, lane_numbers
from gpu_ep.steps import WARP


@device_function
def _flags(mask: Any, length: Any, chunk: Any, lane: Any, turns: int) -> tuple[Any, Any]:
    places = (chunk * turns + lane_numbers(turns)) * WARP + lane
    return places, gather(mask, min(places, length - 1)) & (places < length)


def count(turns: int) -> Callable[..., None]:
    def kernel(mask: Any, length: Any, counts: Any) -> None:
        chunk, lane = divmod(thread_index(), WARP)
        if chunk * (turns * WARP) >= length:
            return
        (_, flags), total = _flags(mask, length, chunk, lane, turns), index(0)
        for turn in range(turns):
            total += count_bits(ballot(flags[turn]))
        if lane == 0:
            counts[chunk] = total

    return kernel


def place(turns: int) -> Callable[..., None]:
    """`ends` are the running totals of the chunks' counts. The first chunk does not read them."""

    def kernel(mask: Any, length: Any, ends: Any, y: Any, wanted: Any) -> None:
        chunk, lane = divmod(thread_index(), WARP)
        if chunk * (turns * WARP) >= length:
            return
        places, flags = _flags(mask, length, chunk, lane, turns)
        start, earlier = index(0), (1 << cast(lane, "uint32")) - 1
        if chunk > 0:
            start = index(ends[chunk - 1])
        for turn in range(turns):
            votes = ballot(flags[turn])
            rank = start + count_bits(votes & earlier)
            if flags[turn] & (rank < wanted):
                y[rank] = places[turn]
            start += count_bits(votes)

    return kernel
