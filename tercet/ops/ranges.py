"""Range. Its inputs decide its length, so a short one is a constant by the time that it is bound."""

import math

import numpy as np

from tercet import dtypes
from tercet.errors import require
from tercet.ops.definition import Call, operator
from tercet.ops.trace import Trace
from tercet.tensor import Tensor

# Longer ranges are the sum of a column of coarse steps and a row of fine ones, which a plan holds cheaply.
_ROW = 1 << 12


def counting(trace: Trace, count: int) -> Tensor:
    """0 to count - 1, as int64."""
    if count <= _ROW:
        return Tensor.constant(np.arange(count, dtype=dtypes.INT64))
    y = Tensor.empty((-(-count // _ROW), _ROW), dtypes.INT64)
    require(y.shape[0] <= 1 << 24, f"a tensor of {count} elements is too large to allocate")
    coarse = Tensor.constant(np.arange(0, count, _ROW, dtype=dtypes.INT64)).unsqueeze(1)
    return trace.map_into(y, lambda a, b: a + b, coarse, counting(trace, _ROW)).view((count,), (1,))


@operator("Range", deciding_inputs=(0, 1, 2))
def range_(trace: Trace, call: Call, *bounds: Tensor) -> Tensor:
    require(all(bound.size == 1 for bound in bounds), "start, limit and delta must be scalars")
    dtype = bounds[0].dtype
    wide = dtypes.FLOAT64 if dtype in dtypes.FLOATS else dtypes.INT64
    start, limit, delta = (bound.array().astype(wide).item() for bound in bounds)
    require(delta != 0, "delta is 0")
    if dtype in dtypes.FLOATS:
        # The difference is rounded to the type, as in ONNX Runtime; the length can hang on that.
        with np.errstate(over="ignore"):
            steps = float(dtypes.computed_as(dtype).type(limit - start)) / delta
        require(math.isfinite(steps), "start, limit and delta must be finite")
        count = math.ceil(steps)
    else:
        count = -int((start - limit) // delta)
    indices = counting(trace, max(count, 0))
    if indices.is_constant:
        return Tensor.constant((start + indices.array() * delta).astype(dtype))
    first, step = (Tensor.constant(np.array(value, wide)) for value in (start, delta))
    return trace.map(lambda i, a, d: (a + i.cast(wide) * d).cast(dtype), indices, first, step, dtype=dtype)
