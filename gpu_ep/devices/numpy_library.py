"""What cuBLASLt and cuDNN do with a descriptor, in NumPy, refusing what they would refuse."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from gpu_ep.descriptors import Convolution, Descriptor, FlashAttention, Gemm, Image, Matrix, NoSuchEngine
from gpu_ep.emulator import LaunchError, Memory, MisalignedError
from gpu_ep.schedules.context import ALIGNMENT
from gpu_ep.steps import VECTOR_BYTES
from tercet import dtypes
from tercet.primitives import Window
from tercet.tensor import Shape


def check(call: Descriptor) -> None:
    """There is one engine here, and it takes every call."""
    if isinstance(call, Convolution) and call.engine:
        raise NoSuchEngine(f"there is no engine {call.engine}")


def run(memory: Memory, call: Descriptor, *addresses: int) -> None:
    """The last address is that of a workspace, which is not needed here."""
    *operands, y, _ = addresses
    with np.errstate(all="ignore"):
        if isinstance(call, Gemm):
            _matrices(memory, call, call.y, y, write=True)[...] = _gemm(memory, call, *operands)
        elif isinstance(call, Convolution):
            _image(memory, call, call.y, y, write=True)[...] = _convolution(memory, call, *operands)
        else:
            _image(memory, call, call.y, y, write=True)[...] = _attention(memory, call, operands)


def _check_alignment(address: int, alignment: int) -> None:
    if address % alignment:
        raise MisalignedError(f"{address:#x} is not the multiple of {alignment} that the library expects")


def _wide(array: np.ndarray) -> np.ndarray:
    return array.astype(dtypes.computed_as(array.dtype), copy=False)


def _matrices(memory: Memory, call: Gemm, matrix: Matrix, address: int, write: bool = False) -> np.ndarray:
    _check_alignment(address, matrix.alignment)
    if matrix.leading < matrix.rows or matrix.batch_stride < 0:
        raise LaunchError(f"cuBLASLt cannot describe {matrix}")
    shape, strides = (call.batch, matrix.rows, matrix.columns), (matrix.batch_stride, 1, matrix.leading)
    stored = memory.view(address, call.dtype, shape, strides, write)
    return stored.swapaxes(1, 2) if matrix.transposed else stored


def _image(memory: Memory, call: Descriptor, image: Image, address: int, write: bool = False) -> np.ndarray:
    _check_alignment(address, VECTOR_BYTES)
    return memory.view(address, call.dtype, image.shape, image.strides, write)


def _bias(memory: Memory, call: Descriptor, address: int, count: int, trailing_axes: int) -> np.ndarray:
    _check_alignment(address, ALIGNMENT)
    return _wide(memory.view(address, call.dtype, (count,), (1,), False)).reshape(-1, *[1] * trailing_axes)


def _gemm(memory: Memory, call: Gemm, a: int, b: int, *addends: int) -> np.ndarray:
    sums = _wide(_matrices(memory, call, call.a, a)) @ _wide(_matrices(memory, call, call.b, b))
    if call.residual:
        if call.residual.transposed:
            raise LaunchError("cuBLASLt cannot transpose a residual")
        sums += _wide(_matrices(memory, call, call.residual, addends[1]))
    if call.epilogue:
        return call.epilogue.activated(sums + _bias(memory, call, addends[0], call.y.rows, 1))
    return sums


def _convolution(memory: Memory, call: Convolution, x: int, w: int, *addends: int) -> np.ndarray:
    window = call.window
    if window.pads_begin != window.pads_end or len(window.kernel) not in (2, 3):
        raise LaunchError(f"cuDNN cannot be relied on for {window}")
    long, short = (call.y, call.x) if call.transposed else (call.x, call.y)
    extents = tuple(
        (extent + 2 * pad - (taps - 1) * dilation - 1) // stride + 1
        for extent, (taps, stride, dilation, pad, _) in zip(long.shape[2:], zip(*window))
    )
    if extents != short.shape[2:]:
        raise LaunchError(f"the convolution gives the extents {extents}, not those of {short}")
    inputs, filters = _wide(_image(memory, call, call.x, x)), _wide(_image(memory, call, call.w, w))
    sums = (_spread if call.transposed else _correlated)(inputs, filters, window, call.y.shape)
    if call.epilogue is None:
        return sums
    if call.epilogue.residual:
        sums += _wide(_image(memory, call, call.y, addends[1]))
    return call.epilogue.activated(sums + _bias(memory, call, addends[0], call.y.shape[1], len(extents)))


def _correlated(x: np.ndarray, w: np.ndarray, window: Window, shape: Shape) -> np.ndarray:
    padded = np.pad(x, [(0, 0), (0, 0), *zip(window.pads_begin, window.pads_end)])
    reach = [(taps - 1) * dilation + 1 for taps, dilation in zip(window.kernel, window.dilations)]
    rank = len(reach)
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, range(2, 2 + rank))  # type: ignore[call-overload]
    windows = windows[(..., *(slice(None, None, step) for step in window.strides + window.dilations))]
    taps_first = windows.transpose(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
    groups, depth = x.shape[1] // w.shape[1], math.prod(w.shape[1:])
    filters = w.reshape(groups, -1, depth)
    return np.stack([filters @ image.reshape(groups, depth, -1) for image in taps_first]).reshape(shape)


def _spread(x: np.ndarray, w: np.ndarray, window: Window, shape: Shape) -> np.ndarray:
    """The gradient of `_correlated`: each tap adds its share of every input to a padded result."""
    groups, pads = shape[1] // w.shape[1], window.pads_begin
    padded = np.zeros((*shape[:2], *(extent + 2 * pad for extent, pad in zip(shape[2:], pads))), x.dtype)
    inputs = x.reshape(len(x), groups, x.shape[1] // groups, -1)
    for tap in itertools.product(*map(range, window.kernel)):
        shares = np.moveaxis(w, (0, 1), (-2, -1))[tap].reshape(groups, -1, w.shape[1]).swapaxes(1, 2) @ inputs
        places = (
            slice(k * dilation, k * dilation + count * stride, stride)
            for k, count, stride, dilation in zip(tap, x.shape[2:], window.strides, window.dilations)
        )
        padded[:, :, *places] += shares.reshape(*shape[:2], *x.shape[2:])
    return padded[:, :, *(slice(pad, pad + extent) for extent, pad in zip(shape[2:], pads))]


def _attention(memory: Memory, call: FlashAttention, addresses: Sequence[int]) -> np.ndarray:
    images = [image for image in (call.q, call.k, call.v, call.mask) if image]
    lanes = VECTOR_BYTES // call.dtype.itemsize
    for image in (*images, call.y):
        if image.strides[-1] != 1 or any(stride <= 0 or stride % lanes for stride in image.strides[:-1]):
            raise LaunchError(f"cuDNN's attention cannot take {image}")
    q, k, v, *mask = (_wide(_image(memory, call, *pair)) for pair in zip(images, addresses, strict=True))
    scores = q @ k.swapaxes(2, 3) * np.float32(call.scale) + sum(mask)
    top = scores.max(3, keepdims=True)
    powers = np.exp(scores - top)
    # Nothing is promised for a row that is wholly masked. Zeros show up whatever relies on one.
    return np.where(top == -np.inf, 0, _wide(powers.astype(call.dtype)) @ v / powers.sum(3, keepdims=True))
