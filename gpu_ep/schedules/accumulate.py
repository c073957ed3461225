"""Running totals. Rows too few to fill the GPU are cut into parts, and the parts' totals are accumulated first."""

import math
from dataclasses import replace

from gpu_ep.schedules.context import Context
from gpu_ep.schedules.teams import launch_teams, teams_for
from gpu_ep.steps import WARP, Kernel, Step, View
from tercet import dtypes
from tercet.formula import Formula, Term, apply, equal, maximum, where
from tercet.primitives import Accumulate
from tercet.tensor import Tensor


def _log_add_exp(a: Term, b: Term) -> Term:
    # Equal infinities have no difference.
    return where(equal(a, b), a + math.log(2), maximum(a, b) + apply("log1p", apply("exp", -abs(a - b))))


# Each with its identity. Adding 0.0 would turn a -0.0 positive.
_OPERATIONS = {"sum": (Term.__add__, -0.0), "prod": (Term.__mul__, 1), "logsumexp": (_log_add_exp, -math.inf)}


def schedule(primitive: Accumulate, context: Context) -> list[Step]:
    x, y = primitive.x, primitive.y
    outer, length, inner = x.shape
    # A large logarithm in float32 would stop noticing small terms.
    running = dtypes.FLOAT64 if primitive.kind == "logsumexp" else dtypes.computed_as(y.dtype)
    running = running if running.itemsize >= 4 else dtypes.INT32
    function, identity = _OPERATIONS[primitive.kind]
    structure = {
        "combine": Formula.of(function, [running] * 2),
        "identity": Formula.constant(identity, running),
    }
    teams, threads = teams_for([outer, inner], [length], x.dtype.itemsize, WARP, context)

    def view(tensor: Tensor) -> View:
        return View(tensor, tensor.strides)

    def launch(factory: str, *arguments: View | None) -> Step:
        return launch_teams(
            Kernel.of("accumulate", factory, **structure), teams, threads, view(x), *arguments
        )

    if teams.parts.value == 1:
        return [launch("running_totals", view(y), None)]
    totals, carries = (Tensor.empty((outer, teams.parts.value, inner), running) for _ in range(2))
    return [
        launch("part_totals", view(totals)),
        *schedule(replace(primitive, x=totals, y=carries), context),
        launch("running_totals", view(y), view(carries)),
    ]
