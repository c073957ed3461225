"""Operators that move blocks of an image between its channels and its spatial axes."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from tercet import dtypes, primitives
from tercet.errors import require
from tercet.graph.nodes import dtype_of
from tercet.ops.definition import Call, LayoutRole, integers, operator
from tercet.ops.scatter import scatter_elements
from tercet.ops.trace import Trace, leading_order
from tercet.ops.window import per_axis
from tercet.tensor import Shape, Tensor


def _block_size(call: Call, x: Tensor) -> int:
    require(x.rank == 4, "the input must have shape [N, C, H, W]")
    require(call["blocksize"] >= 1, "blocksize must be positive")
    return call["blocksize"]


def _paired_views(trace: Trace, call: Call, deep: Tensor, wide: Tensor) -> tuple[Tensor, Tensor]:
    """Both sides as [N, C, H, block, W, block]."""
    (images, _, height, width), channels, block = deep.shape, wide.shape[1], call["blocksize"]
    if call.choice("mode", "DCR", "CRD") == "DCR":
        deep = trace.reshape(deep, (images, block, block, channels, height, width)).permute(
            (0, 3, 4, 1, 5, 2)
        )
    else:
        deep = trace.reshape(deep, (images, channels, block, block, height, width)).permute(
            (0, 1, 4, 2, 5, 3)
        )
    return deep, trace.reshape(wide, deep.shape)


@operator("DepthToSpace", layout_role=LayoutRole.GROWS)
def depth_to_space(trace: Trace, call: Call, x: Tensor) -> Tensor:
    block = _block_size(call, x)
    images, channels, height, width = x.shape
    require(channels % block**2 == 0, f"{channels} channels do not form blocks of {block} by {block}")
    y = Tensor.empty(
        (images, channels // block**2, height * block, width * block),
        x.dtype,
        leading_order([x], 4, call.layout),
    )
    trace.copy(*_paired_views(trace, call, x, y))
    return y


@operator("SpaceToDepth", layout_role=LayoutRole.GROWS)
def space_to_depth(trace: Trace, call: Call, x: Tensor) -> Tensor:
    block = _block_size(call, x)
    images, channels, height, width = x.shape
    require(height % block == width % block == 0, f"the height and width must be multiples of {block}")
    y = Tensor.empty(
        (images, channels * block**2, height // block, width // block),
        x.dtype,
        leading_order([x], 4, call.layout),
    )
    target, source = _paired_views(trace, call, y, x)
    trace.copy(source, target)
    return y


def _pixels_of_taps(call: Call, image: Shape, block: Shape, block_count: int) -> np.ndarray:
    """Where each tap of each block lies in the flat image. The padding is one pixel past its end."""
    rank = len(image)
    strides, dilations = per_axis(call, "strides", rank, 1), per_axis(call, "dilations", rank, 1)
    pads = per_axis(call, "pads", 2 * rank, 0)
    counts = [
        (image[axis] + pads[axis] + pads[rank + axis] - (block[axis] - 1) * dilations[axis] - 1) // stride + 1
        for axis, stride in enumerate(strides)
    ]
    require(min(counts) >= 1, f"the block {list(block)} does not fit in the padded image")
    require(math.prod(counts) == block_count, f"the input must hold {math.prod(counts)} blocks")
    grids = np.indices((*block, *counts), dtypes.INT64, sparse=True)
    pixels, is_inside = np.zeros((), dtypes.INT64), np.array(True)
    for axis, extent in enumerate(image):
        along = grids[axis] * dilations[axis] + grids[rank + axis] * strides[axis] - pads[axis]
        pixels, is_inside = pixels * extent + along, is_inside & (along >= 0) & (along < extent)
    return np.where(is_inside, pixels, math.prod(image)).reshape(-1)


def _refuses_strings(node: ir.Node) -> str | None:
    return "strings cannot be summed" if dtype_of(node.outputs[0]) == dtypes.STRING else None


@operator("Col2Im", deciding_inputs=(1, 2), needs=(primitives.Scatter,), refuses=_refuses_strings)
def col2im(trace: Trace, call: Call, x: Tensor, image_shape: Tensor, block_shape: Tensor) -> Tensor:
    image, block = tuple(integers(image_shape)), tuple(integers(block_shape))
    require(len(image) == len(block) >= 1, "image_shape and block_shape must have one value for each axis")
    require(min(image + block) >= 1, "image_shape and block_shape must be positive")
    taps, plane = math.prod(block), math.prod(image)
    require(x.rank == 3 and x.shape[1] % taps == 0, f"the input must have shape [N, C * {taps}, blocks]")
    y = Tensor.empty((x.shape[0], x.shape[1] // taps, *image), x.dtype)
    if not y.size:
        return y
    pixels = Tensor.constant(_pixels_of_taps(call, image, block, x.shape[2]))
    updates = trace.reshape(x, (y.size // plane, pixels.size))
    zeros = Tensor.constant(np.zeros((), x.dtype)).broadcast_to((y.size // plane, plane + 1))
    adding = replace(call, attributes={"axis": 1, "reduction": "add"})
    sums = scatter_elements(trace, adding, zeros, pixels.broadcast_to(updates.shape), updates)
    return trace.reshape(sums.slice(1, 0, plane), y.shape)
