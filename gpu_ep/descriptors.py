"""Library calls as data. cuBLASLt, cuDNN and the emulated device all work from these alone."""

from typing import NamedTuple

import numpy as np

from tercet.primitives import Window
from tercet.tensor import Shape

# How cuDNN's engine is chosen, under ONNX Runtime's names: by its heuristics, by timing all that they list,
# or from its short list of engines that take almost anything.
SEARCHES = ("HEURISTIC", "EXHAUSTIVE", "DEFAULT")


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
    """y = a times b, for each of `batch` matrices. 16-bit floats are summed in float32."""

    dtype: np.dtype
    batch: int
    a: Matrix
    b: Matrix
    y: Matrix
    use_tf32: bool


class Image(NamedTuple):
    """A dense tensor with 2 or 3 spatial axes, at an address that is a multiple of 16."""

    shape: Shape
    strides: Shape


class Convolution(NamedTuple):
    """Cross-correlation with equal padding at both ends. The channel counts imply the groups."""

    dtype: np.dtype
    x: Image
    w: Image
    y: Image
    window: Window
    use_tf32: bool
    deterministic: bool
    search: str = SEARCHES[0]


Descriptor = Gemm | Convolution
