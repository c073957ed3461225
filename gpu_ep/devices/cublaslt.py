"""Matrix products on cuBLASLt."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from cuda import pathfinder
from nvmath import CudaDataType
from nvmath.bindings import cublas
from nvmath.bindings import cublasLt as lt

from gpu_ep.descriptors import Gemm, Matrix
from gpu_ep.devices.base import Routine
from gpu_ep.schedules.context import ALIGNMENT
from tercet import dtypes
from tercet.errors import ProviderError

# What NVIDIA recommends for Hopper. A routine asks for no more than its algorithm uses.
MAX_WORKSPACE_BYTES = 32 << 20

_TYPES = {
    dtypes.FLOAT16: CudaDataType.CUDA_R_16F,
    dtypes.BFLOAT16: CudaDataType.CUDA_R_16BF,
    dtypes.FLOAT32: CudaDataType.CUDA_R_32F,
    dtypes.FLOAT64: CudaDataType.CUDA_R_64F,
}


@contextlib.contextmanager
def _reporting(subject: object) -> Iterator[None]:
    try:
        yield
    except lt.cuBLASLtError as error:
        raise ProviderError(f"cuBLASLt failed on {subject}: {error}") from error


def _owned(owner: object, handle: int, destroy: Callable[[int], None]) -> int:
    weakref.finalize(owner, destroy, handle).atexit = False
    return handle


def _set(
    setter: Callable[..., None], dtype_of: Callable[[int], Any], handle: int, values: dict[int, int]
) -> None:
    for attribute, value in values.items():
        stored = np.array(int(value), dtype_of(attribute))
        setter(handle, attribute, stored.ctypes.data, stored.nbytes)


def _compute_type(call: Gemm) -> int:
    if call.dtype == dtypes.FLOAT64:
        return cublas.ComputeType.COMPUTE_64F
    # Unlike cuDNN, cuBLASLt rounds to TF32 only when it is asked to.
    is_tf32 = call.use_tf32 and call.dtype == dtypes.FLOAT32
    return cublas.ComputeType.COMPUTE_32F_FAST_TF32 if is_tf32 else cublas.ComputeType.COMPUTE_32F


class Library:
    def __init__(self, stream: Any) -> None:
        pathfinder.load_nvidia_dynamic_lib("cublasLt")
        self.stream = stream
        with _reporting("starting"):
            self.handle = _owned(self, lt.create(), lt.destroy)

    def routine(self, call: Gemm) -> Routine:
        with _reporting(call):
            product = _Product(self, call)
        return Routine(product.run, product.workspace_bytes)


class _Product:
    def __init__(self, library: Library, call: Gemm) -> None:
        self._library, self._call = library, call
        scale = dtypes.computed_as(call.dtype)
        self._one, self._zero = np.ones(1, scale), np.zeros(1, scale)
        self._operation = self._describe_operation(scale)
        self._a, self._b, self._c, self._y = map(
            self._describe, (call.a, call.b, call.residual or call.y, call.y)
        )
        # The algorithm is the first field of a result, so the two share an address.
        self._choice, found = lt.MatmulHeuristicResult(1), np.zeros(1, np.int32)
        layouts = (self._a, self._b, self._c, self._y)
        lt.matmul_algo_get_heuristic(
            library.handle,
            self._operation,
            *layouts,
            self._preference(),
            1,
            self._choice.ptr,
            found.ctypes.data,
        )
        if not found[0]:
            raise ProviderError(f"cuBLASLt has no algorithm for {call}")
        self.workspace_bytes = int(self._choice.workspace_size)

    def _describe_operation(self, scale: np.dtype) -> int:
        call, names = self._call, lt.MatmulDescAttribute
        operation = _owned(
            self, lt.matmul_desc_create(_compute_type(call), _TYPES[scale]), lt.matmul_desc_destroy
        )
        values: dict[int, int] = {
            name: cublas.Operation.T if matrix.transposed else cublas.Operation.N
            for name, matrix in ((names.TRANSA, call.a), (names.TRANSB, call.b))
        }
        if call.epilogue:
            values[names.EPILOGUE] = lt.Epilogue.RELU_BIAS if call.epilogue.activation else lt.Epilogue.BIAS
            # The heuristic looks only at the alignment of this. Each run sets the real address.
            values[names.BIAS_POINTER] = ALIGNMENT
        _set(lt.matmul_desc_set_attribute, lt.get_matmul_desc_attribute_dtype, operation, values)
        return operation

    def _describe(self, matrix: Matrix) -> int:
        call, names = self._call, lt.MatrixLayoutAttribute
        layout = lt.matrix_layout_create(_TYPES[call.dtype], matrix.rows, matrix.columns, matrix.leading)
        values = {names.BATCH_COUNT: call.batch, names.STRIDED_BATCH_OFFSET: matrix.batch_stride}
        _set(lt.matrix_layout_set_attribute, lt.get_matrix_layout_attribute_dtype, layout, values)
        return _owned(self, layout, lt.matrix_layout_destroy)

    def _preference(self) -> int:
        call, names = self._call, lt.MatmulPreferenceAttribute
        preference = _owned(self, lt.matmul_preference_create(), lt.matmul_preference_destroy)
        values = {
            names.MAX_WORKSPACE_BYTES: MAX_WORKSPACE_BYTES,
            names.MIN_ALIGNMENT_A_BYTES: call.a.alignment,
            names.MIN_ALIGNMENT_B_BYTES: call.b.alignment,
            names.MIN_ALIGNMENT_C_BYTES: (call.residual or call.y).alignment,
            names.MIN_ALIGNMENT_D_BYTES: call.y.alignment,
        }
        if call.dtype in dtypes.HALVES:
            # The other schemes round the partial sums of a split product to 16 bits.
            values[names.REDUCTION_SCHEME_MASK] = lt.ReductionScheme.COMPUTE_TYPE
        _set(lt.matmul_preference_set_attribute, lt.get_matmul_preference_attribute_dtype, preference, values)
        return preference

    def run(self, a: int, b: int, *addresses: int) -> None:
        *addends, y, workspace = addresses
        product = (self._one.ctypes.data, a, self._a, b, self._b)
        # Without a residual y stands in for it, and a factor of zero leaves it unread.
        factor, residual = (self._one, addends[1]) if self._call.residual else (self._zero, y)
        result = (factor.ctypes.data, residual, self._c, y, self._y)
        means = (self._choice.ptr, workspace, self.workspace_bytes, self._library.stream.ptr)
        with _reporting(self._call):
            if addends:
                bias = {lt.MatmulDescAttribute.BIAS_POINTER: addends[0]}
                _set(lt.matmul_desc_set_attribute, lt.get_matmul_desc_attribute_dtype, self._operation, bias)
            lt.matmul(self._library.handle, self._operation, *product, *result, *means)
