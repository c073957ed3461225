"""Attention: cuDNN's for 16-bit floats where it applies, and else one of our two kernels."""

import math
from typing import NamedTuple

from gpu_ep.descriptors import FlashAttention, Image
from gpu_ep.schedules.context import Context, widest_pack
from gpu_ep.steps import (
    THREADS,
    VECTOR_BYTES,
    Divisor,
    Fixed,
    Kernel,
    Launch,
    LibraryCall,
    Step,
    View,
    ceil_div,
)
from tercet import dtypes
from tercet.primitives import Attention
from tercet.tensor import Tensor

# A block's tile of scores, and the threads that share it.
TILE_QUERIES, TILE_KEYS, TILE_THREADS = 32, 64, 128
# The widths of value that kernels are compiled for. Wider ones would not fit in shared memory.
WIDTHS = (32, 64, 128)
# A single query's scores are kept in shared memory, up to this many.
MAX_KEPT_SCORES = 8192
# Operands are staged as float32, in packs of at most this many.
PACK = 4


class Sizes(NamedTuple):
    queries: int
    keys: int
    depth: int
    width: int


def can_fuse(attention: Attention) -> bool:
    return attention.v.shape[-1] <= max(WIDTHS)


def _matrices(attention: Attention) -> tuple[Tensor, ...]:
    return attention.q, attention.k, attention.v, attention.y


def _lanes(attention: Attention) -> int:
    """The widest pack that the rows of all four tensors can be moved in."""
    tensors = _matrices(attention)
    if any(tensor.strides[-1] != 1 for tensor in tensors):
        return 1
    strides = [s for tensor in tensors for n, s in zip(tensor.shape[:-1], tensor.strides) if n > 1]
    return widest_pack(tensors, *strides, *(tensor.shape[-1] for tensor in tensors))


def suits_library(attention: Attention) -> bool:
    """A single query is quicker in one launch of ours, and a growing cache then needs no new cuDNN plan."""
    tensors, dtype = _matrices(attention), attention.q.dtype
    is_half = dtype in dtypes.HALVES and all(tensor.dtype == dtype for tensor in tensors)
    runs_forwards = all(n == 1 or s > 0 for tensor in tensors for n, s in zip(tensor.shape, tensor.strides))
    is_aligned = _lanes(attention) * dtype.itemsize == VECTOR_BYTES
    return is_half and runs_forwards and is_aligned and attention.q.rank == 4 and attention.q.shape[2] > 1


def schedule(attention: Attention, context: Context) -> list[Step]:
    if attention.plain_scale is None or not suits_library(attention):
        return [_launch(attention)]
    q, k, v, y = _matrices(attention)
    mask = attention.mask
    images = (_image(q), _image(k), _image(v), _image(mask) if mask else None, _image(y))
    descriptor = FlashAttention(q.dtype, attention.plain_scale, *images)
    operands = (q, k, v, *filter(None, [mask]))
    # cuDNN promises nothing for a row that is wholly masked, and a NaN gets through a mask that is added.
    repair = [_launch(attention, repairs=True)] if mask or attention.weighting else []
    call = LibraryCall(
        descriptor, operands, y, otherwise=lambda: [_launch(attention)], afterwards=tuple(repair)
    )
    return [call]


def _image(tensor: Tensor) -> Image:
    """cuDNN checks every stride, even of an axis of extent 1."""
    span = max(n * s for n, s in zip(tensor.shape, tensor.strides) if n > 1)
    lanes = VECTOR_BYTES // tensor.dtype.itemsize
    return Image(tensor.shape, (*(s if s > 0 and s % lanes == 0 else span for s in tensor.strides[:-1]), 1))


def _launch(attention: Attention, repairs: bool = False) -> Launch:
    q, k, v, y = _matrices(attention)
    *batch, queries, depth = q.shape
    sizes, lanes = Sizes(queries, k.shape[-2], depth, v.shape[-1]), min(_lanes(attention), PACK)

    def matrices(tensor: Tensor) -> View:
        return View(tensor, (*tensor.strides[:-1], Fixed(1) if lanes > 1 else tensor.strides[-1]))

    def operand(tensor: Tensor) -> View:
        """Which axes broadcast depends on the batch and the length, so only a single number is compiled in."""
        is_number = tensor.is_constant and tensor.buffer.nbytes == tensor.dtype.itemsize
        return View(tensor, tuple(Fixed(0) if is_number else stride for stride in tensor.strides))

    structure = {
        "scoring": attention.scoring,
        "weighting": attention.weighting,
        "lanes": lanes,
        "width": min(width for width in WIDTHS if width >= sizes.width),
    }
    arguments = (
        *map(matrices, (q, k, v, y)),
        tuple(map(operand, attention.operands)),
        sizes,
        attention.scale,
    )
    if queries == 1 and sizes.keys <= MAX_KEPT_SCORES:
        kernel = Kernel.of("attention_single", "single", **structure)
        return Launch(kernel, (math.prod(batch),), (THREADS,), (*arguments, tuple(map(Divisor, batch[1:]))))
    blocks = (*batch, ceil_div(queries, TILE_QUERIES))
    mask = (
        operand(attention.mask.broadcast_to((*batch, queries, sizes.keys)))
        if repairs and attention.mask
        else None
    )
    kernel = Kernel.of("attention", "tiled", repairs=repairs, **structure)
    return Launch(
        kernel, (math.prod(blocks),), (TILE_THREADS,), (*arguments, tuple(map(Divisor, blocks[1:])), mask)
    )
