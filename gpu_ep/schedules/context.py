"""What a schedule may know and ask for, beside its primitive.

A schedule makes temporaries with `Tensor.empty` and tables with `Tensor.constant`. Every buffer starts at a
multiple of ALIGNMENT bytes, and a temporary starts out undefined.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from gpu_ep.descriptors import SEARCHES
from gpu_ep.steps import VECTOR_BYTES
from tercet import dtypes
from tercet.primitives import Primitive
from tercet.tensor import Buffer, Order, Tensor, dense_strides

ALIGNMENT = 256
# A flag, and the index that was out of range.
STATUS_WORDS = 2


@dataclass
class Context:
    sm_count: int
    deterministic: bool = False
    assume_unique_indices: bool = False
    use_tf32: bool = False
    conv_search: str = SEARCHES[0]
    # Shared by the plans of a session.
    relaid_constants: WeakKeyDictionary[Buffer, dict[Hashable, Tensor]] = field(
        default_factory=WeakKeyDictionary
    )
    # One plan's status slots, and whose they are.
    status_buffer: Buffer = field(default_factory=lambda: Buffer(0), init=False)
    checked: list[Primitive] = field(default_factory=list, init=False)

    def status(self, primitive: Primitive) -> Tensor:
        """A slot for `report_bad_index`. The plan clears it before a run, and reads it afterwards."""
        offset = STATUS_WORDS * len(self.checked)
        self.checked.append(primitive)
        self.status_buffer.nbytes += STATUS_WORDS * dtypes.INT64.itemsize
        return Tensor(self.status_buffer, dtypes.INT64, (STATUS_WORDS,), (1,), offset)

    def relaid(self, constant: Tensor, order: Order) -> Tensor:
        """A constant as a dense tensor in this axis order, made once for the region."""
        versions = self.relaid_constants.setdefault(constant.buffer, {})
        key = (constant.dtype, constant.shape, constant.strides, constant.offset, order)
        if key not in versions:
            copy = Tensor.constant(np.array(constant.array().transpose(order), order="C"))
            versions[key] = copy.view(constant.shape, dense_strides(constant.shape, order))
        return versions[key]


def widest_pack(tensors: Iterable[Tensor], *multiples: int) -> int:
    """The most lanes that fit one access to each tensor, and divide its offset and all of `multiples`."""
    tensors = list(tensors)
    lanes = VECTOR_BYTES // max(tensor.dtype.itemsize for tensor in tensors)
    return int(np.gcd.reduce([lanes, *multiples, *(tensor.offset for tensor in tensors)]))
