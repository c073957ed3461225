"""Find: warps count the true elements of their chunks, the counts are accumulated, and warps write the places."""

from gpu_ep.schedules import accumulate
from gpu_ep.schedules.context import Context
from gpu_ep.steps import WARP, Kernel, Launch, Memset, Step, ceil_div
from tercet import dtypes
from tercet.primitives import Accumulate, Find
from tercet.tensor import Tensor

# Elements for each thread.
TURNS = 16


def schedule(find: Find, context: Context) -> list[Step]:
    x, y = find.x, find.y
    chunks = ceil_div(x.size, TURNS * WARP)
    count, place = (Kernel.of("find", name, turns=TURNS) for name in ("count", "place"))
    counts, ends = (Tensor.empty((1, chunks, 1), dtypes.INT64) for _ in range(2))
    if chunks == 1:
        return [Memset(y), Launch.over(WARP, place, x, x.size, ends, y, y.size)]
    return [
        Memset(y),
        Launch.over(chunks * WARP, count, x, x.size, counts),
        *accumulate.schedule(Accumulate(find.node, "sum", counts, ends), context),
        Launch.over(chunks * WARP, place, x, x.size, ends, y, y.size),
    ]
