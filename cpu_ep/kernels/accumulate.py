"""Running sums and products. Elements are combined strictly in order, so threads change no result."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cpu_ep.kernels.intrinsics import (
    Pointer,
    Vector,
    convert,
    helper,
    load,
    maximum,
    store,
    vector_function,
    where,
)
from tercet.dtypes import FLOAT64

_exp, _log = vector_function("exp"), vector_function("log")
_LOG_2 = math.log(2)


@helper
def _log_add_exp(a: Vector, b: Vector) -> Vector:
    # Equal infinities have no difference.
    return where(a == b, a + _LOG_2, maximum(a, b) + _log(1.0 + _exp(-abs(a - b))))


_COMBINE = {"sum": vector_function("add"), "prod": vector_function("mul"), "logsumexp": _log_add_exp}


def columns(kind: str, dtype: np.dtype, only_last: bool, lanes: int) -> Callable[..., None]:
    combine = _COMBINE[kind]
    # A large logarithm in float32 would stop noticing small terms.
    running = FLOAT64 if kind == "logsumexp" else dtype

    def kernel(
        first: int, last: int, x: Pointer, y: Pointer, length: int, inner: int, x_strides: Any, y_strides: Any
    ) -> None:
        """An item is one vector of adjacent columns."""
        vectors = -(-inner // lanes)
        for item in range(first, last):
            outer, column = item // vectors, min(item % vectors * lanes, inner - lanes)
            source, result = x + (outer * x_strides[0] + column), y + (outer * y_strides[0] + column)
            so_far = convert(load(source, lanes), running)
            for i in range(1, length):
                if not only_last:
                    store(result + (i - 1) * y_strides[1], convert(so_far, dtype))
                so_far = combine(so_far, convert(load(source + i * x_strides[1], lanes), running))
            store(result + (length - 1) * y_strides[1], convert(so_far, dtype))

    return kernel
