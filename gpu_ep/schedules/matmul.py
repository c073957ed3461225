"""Matrix products through cuBLASLt.

BLAS is column-major, where a row-major matrix reads as its transpose. So y = a b is asked for as y' = b' a'.
"""

import math

from gpu_ep.descriptors import Gemm, Matrix
from gpu_ep.schedules.context import ALIGNMENT, Context
from gpu_ep.schedules.epilogue import RELU, Parts, parts_of, with_epilogue
from gpu_ep.schedules.map import dense
from gpu_ep.steps import LibraryCall, Step
from tercet.primitives import MatMul
from tercet.tensor import Tensor, collapse


def can_fuse(product: MatMul) -> bool:
    """cuBLASLt's Gelu is the tanh approximation, so Relu is the only activation."""
    parts = _parts(product)
    return parts is not None and parts.activation in (None, RELU)


def _parts(product: MatMul) -> Parts | None:
    def suits_as_residual(tensor: Tensor) -> bool:
        rows = _tall(tensor)
        matrix = _matrix(rows) if rows else None
        return matrix is not None and not matrix.transposed

    return parts_of(product, product.y.rank - 1, suits_as_residual)


def _tall(tensor: Tensor) -> Tensor | None:
    return tensor.reshaped((math.prod(tensor.shape[:-1]), tensor.shape[-1]))


def schedule(product: MatMul, context: Context) -> list[Step]:
    a, moving_a = _describable(product.a, context)
    b, moving_b = _describable(product.b, context)
    a, b, y = _as_one_product(a, b, product.y)
    left, right, result = _matrix(b), _matrix(a), _matrix(y)
    assert left and right and result
    plain = Gemm(y.dtype, math.prod(y.shape[:-2]), left, right, result, context.use_tf32)
    parts = _parts(product)
    residual = parts and parts.residual and parts.residual.reshaped(y.shape)
    extras = {"residual": _matrix(residual)} if residual else {}
    call, moving_bias = with_epilogue(LibraryCall(plain, (b, a), y), product, parts, context, **extras)
    return [*moving_a, *moving_b, *moving_bias, call]


def _matrix(tensor: Tensor) -> Matrix | None:
    """The transpose of each matrix in `tensor`, if cuBLASLt can describe it."""
    _, (batch_strides,) = collapse(tensor.shape[:-2], tensor.strides[:-2])
    batch_stride = batch_strides[0] if batch_strides else 0
    if len(batch_strides) > 1 or batch_stride < 0:
        return None
    alignment = math.gcd(ALIGNMENT, tensor.byte_offset, batch_stride * tensor.dtype.itemsize)
    for inner, outer in ((-1, -2), (-2, -1)):
        rows, columns = tensor.shape[inner], tensor.shape[outer]
        leading = tensor.strides[outer] if columns > 1 else rows
        if (rows == 1 or tensor.strides[inner] == 1) and leading >= rows:
            return Matrix(rows, columns, leading, batch_stride, alignment, transposed=inner == -2)
    return None


def _describable(operand: Tensor, context: Context) -> tuple[Tensor, list[Step]]:
    if _matrix(operand):
        return operand, []
    is_shared = not any(operand.strides[:-2])
    source = operand.view(operand.shape[-2:], operand.strides[-2:]) if is_shared else operand
    copied, steps = dense(source, tuple(range(source.rank)), context)
    return copied.broadcast_to(operand.shape), steps


def _as_one_product(a: Tensor, b: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A batch that shares b is one tall product, which fills the GPU better than many short ones."""
    tall_a, tall_y = _tall(a), _tall(y)
    is_shared = all(extent == 1 or not stride for extent, stride in zip(b.shape[:-2], b.strides))
    if is_shared and tall_a and tall_y and _matrix(tall_a):
        return tall_a, b.view(b.shape[-2:], b.strides[-2:]), tall_y
    return a, b, y
