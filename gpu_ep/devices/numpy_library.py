"""What cuBLASLt and cuDNN do with a descriptor, in NumPy, refusing what they would refuse."""

import math

import numpy as np

from gpu_ep.descriptors import Convolution, Descriptor, Gemm, Image, Matrix
from gpu_ep.emulator import LaunchError, Memory, MisalignedError
from gpu_ep.steps import VECTOR_BYTES
from tercet import dtypes


def _check_alignment(address: int, alignment: int) -> None:
    if address % alignment:
        raise MisalignedError(f"{address:#x} is not the multiple of {alignment} that the library expects")


def run(memory: Memory, call: Descriptor, *addresses: int) -> None:
    """The last address is that of a workspace, which is not needed here."""
    if isinstance(call, Gemm):
        gemm(memory, call, *addresses[:-1])
    else:
        convolve(memory, call, *addresses[:-1])


def gemm(memory: Memory, call: Gemm, a: int, b: int, y: int) -> None:
    def view(matrix: Matrix, address: int, write: bool = False) -> np.ndarray:
        _check_alignment(address, matrix.alignment)
        if matrix.leading < matrix.rows or matrix.batch_stride < 0:
            raise LaunchError(f"cuBLASLt cannot describe {matrix}")
        shape, strides = (call.batch, matrix.rows, matrix.columns), (matrix.batch_stride, 1, matrix.leading)
        stored = memory.view(address, call.dtype, shape, strides, write)
        return stored.swapaxes(1, 2) if matrix.transposed else stored

    wide = dtypes.computed_as(call.dtype)
    with np.errstate(all="ignore"):
        product = view(call.a, a).astype(wide, copy=False) @ view(call.b, b).astype(wide, copy=False)
        view(call.y, y, write=True)[...] = product


def convolve(memory: Memory, call: Convolution, x: int, w: int, y: int) -> None:
    def view(image: Image, address: int, write: bool = False) -> np.ndarray:
        _check_alignment(address, VECTOR_BYTES)
        return memory.view(address, call.dtype, image.shape, image.strides, write)

    window, wide = call.window, dtypes.computed_as(call.dtype)
    if window.pads_begin != window.pads_end or len(window.kernel) not in (2, 3):
        raise LaunchError(f"cuDNN cannot be relied on for {window}")
    padding = [(0, 0), (0, 0), *zip(window.pads_begin, window.pads_end)]
    padded = np.pad(view(call.x, x).astype(wide, copy=False), padding)
    reach = [(taps - 1) * dilation + 1 for taps, dilation in zip(window.kernel, window.dilations)]
    rank = len(reach)
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, range(2, 2 + rank))  # type: ignore[call-overload]
    windows = windows[(..., *(slice(None, None, step) for step in window.strides + window.dilations))]
    if windows.shape[2 : 2 + rank] != call.y.shape[2:]:
        raise LaunchError(f"the result has extents {windows.shape[2 : 2 + rank]}, not those of {call.y}")
    taps_first = windows.transpose(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
    groups, depth = call.x.shape[1] // call.w.shape[1], math.prod(call.w.shape[1:])
    filters = view(call.w, w).astype(wide, copy=False).reshape(groups, -1, depth)
    with np.errstate(all="ignore"):
        for image, result in zip(taps_first, view(call.y, y, write=True)):
            result[...] = (filters @ image.reshape(groups, depth, -1)).reshape(result.shape)
