"""A chain of maps and reductions over rows. A team shares out a row, and its totals meet in a fixed order.

Along rows a team is adjacent threads, and each takes every so-manyth pack. Down columns its members are a
pitch apart, and the threads between them have the next columns. Either way a warp reads whole lines.
"""

from collections.abc import Callable
from typing import Any

from gpu_ep.kernels.intrinsics import (
    barrier,
    block_index,
    block_size,
    device_function,
    load,
    shared,
    shuffle_xor,
    static,
    store,
    thread_in_block,
    unravel,
)
from gpu_ep.kernels.row_turns import (
    combine,
    fetch,
    identity,
    look_up,
    reduce_turns,
    write_elements,
    write_summaries,
)
from gpu_ep.schedules.rows import Chain
from gpu_ep.schedules.teams import TURNS
from gpu_ep.steps import THREADS, WARP
from tercet.plan.rows import Reduction


@device_function
def place_in_team(teams: Any) -> tuple[Any, Any, Any, Any, Any]:
    """The team's number, row and part, the thread's place in it, and whether the team is more than padding.

    Padding repeats a real row, so that every thread reaches every barrier.
    """
    band, part = divmod(block_index(), teams.parts)
    level, column = divmod(thread_in_block(), teams.pitch)
    group, member = divmod(level, teams.size)
    wanted = band * (block_size() // teams.size) + group * teams.pitch + column
    nearest = min(wanted, teams.count - 1)
    padded = unravel(nearest, teams.extents)
    excess = max(padded[-1] - (teams.width - 1), 0)
    row = padded[:-1] + (padded[-1] - excess,)  # noqa: RUF005 (Numba cannot unpack into a tuple)
    return nearest - excess, row, part, member, nearest - excess == wanted


def _total_lanes(chain: Chain) -> int:
    return chain.lanes if chain.columns else 1


def _meeting(reduction: Reduction, lanes: int) -> Any:
    """A function that gives every member of a team the same bits of the team's total."""
    how, dtype, slots = static(reduction), static(reduction.formula.dtype), THREADS * lanes

    @device_function
    def meet(teams: Any, total: Any) -> Any:
        span, distance = teams.size * teams.pitch, teams.pitch + 0
        while distance < min(span, WARP):
            total = combine(how, total, shuffle_xor(total, distance))
            distance += distance
        if span > WARP:
            totals, thread = shared(dtype, slots), thread_in_block()
            store(totals, thread * lanes, total)
            barrier()
            first, total = (thread & -span) + (thread & (teams.pitch - 1)), identity(how, lanes)
            for other in range(first, first + span, WARP):
                total = combine(how, total, load(totals, other * lanes, lanes))
        return total

    return meet


def _streaming(chain: Chain, number: int) -> Any:
    """A function that gives the team's total of one reduction, over the packs from `begin` to `end`."""
    reduction, lanes = chain.reductions[number], _total_lanes(chain)
    what, how, meet = static(chain), static(reduction), _meeting(reduction, lanes)

    @device_function
    def stream(teams: Any, operands: Any, row: Any, begin: Any, end: Any, totals: Any) -> Any:
        total = identity(how, lanes)
        for first in range(begin, end, teams.size * TURNS):
            total = combine(how, total, reduce_turns(what, fetch(what, teams, operands, row, first), totals))
        return meet(teams, total)

    return stream


def _in_turn(functions: list[Any]) -> Any:
    """A function that gives the tuple of their results. Each gets the arguments, and the results before it."""
    if not functions:
        return device_function(lambda arguments: ())
    earlier, last = _in_turn(functions[:-1]), functions[-1]

    @device_function
    def run(arguments: Any) -> Any:
        totals = earlier(arguments)
        return totals + (last(arguments, totals),)  # noqa: RUF005

    return run


def held(chain: Chain) -> Callable[..., None]:
    """A thread keeps its few packs of the row in registers, from the first reduction to the results."""
    what = static(chain)

    def step(reduction: Reduction) -> Any:
        meet = _meeting(reduction, _total_lanes(chain))
        return device_function(lambda given, totals: meet(given[0], reduce_turns(what, given[1], totals)))

    reduce_all = _in_turn([step(reduction) for reduction in chain.reductions])

    def kernel(teams: Any, given: Any, elements: Any, summaries: Any) -> None:
        _, row, _, member, is_real = place_in_team(teams)
        operands = look_up(given, row)
        turns = fetch(what, teams, operands, row, member)
        totals = reduce_all((teams, turns))
        write_elements(what, elements, turns, totals, is_real)
        write_summaries(what, summaries, turns, totals, is_real & (member == 0))

    return kernel


def _finishing(chain: Chain) -> Any:
    """A function that writes the results of the packs from `begin` to `end`."""
    what, has_elements = static(chain), bool(chain.elements)

    @device_function
    def finish(
        teams: Any, operands: Any, row: Any, begin: Any, end: Any, totals: Any, targets: Any, is_real: Any
    ) -> None:
        turns = fetch(what, teams, operands, row, begin)
        write_summaries(what, targets[1], turns, totals, is_real & (begin == 0))
        if has_elements:
            for first in range(begin, end, teams.size * TURNS):
                write_elements(what, targets[0], fetch(what, teams, operands, row, first), totals, is_real)

    return finish


def streamed(chain: Chain) -> Callable[..., None]:
    """A team walks its row once for each reduction, and once more for the results."""

    def step(number: int) -> Any:
        stream = _streaming(chain, number)
        return device_function(lambda g, totals: stream(g[0], g[1], g[2], g[3], g[0].length, totals))

    reduce_all = _in_turn([step(number) for number in range(len(chain.reductions))])
    finish = _finishing(chain)

    def kernel(teams: Any, given: Any, elements: Any, summaries: Any) -> None:
        _, row, _, member, is_real = place_in_team(teams)
        operands = look_up(given, row)
        totals = reduce_all((teams, operands, row, member))
        finish(teams, operands, row, member, teams.length, totals, (elements, summaries), is_real)

    return kernel


def _collecting(chain: Chain, count: int) -> Any:
    """A function that gives the totals of the first `count` reductions, from those of the row's parts."""
    lanes = _total_lanes(chain)

    def step(number: int) -> Any:
        how, meet = static(chain.reductions[number]), _meeting(chain.reductions[number], lanes)

        @device_function
        def collect(arguments: Any, totals: Any) -> Any:
            teams, partials, parts, team, member = arguments
            total = identity(how, lanes)
            for part in range(member, parts, teams.size):
                total = combine(
                    how, total, load(partials[number], (part * teams.count + team) * lanes, lanes)
                )
            return meet(teams, total)

        return collect

    return _in_turn([step(number) for number in range(count)])


def reduce_part(chain: Chain) -> Callable[..., None]:
    """A team leaves its part's total of the chain's last reduction."""
    last, lanes = len(chain.reductions) - 1, _total_lanes(chain)
    collect, stream = _collecting(chain, last), _streaming(chain, last)

    def kernel(teams: Any, given: Any, partials: Any, partial: Any, parts: Any) -> None:
        team, row, part, member, is_real = place_in_team(teams)
        operands = look_up(given, row)
        totals = collect((teams, partials, parts, team, member))
        begin = part * teams.part_length
        total = stream(
            teams, operands, row, begin + member, min(begin + teams.part_length, teams.length), totals
        )
        if is_real & (member == 0):
            store(partial, (part * teams.count + team) * lanes, total)

    return kernel


def finish_part(chain: Chain) -> Callable[..., None]:
    """A team writes the results of its part."""
    collect, finish = _collecting(chain, len(chain.reductions)), _finishing(chain)

    def kernel(teams: Any, given: Any, partials: Any, parts: Any, elements: Any, summaries: Any) -> None:
        team, row, part, member, is_real = place_in_team(teams)
        operands = look_up(given, row)
        totals = collect((teams, partials, parts, team, member))
        begin = part * teams.part_length
        end = min(begin + teams.part_length, teams.length)
        finish(teams, operands, row, begin + member, end, totals, (elements, summaries), is_real)

    return kernel
