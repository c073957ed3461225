"""Gather: one pack of the result for each thread."""

from gpu_ep.schedules.context import Context, widest_pack
from gpu_ep.steps import Divisor, Kernel, Launch, Step
from tercet.primitives import Gather


def schedule(gather: Gather, context: Context) -> list[Step]:
    x, y = gather.x, gather.y
    _, count, inner = y.shape
    lanes = widest_pack((x, y), inner)
    packs, kernel = y.size // lanes, Kernel.of("gather", "gather", lanes=lanes)
    sizes = (x.shape[1], Divisor(count), Divisor(inner // lanes), packs)
    return [Launch.over(packs, kernel, x, gather.indices, y, context.status(gather), *sizes)]
