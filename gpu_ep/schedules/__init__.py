"""Schedules: pure functions from a primitive to the steps that carry it out. None of them imports Numba."""

import importlib

from gpu_ep.schedules.context import Context
from gpu_ep.steps import Step
from tercet import primitives
from tercet.plan.rows import Rows

# Each of these modules has a function `schedule(primitive, context) -> list[Step]`.
_MODULES = {
    primitives.Map: "map",
    primitives.Gather: "gather",
    primitives.Conv: "conv",
    primitives.MatMul: "matmul",
    primitives.Attention: "attention",
    primitives.Pool: "pool",
    primitives.Scatter: "scatter",
    primitives.RoiAlign: "roi_align",
    primitives.GridSample: "grid_sample",
    primitives.Reduce: "rows",
    Rows: "rows",
    primitives.Accumulate: "accumulate",
    primitives.TopK: "top_k",
    primitives.Find: "find",
}


def has_schedule(kind: type) -> bool:
    return kind in _MODULES


def schedule(primitive: primitives.Primitive, context: Context) -> list[Step]:
    return importlib.import_module(f"{__name__}.{_MODULES[type(primitive)]}").schedule(primitive, context)
