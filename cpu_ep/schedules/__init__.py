"""Schedules choose the kernels for a primitive, and work out their arguments. They compile nothing."""

from collections.abc import Callable
from typing import Any

from cpu_ep.launch import Launch
from cpu_ep.schedules import elementwise, gemm, pool, reduce, sampling, scatter
from cpu_ep.schedules.context import Context
from tercet import primitives

__all__ = ["Context", "gemm", "schedule"]

_SCHEDULES: dict[type, Callable[[Any, Context], list[Launch]]] = {
    primitives.Map: elementwise.schedule,
    primitives.Conv: gemm.schedule_conv,
    primitives.MatMul: gemm.schedule_matmul,
    primitives.Pool: pool.schedule,
    primitives.Reduce: reduce.schedule,
    primitives.Accumulate: reduce.schedule_accumulate,
    primitives.TopK: reduce.schedule_top_k,
    primitives.Find: reduce.schedule_find,
    primitives.Scatter: scatter.schedule,
    primitives.Gather: scatter.schedule_gather,
    primitives.RoiAlign: sampling.schedule_roi_align,
    primitives.GridSample: sampling.schedule_grid_sample,
}


def schedule(primitive: primitives.Primitive, context: Context) -> list[Launch]:
    return _SCHEDULES[type(primitive)](primitive, context)
