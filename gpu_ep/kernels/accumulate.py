"""Running totals. A team within one warp walks along a row, and scans what it has loaded with shuffles."""

from collections.abc import Callable
from typing import Any

from gpu_ep.kernels.intrinsics import (
    cast,
    device_function,
    dot,
    evaluate,
    index,
    shuffle,
    static,
    thread_in_block,
    where,
)
from gpu_ep.kernels.packs import gather, lane_numbers
from gpu_ep.kernels.rows import place_in_team
from gpu_ep.schedules.teams import TURNS
from gpu_ep.steps import WARP
from tercet.formula import Formula


def _scanner(combine: Formula, identity: Formula) -> Any:
    """A function that gives the running totals within each of a few turns, and each turn's own total."""
    both, nothing, running = static(combine), static(identity), static(combine.dtype)

    @device_function
    def scan(teams: Any, x: Any, row: Any, member: Any, positions: Any) -> tuple[Any, Any]:
        offsets = dot((row[0], min(positions, teams.length - 1), row[1]), x.strides)
        values = where(
            positions < teams.length, cast(gather(x.pointer, offsets), running), evaluate(nothing, ())
        )
        lane, distance = thread_in_block() & (WARP - 1), index(1)
        while distance < teams.size:
            earlier = shuffle(values, lane - distance * teams.pitch)
            values = where(member >= distance, evaluate(both, (earlier, values)), values)
            distance += distance
        return values, shuffle(values, lane + (teams.size - 1 - member) * teams.pitch)

    return scan


def part_totals(combine: Formula, identity: Formula) -> Callable[..., None]:
    """A team leaves the total of its part of a row."""
    both, nothing, scan = static(combine), static(identity), _scanner(combine, identity)

    def kernel(teams: Any, x: Any, totals: Any) -> None:
        _, row, part, member, is_real = place_in_team(teams)
        begin, total = part * teams.part_length, evaluate(nothing, ())
        for first in range(begin, min(begin + teams.part_length, teams.length), teams.size * TURNS):
            _, ends = scan(teams, x, row, member, first + member + lane_numbers(TURNS) * teams.size)
            for turn in range(TURNS):
                total = evaluate(both, (total, ends[turn]))
        if is_real & (member == 0):
            totals.pointer[dot((row[0], part, row[1]), totals.strides)] = total

    return kernel


def running_totals(combine: Formula, identity: Formula) -> Callable[..., None]:
    """A team writes its part of a row, going on from the running total of the parts before, if there are any."""
    both, nothing, scan = static(combine), static(identity), _scanner(combine, identity)

    def kernel(teams: Any, x: Any, y: Any, carries: Any) -> None:
        _, row, part, member, is_real = place_in_team(teams)
        begin, carry = part * teams.part_length, evaluate(nothing, ())
        if carries is not None:  # noqa: SIM102 (Numba prunes this branch only when it stands alone)
            if part > 0:
                carry = carries.pointer[dot((row[0], part - 1, row[1]), carries.strides)]
        for first in range(begin, min(begin + teams.part_length, teams.length), teams.size * TURNS):
            positions = first + member + lane_numbers(TURNS) * teams.size
            values, ends = scan(teams, x, row, member, positions)
            for turn in range(TURNS):
                total = evaluate(both, (carry, values[turn]))
                if is_real & (positions[turn] < teams.length):
                    y.pointer[dot((row[0], positions[turn], row[1]), y.strides)] = total
                carry = evaluate(both, (carry, ends[turn]))

    return kernel
