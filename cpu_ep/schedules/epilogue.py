"""The arguments with which a kernel calls a product's epilogue on a block of its sums."""

from collections.abc import Sequence

from cpu_ep.launch import Scratch
from cpu_ep.schedules import elementwise
from cpu_ep.schedules.context import Axis
from tercet.formula import Formula
from tercet.plan.fuse import MAX_OPERANDS
from tercet.primitives import Product
from tercet.tensor import Tensor

_SLOTS = MAX_OPERANDS + 2


class Epilogue:
    """Tables have y, the sums and the other operands, in that order, and count bytes."""

    def __init__(self, product: Product, results: Sequence[Tensor], sums: Scratch, pitch: int) -> None:
        """`results` is y and the other operands, as [..., rows, columns]. Rows of sums are `pitch` apart."""
        self._results = y, *operands = results
        self._types = (y.dtype, sums.dtype, *(tensor.dtype for tensor in operands))
        down, across = self._strides(-2, pitch), self._strides(-1, 1)
        access = elementwise.access_of(Axis(elementwise.MAX_TILE_LANES, down), Axis(y.shape[-1], across))
        formula = product.epilogue or Formula.of(lambda total: total, [sums.dtype])
        self.routine = elementwise.routine_for(formula, self._types, access)
        self.pointers = elementwise.as_bytes([y, sums, *operands], _SLOTS)
        self.in_block = self.in_bytes(down), self.in_bytes(across)

    def _strides(self, axis: int, in_sums: int) -> tuple[int, ...]:
        y, *operands = self._results
        return (y.strides[axis] if y.shape[axis] > 1 else 1, in_sums, *(t.strides[axis] for t in operands))

    def in_bytes(self, strides: Sequence[int]) -> tuple[int, ...]:
        return elementwise.in_bytes(strides, self._types, _SLOTS)

    def along(self, axis: int) -> tuple[int, ...]:
        """From one block to the next, which has its sums in the same place."""
        return self.in_bytes(self._strides(axis, 0))
