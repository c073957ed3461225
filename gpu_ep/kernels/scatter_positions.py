"""What scatter kernels share: which positions a thread visits, where they lead, and how values combine.

`sweep` and `targets` are described in `gpu_ep.schedules.scatter_positions`. A thread visits `depth` positions
at a time, as the lanes of a pack, so all their loads are in flight together.
"""

from typing import Any

from gpu_ep.kernels.intrinsics import (
    cast,
    device_function,
    dot,
    index,
    inside,
    report_bad_index,
    thread_index,
    unravel,
    where,
    with_lane,
)
from gpu_ep.kernels.packs import across, gather, lane_numbers

# The place and the slot of a position that writes nothing.
NOWHERE = -1


def _complex_product(a: Any, b: Any) -> Any:
    return with_lane(with_lane(a, 0, a[0] * b[0] - a[1] * b[1]), 1, a[0] * b[1] + a[1] * b[0])


COMBINE = {
    "none": device_function(lambda old, new: new),
    "add": device_function(lambda old, new: old + new),
    "mul": device_function(lambda old, new: old * new),
    "min": device_function(lambda old, new: min(old, new)),
    "max": device_function(lambda old, new: max(old, new)),
    "complex_mul": device_function(_complex_product),
}


@device_function
def stretch_of(sweep: Any) -> tuple[Any, Any]:
    """Where the thread's positions start and stop."""
    group, within = divmod(thread_index(), sweep.step)
    start = group * sweep.span + within
    return start, min(start + sweep.span, sweep.count)


@device_function
def visit(sweep: Any, first: Any, depth: int) -> tuple[Any, Any]:
    """The coordinates of the next positions, and which of them exist. The others repeat the very last."""
    wanted = first + lane_numbers(depth) * sweep.step
    flat = min(wanted, sweep.count - 1)
    return unravel(flat, sweep.extents) + (flat,), wanted < sweep.count  # noqa: RUF005 (Numba cannot unpack)


@device_function
def locate(targets: Any, position: Any, exists: Any) -> tuple[Any, Any]:
    """Reads the indices, and returns each position's offset in y and its slot. Reports bad indices."""
    at, is_valid = dot(position, targets.index_strides), exists
    places, slots = dot(position, targets.place_strides), dot(position, targets.slot_strides)
    for part in targets.parts:
        given = gather(part.indices, at)
        chosen = given + where(given < 0, part.wrap, 0)
        fits = inside(chosen, part.extent)
        if not across("and", fits):
            report_bad_index(targets.status, across("maximum", where(fits, 0, cast(given, "uint64"))))
        coordinates = unravel(index(chosen), part.radices)
        places += dot(coordinates, part.place_strides)
        slots += dot(coordinates, part.slot_strides)
        is_valid &= fits
    return where(is_valid, places, NOWHERE), where(is_valid, slots, NOWHERE)
