"""Library calls as data. cuBLASLt, cuDNN and the emulated device all work from these alone."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tercet.errors import ProviderError
from tercet.formula import Formula
from tercet.primitives import Window
from tercet.tensor import Shape

# How cuDNN's engine is chosen, under ONNX Runtime's names: by its heuristics, by timing all that they list,
# or from its short list of engines that take almost anything.
SEARCHES = ("HEURISTIC", "EXHAUSTIVE", "DEFAULT")

# The operations that an activation may hold, and what they mean.
POINTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "exp": np.exp,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, [np.float32]),
    "maximum": np.maximum,
    "minimum": np.minimum,
    "less": np.less,
    "where": np.where,
}


class NoSuchEngine(ProviderError):
    """A convolution's `engine` lies past the end of cuDNN's list."""


class Epilogue(NamedTuple):
    """y = activation(sum + bias + residual), in float32. The bias and any residual are further operands."""

    residual: bool = False
    activation: Formula | None = None

    def activated(self, totals: np.ndarray) -> np.ndarray:
        values: list[Any] = [totals]
        with np.errstate(all="ignore"):
            for step in self.activation.steps[1:] if self.activation else ():
                operands = (values[operand] for operand in step.operands)
                values.append(
                    np.float32(step.detail) if step.op == "constant" else POINTWISE[step.op](*operands)
                )
        return values[-1]


class Matrix(NamedTuple):
    """A batch of column-major matrices, as BLAS stores them. Strides count elements."""

    rows: int
    columns: int
    leading: int
    batch_stride: int
    # Of the first matrix's address, in bytes.
    alignment: int
    # The product uses the transpose of what is stored.
    transposed: bool = False


class Gemm(NamedTuple):
    """y = a times b, for each of `batch` matrices. 16-bit floats are summed in float32.

    A bias has one element for each row of y, at an address that is a multiple of 256.
    """

    dtype: np.dtype
    batch: int
    a: Matrix
    b: Matrix
    y: Matrix
    use_tf32: bool
    epilogue: Epilogue | None = None
    residual: Matrix | None = None


class Image(NamedTuple):
    """A tensor of 4 or 5 axes, at an address that is a multiple of 16."""

    shape: Shape
    strides: Shape


class Convolution(NamedTuple):
    """Cross-correlation with equal padding at both ends. The channel counts imply the groups.

    Tensors are dense. A bias has one element for each channel of y, and a residual lies as y does.
    """

    dtype: np.dtype
    x: Image
    w: Image
    y: Image
    window: Window
    use_tf32: bool
    deterministic: bool
    search: str = SEARCHES[0]
    # A position in the list of engines that the search gives, or None for the first that works.
    engine: int | None = None
    epilogue: Epilogue | None = None
    # y is the gradient of the convolution that takes y to x.
    transposed: bool = False


class FlashAttention(NamedTuple):
    """y = softmax(scale * q k' + mask) v on 16-bit floats, with the axes [batch, head, position, feature].

    Rows are adjacent elements, and start at multiples of 16 bytes. The mask's first two extents may be 1.
    """

    dtype: np.dtype
    scale: float
    q: Image
    k: Image
    v: Image
    mask: Image | None
    y: Image


Descriptor = Gemm | Convolution | FlashAttention
