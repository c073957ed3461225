"""Operators that pick elements by their values: TopK, NonZero and Compress."""

import math

import onnx_ir as ir

from tercet import dtypes, primitives
from tercet.dtypes import BOOL, INT64
from tercet.errors import require
from tercet.formula import apply
from tercet.graph.nodes import attributes_of, dtype_of
from tercet.ops.definition import Call, LayoutRole, axis_of, expansion, integers, operator
from tercet.ops.reducing import as_type, count_over, scalar, total
from tercet.ops.schemas import declare
from tercet.ops.trace import Trace
from tercet.tensor import Tensor


@operator("TopK", deciding_inputs=(1,), needs=(primitives.TopK,), layout_role=LayoutRole.SORTS)
def top_k(trace: Trace, call: Call, x: Tensor, given: Tensor | None = None) -> list[Tensor]:
    require(given is None or given.size == 1, "K must have one element")
    axis, k = axis_of(call["axis"], x.rank), integers(given)[0] if given else call["k"]
    require(0 <= k <= x.shape[axis], f"k is {k}, and axis {axis} has size {x.shape[axis]}")
    others = [other for other in range(x.rank) if other != axis]
    order, rows = (*others, axis), count_over(x, others)
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    results = [Tensor.empty(shape, dtype, order) for dtype in (x.dtype, INT64)]
    flat = (trace.dense(trace.reshape(t.permute(order), (rows, t.shape[axis]))) for t in (x, *results))
    trace.emit(primitives.TopK(call.label, bool(call.get("largest", 1)), *flat))
    return results


_NUMBERS = "bool float16 bfloat16 float double complex64 complex128 " + " ".join(
    t.name for t in dtypes.INTEGERS
)
_COUNT = declare("tercet.CountNonZero", "x:T", "mask:B count:I", {"T": _NUMBERS, "B": "bool", "I": "int64"})
_LOCATE = declare("tercet.Locate", "mask:B count:I", "coordinates:I", {"B": "bool", "I": "int64"})
_IMPORTS = '<domain: "tercet", opset_import: ["" : 28, "tercet" : 1]>'


@operator(_COUNT, needs=(primitives.Reduce,))
def count_non_zero(trace: Trace, call: Call, x: Tensor) -> list[Tensor]:
    if x.dtype.kind == "c":
        parts = (x.components().select(x.rank, part) for part in range(2))
        mask = trace.map(lambda a, b: a.cast(BOOL) | b.cast(BOOL), *parts, dtype=BOOL)
    else:
        mask = as_type(trace, x, BOOL)
    return [mask, total(trace, as_type(trace, mask, INT64), range(x.rank)).view((), ())]


@operator(_LOCATE, deciding_inputs=(1,), needs=(primitives.Find,))
def locate(trace: Trace, call: Call, mask: Tensor, given: Tensor) -> Tensor:
    require(given.size == 1 and 0 <= integers(given)[0] <= mask.size, "the count does not suit the mask")
    places = Tensor.empty(integers(given), INT64)
    trace.emit(primitives.Find(call.label, trace.dense(trace.reshape(mask, (mask.size,))), places))
    if mask.rank == 1:
        return places.unsqueeze(0)
    y = Tensor.empty((mask.rank, places.size), INT64)
    for axis, extent in enumerate(mask.shape):
        sizes = scalar(math.prod(mask.shape[axis + 1 :]), INT64), scalar(extent, INT64)
        trace.map_into(
            y.select(0, axis), lambda place, step, n: apply("mod", place / step, n), places, *sizes
        )
    return y


@expansion("NonZero")
def non_zero(node: ir.Node) -> str:
    assert node.inputs[0] is not None
    is_text = dtype_of(node.inputs[0]) == dtypes.STRING
    of_text = 'nothing = Constant<value_string = "">() is_empty = Equal(x, nothing) values = Not(is_empty)'
    return f"""{_IMPORTS} NonZero(x) => (y) {{
        {of_text if is_text else "values = Identity(x)"}
        mask, count = {_COUNT}(values)
        y = {_LOCATE}(mask, count)
    }}"""


@expansion("Compress")
def compress(node: ir.Node) -> str:
    axis = attributes_of(node).get("axis")
    flattened = "flat = Constant<value_ints = [-1]>() source = Reshape(x, flat)"
    return f"""{_IMPORTS} Compress(x, condition) => (y) {{
        {flattened if axis is None else "source = Identity(x)"}
        coordinates = NonZero(condition)
        first = Constant<value_ints = [0]>()
        places = Squeeze(coordinates, first)
        y = Gather<axis = {axis or 0}>(source, places)
    }}"""
