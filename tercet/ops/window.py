"""The geometry of a sliding window, shared by pooling and convolution."""

import onnx_ir as ir

from tercet.errors import require
from tercet.graph.nodes import rank_of
from tercet.ops.definition import Call
from tercet.primitives import Window
from tercet.tensor import Shape

# Keeps every coordinate that a kernel forms well inside 32 bits, unless the tensor itself is that large.
MAX_WINDOW_VALUE = 1 << 28


def refuses_high_rank(node: ir.Node) -> str | None:
    assert node.inputs[0] is not None
    rank = rank_of(node.inputs[0]) or 0
    return f"{node.op_type} over more than 3 spatial axes is not supported" if rank > 5 else None


def per_axis(call: Call, name: str, count: int, least: int) -> Shape:
    """A list attribute of `count` values, each `least` by default and at least that."""
    values = tuple(call.get(name) or (least,) * count)
    require(len(values) == count, f"{name} {list(values)} must have {count} values")
    is_valid = all(least <= value <= MAX_WINDOW_VALUE for value in values)
    require(is_valid, f"{name} {list(values)} must be from {least} to {MAX_WINDOW_VALUE}")
    return values


def _declared(call: Call, rank: int) -> tuple[Shape, Shape, Shape, str]:
    """The strides, dilations, pads and auto_pad."""
    require(1 <= rank <= 3, "the input must have a batch axis, a channel axis and 1 to 3 spatial axes")
    strides, dilations = per_axis(call, "strides", rank, 1), per_axis(call, "dilations", rank, 1)
    pads = per_axis(call, "pads", 2 * rank, 0)
    auto_pad = call["auto_pad"] and call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    return strides, dilations, (0,) * 2 * rank if auto_pad == "VALID" else pads, auto_pad


def _span(taps: int, dilation: int) -> int:
    span = (taps - 1) * dilation + 1
    require(span <= MAX_WINDOW_VALUE, f"the dilated kernel must span at most {MAX_WINDOW_VALUE}")
    return span


def sliding_window(call: Call, extents: Shape, kernel: Shape) -> tuple[Window, Shape]:
    """The window with its padding made explicit, and the output's spatial extents."""
    rank = len(extents)
    strides, dilations, pads, auto_pad = _declared(call, rank)
    begins, ends, outputs = [], [], []
    for axis, (extent, stride) in enumerate(zip(extents, strides)):
        span, begin, end = _span(kernel[axis], dilations[axis]), pads[axis], pads[rank + axis]
        if auto_pad.startswith("SAME"):
            count = -(-extent // stride)
            total = max((count - 1) * stride + span - extent, 0)
            begin = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            end = total - begin
        elif call.get("ceil_mode"):
            count = -(-(extent + begin + end - span) // stride) + 1
            if count > 0 and (count - 1) * stride >= extent + begin:
                count -= 1
        else:
            count = (extent + begin + end - span) // stride + 1
        require(count > 0 or not extent, f"the kernel {list(kernel)} does not fit in the padded input")
        begins.append(begin)
        ends.append(end)
        outputs.append(max(count, 0))
    return Window(kernel, strides, dilations, tuple(begins), tuple(ends)), tuple(outputs)


def transposed_window(call: Call, extents: Shape, kernel: Shape) -> tuple[Window, Shape]:
    """The same for ConvTranspose, whose window slides over its output. An end pad may be negative."""
    rank = len(extents)
    strides, dilations, pads, auto_pad = _declared(call, rank)
    extra = per_axis(call, "output_padding", rank, 0)
    wanted = tuple(call.get("output_shape") or ())
    # Some exporters write the batch and the channels too.
    require(len(wanted) in (0, rank, rank + 2), f"output_shape {list(wanted)} must have {rank} values")
    if not wanted and auto_pad.startswith("SAME"):
        wanted = tuple(extent * stride for extent, stride in zip(extents, strides))
    begins, ends, outputs = [], [], []
    for axis, (extent, stride) in enumerate(zip(extents, strides)):
        full = (extent - 1) * stride + _span(kernel[axis], dilations[axis]) + extra[axis]
        begin, count = pads[axis], full - pads[axis] - pads[rank + axis]
        if wanted:
            count = wanted[axis - rank]
            total = max(full - count, 0)
            begin = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        require(count > 0 or not extent, f"the output would have size {count} along axis {axis + 2}")
        begins.append(begin)
        ends.append(full - begin - count)
        outputs.append(max(count, 0))
    return Window(kernel, strides, dilations, tuple(begins), tuple(ends)), tuple(outputs)
