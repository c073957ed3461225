"""Copies of weights that a lowering needs in another type or order, made once and shared by every plan."""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

import numpy as np

from tercet.ops.trace import Trace
from tercet.tensor import Buffer, Tensor

_COPIES: WeakKeyDictionary[Buffer, dict[Hashable, Tensor]] = WeakKeyDictionary()


def converted(trace: Trace, tensor: Tensor, dtype: np.dtype) -> Tensor:
    """A row-major copy of type `dtype`. That of a constant is a constant, and lives as long as it does."""
    if not tensor.is_constant:
        return trace.copy(tensor, Tensor.empty(tensor.shape, dtype))
    copies = _COPIES.setdefault(tensor.buffer, {})
    key = (dtype, tensor.shape, tensor.strides, tensor.offset)
    if key not in copies:
        copies[key] = Tensor.constant(tensor.array().astype(dtype, order="C"))
    return copies[key]
