"""Convolution through cuDNN, with copies for whatever its engines cannot be relied on to take."""

from gpu_ep import schedules
from gpu_ep.descriptors import Convolution, Image
from gpu_ep.schedules.context import Context
from gpu_ep.schedules.epilogue import RELU, Parts, parts_of, with_epilogue
from gpu_ep.schedules.map import copy, dense, fill
from gpu_ep.steps import VECTOR_BYTES, LibraryCall, Step
from tercet import dtypes
from tercet.ops.conv_transpose import by_phases
from tercet.ops.trace import Trace
from tercet.primitives import Conv, Window
from tercet.tensor import Layout, Tensor, dense_strides, order_of


def can_fuse(conv: Conv, context: Context) -> bool:
    parts = _parts(conv)
    if parts is None or conv.y.byte_offset % VECTOR_BYTES:
        return False
    # Anything but bias, residual and Relu needs an engine that cuDNN generates, and those use tensor cores.
    is_generated = conv.transposed or parts.activation not in (None, RELU)
    return not is_generated or (conv.layout == "NHWC" and (conv.y.dtype in dtypes.HALVES or context.use_tf32))


def _parts(conv: Conv) -> Parts | None:
    order = order_of(conv.layout, conv.y.rank)
    return parts_of(conv, 1, lambda tensor: tensor.is_dense(order) and tensor.byte_offset % VECTOR_BYTES == 0)


def schedule(conv: Conv, context: Context) -> list[Step]:
    # cuDNN's float64 engines are for channels first.
    layout = "NCHW" if conv.y.dtype == dtypes.FLOAT64 else conv.layout
    order = order_of(layout, conv.y.rank)
    x, window, padding = (
        (conv.x, conv.window, []) if conv.transposed else _evenly_padded(conv, layout, context)
    )
    x, moving_x = dense(x, order, context, VECTOR_BYTES)
    w, moving_w = dense(conv.w, order, context, VECTOR_BYTES)
    is_direct = conv.y.is_dense(order) and conv.y.byte_offset % VECTOR_BYTES == 0
    y = conv.y if is_direct else Tensor.empty(conv.y.shape, conv.y.dtype, order)
    descriptor = Convolution(
        y.dtype,
        _image(x, layout),
        _image(w, layout),
        _image(y, layout),
        window.with_rank(max(y.rank - 2, 2)),
        context.use_tf32,
        context.deterministic,
        context.conv_search,
        transposed=conv.transposed,
    )
    plain = LibraryCall(
        descriptor, (x, w), y, (lambda: _by_phases(conv, y, layout, context)) if conv.transposed else None
    )
    call, moving_bias = with_epilogue(plain, conv, _parts(conv), context)
    moving_y = [] if is_direct else copy(y, conv.y, context)
    return [*padding, *moving_x, *moving_w, *moving_bias, call, *moving_y]


def _by_phases(conv: Conv, y: Tensor, layout: Layout, context: Context) -> list[Step]:
    """cuDNN has fewer engines for a gradient than for the plain convolutions that can stand in for one."""
    trace = Trace(evaluate=lambda primitives: None)
    by_phases(trace, conv.x, conv.w, None, y, conv.window, conv.groups, layout)
    return [step for primitive in trace.primitives for step in schedules.schedule(primitive, context)]


def _image(tensor: Tensor, layout: Layout) -> Image:
    """cuDNN has no 1-D convolution, and reads the layout from every stride, even of an axis of extent 1."""
    shape = tensor.unsqueeze(2).shape if tensor.rank == 3 else tensor.shape
    return Image(shape, dense_strides(shape, order_of(layout, len(shape))))


def _evenly_padded(conv: Conv, layout: Layout, context: Context) -> tuple[Tensor, Window, list[Step]]:
    """An input and a window with equal pads at both ends, which few of cuDNN's engines do without."""
    x, window = conv.x, conv.window
    even, before, extents = [], [], []
    for extent, outputs, (taps, stride, dilation, begin, end) in zip(
        x.shape[2:], conv.y.shape[2:], zip(*window)
    ):
        # The end padding matters only through the number of windows that fit.
        if (extent + 2 * begin - (taps - 1) * dilation - 1) // stride + 1 == outputs:
            end = begin
        even.append(min(begin, end))
        before.append(begin - even[-1])
        extents.append(extent + abs(begin - end))
    window = window._replace(pads_begin=tuple(even), pads_end=tuple(even))
    if tuple(extents) == x.shape[2:]:
        return x, window, []
    inner = padded = Tensor.empty((*x.shape[:2], *extents), x.dtype, order_of(layout, x.rank))
    for axis, start in enumerate(before, 2):
        inner = inner.slice(axis, start, x.shape[axis])
    return padded, window, fill(padded, 0, context) + copy(x, inner, context)
