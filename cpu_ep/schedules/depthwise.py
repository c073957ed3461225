"""Depthwise convolution, for which a GEMM would use one column of each panel."""

import math

from cpu_ep import target
from cpu_ep.launch import Kernel, Launch, Scratch
from cpu_ep.schedules import elementwise
from cpu_ep.schedules.context import Context, ceil_div
from cpu_ep.schedules.epilogue import Epilogue
from cpu_ep.schedules.windows import axes_of, pixel_steps
from tercet.dtypes import computed_as
from tercet.primitives import Conv, Map
from tercet.tensor import Tensor, order_of

# The sums of one item stay in L1.
PART_ELEMENTS = 4096


def suits(conv: Conv) -> bool:
    return 1 < conv.groups == conv.x.shape[1] == conv.y.shape[1]


def _dense(taps: Tensor) -> tuple[Tensor, list[Map]]:
    result = Tensor.empty(taps.shape, computed_as(taps.dtype))
    return result, [elementwise.copy(taps, result)]


def schedule(conv: Conv, context: Context) -> list[Launch]:
    images, channels = conv.x.shape[:2]
    dtype, (axes, outputs) = computed_as(conv.x.dtype), axes_of(conv.window, conv.x, conv.y)
    taps = conv.w.select(1, 0).permute((*range(1, conv.w.rank - 1), 0))
    x, launches = conv.x, []
    if conv.layout == "NCHW":
        # Turning the input, and the sums back in the epilogue, costs far less than the GEMM would.
        x = Tensor.empty(x.shape, x.dtype, order_of("NHWC", x.rank))
        launches = elementwise.schedule(elementwise.copy(conv.x, x))
    weights = elementwise.relaid(taps, "taps", _dense, context, launches)
    parts = min(ceil_div(outputs[2] * channels, PART_ELEMENTS), outputs[2])
    # Parts start on multiples of 16, so one can be that much longer than the rest.
    sums = Scratch(dtype, (outputs[2] // parts + 17) * channels)
    flat = [t.reshaped((images, channels, math.prod(outputs))) for t in (conv.y, *conv.operands)]
    epilogue = Epilogue(conv, [tensor.permute((0, 2, 1)) for tensor in flat if tensor], sums, channels)
    lanes = target.lanes_within(channels, dtype, 4)
    arguments = {
        "x": x,
        "w": weights,
        "channels": channels,
        "axes": axes,
        "outputs": outputs,
        "parts": parts,
        "steps": pixel_steps(axes, channels),
        "sums": sums,
        "epilogue": epilogue.routine,
        "results": epilogue.pointers,
        "result_strides": (epilogue.along(0), epilogue.along(1), epilogue.in_block),
    }
    kernel = Kernel.of("depthwise.channels_last", dtype=dtype, lanes=lanes)
    cycles = conv.y.size * (taps.size // channels + 4) / min(lanes, target.register_lanes(dtype))
    return [*launches, Launch(kernel, arguments, images * outputs[0] * outputs[1] * parts, cycles)]
