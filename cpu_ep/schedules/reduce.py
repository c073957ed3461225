"""Reductions, running totals and selections along one axis."""

from cpu_ep import target
from cpu_ep.launch import Kernel, Launch
from cpu_ep.schedules import pool
from cpu_ep.schedules.context import Context, ceil_div
from tercet.dtypes import BOOL, INT32, INT64, computed_as
from tercet.primitives import Accumulate, Find, Pool, Reduce, TopK, Window
from tercet.tensor import Tensor

_CYCLES_PER_STEP = {"sum": 4, "prod": 4, "logsumexp": 80}


def schedule(reduce: Reduce, context: Context) -> list[Launch]:
    x, y, kind = reduce.x, reduce.y, reduce.kind
    if kind == "sum" or x.dtype == BOOL:
        x, y = x.as_bits(), y.as_bits()
    if kind == "prod":
        return [_running("prod", x, y.unsqueeze(1), only_last=True)]
    if kind in ("sum", "max"):
        window = Window(x.shape[1:2], (1,), (1,), (0,), (0,))
        planes, results = x.permute((0, 2, 1)), y.unsqueeze(2)
        whole = Pool(reduce.node, "max" if kind == "max" else "sum", "NHWC", window, planes, results)
        return pool.schedule(whole, context)
    if kind == "min":
        return [_extremes(x, y, Tensor.empty(y.shape, INT64), largest=False, select_last=False)]
    return [_extremes(x, Tensor.empty(y.shape, x.dtype), y, kind == "argmax", reduce.select_last)]


def _extremes(x: Tensor, values: Tensor, places: Tensor, largest: bool, select_last: bool) -> Launch:
    (outer, length, inner), dtype = x.shape, computed_as(x.dtype)
    position_type = INT32 if length < 2**31 else INT64
    widest = max(dtype, position_type, key=lambda each: each.itemsize)
    lanes = target.lanes_within(length if inner == 1 else inner, widest, 2)
    rule = {"largest": largest, "select_last": select_last, "position_type": position_type, "lanes": lanes}
    arguments = {"x": x, "values": values, "places": places, "length": length}
    cycles = 4 * x.size / lanes + 10 * outer
    if inner == 1:
        return Launch(Kernel.of("extremes.rows", dtype=dtype, **rule), arguments, outer, cycles)
    items = outer * ceil_div(inner, lanes)
    return Launch(Kernel.of("extremes.columns", **rule), arguments | {"inner": inner}, items, cycles)


def _running(kind: str, x: Tensor, y: Tensor, only_last: bool) -> Launch:
    outer, length, inner = x.shape
    lanes = target.lanes_within(inner, x.dtype)
    kernel = Kernel.of(
        "accumulate.columns", kind=kind, dtype=computed_as(x.dtype), only_last=only_last, lanes=lanes
    )
    arguments = {
        "x": x,
        "y": y,
        "length": length,
        "inner": inner,
        "x_strides": x.strides[:2],
        "y_strides": y.strides[:2],
    }
    return Launch(kernel, arguments, outer * ceil_div(inner, lanes), _CYCLES_PER_STEP[kind] * x.size / lanes)


def schedule_accumulate(accumulate: Accumulate, context: Context) -> list[Launch]:
    return [_running(accumulate.kind, accumulate.x, accumulate.y, only_last=False)]


def schedule_top_k(top: TopK, context: Context) -> list[Launch]:
    (rows, length), k = top.x.shape, top.y.shape[1]
    lanes = target.register_lanes(top.x.dtype)
    kernel = Kernel.of("selection.top_k", descending=top.descending, lanes=lanes if lanes <= length else 1)
    arguments = {"x": top.x, "y": top.y, "indices": top.indices, "length": length, "k": k}
    return [Launch(kernel, arguments, rows, rows * (length + 20 * k * k.bit_length()))]


def schedule_find(find: Find, context: Context) -> list[Launch]:
    arguments = {"x": find.x, "y": find.y, "length": find.x.size, "count": find.y.size}
    return [Launch(Kernel.of("selection.find"), arguments, 1, 2 * find.x.size)]
