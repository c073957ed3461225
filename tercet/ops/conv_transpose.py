"""ConvTranspose, whole where the provider takes that, or else as one convolution for each phase of the output.

Outputs that lie a stride apart meet the same taps of the kernel, so no product with a stuffed zero is formed.
"""

import itertools
import math
from typing import NamedTuple

from tercet import primitives
from tercet.errors import require
from tercet.formula import Term
from tercet.ops.definition import Call, LayoutRole, operator
from tercet.ops.dense import channel_bias, kernel_of
from tercet.ops.trace import Trace
from tercet.ops.weights import converted
from tercet.ops.window import refuses_high_rank, transposed_window
from tercet.primitives import Window
from tercet.tensor import Layout, Shape, Tensor, order_of


class _Phase(NamedTuple):
    """Along one axis: a convolution of stride 1, and where its results go."""

    taps: range
    dilation: int
    pad_begin: int
    pad_end: int
    # It has `computed` results. Those from `skipped` on belong at `outputs`.
    computed: int
    skipped: int
    outputs: range


def _phases(window: Window, axis: int, inputs: int, outputs: int) -> list[_Phase]:
    """The phases that any tap reaches. Tap k of input i lands on i * stride + k * dilation - begin."""
    kernel, stride, dilation, begin, _ = (values[axis] for values in window)
    common = math.gcd(stride, dilation)
    period, spacing = stride // common, dilation // common
    phases = []
    for first_tap in range(min(kernel, period)):
        taps = range(first_tap, kernel, period)[::-1]
        places = range((first_tap * dilation - begin) % stride, outputs, stride)
        first_input = (places.start + begin - taps[0] * dilation) // stride
        pad_begin, skipped = max(-first_input, 0), max(first_input, 0)
        fitting = pad_begin + inputs - (len(taps) - 1) * spacing
        pad_end = max(skipped + len(places) - fitting, 0)
        if places:
            phases.append(_Phase(taps, spacing, pad_begin, pad_end, fitting + pad_end, skipped, places))
    return phases


def _as_filters(trace: Trace, w: Tensor, groups: int) -> Tensor:
    """[C, M / groups, *kernel] as Conv's [M, C / groups, *kernel]."""
    channels, filters, *kernel = w.shape
    split = trace.reshape(w, (groups, channels // groups, filters, *kernel))
    swapped = split.permute((0, 2, 1, *range(3, split.rank)))
    shape = (groups * filters, channels // groups, *kernel)
    return swapped.reshaped(shape) or trace.reshape(converted(trace, swapped, w.dtype), shape)


def _convolve(
    trace: Trace, x: Tensor, w: Tensor, groups: int, layout: Layout, phases: tuple[_Phase, ...]
) -> Tensor:
    for axis, phase in enumerate(phases, 2):
        w = w.slice(axis, phase.taps.start, len(phase.taps), phase.taps.step)
    _, dilations, begins, ends, computed, _, _ = zip(*phases)
    window = Window(w.shape[2:], (1,) * len(phases), dilations, begins, ends)
    order = order_of(layout, x.rank)
    x, y = trace.dense(x, order), Tensor.empty((x.shape[0], w.shape[0], *computed), x.dtype, order)
    trace.emit(primitives.Conv(trace.node, layout=layout, window=window, groups=groups, x=x, w=w, y=y))
    for axis, phase in enumerate(phases, 2):
        y = y.slice(axis, phase.skipped, len(phase.outputs))
    return y


def _is_gradient(window: Window, inputs: Shape, outputs: Shape) -> bool:
    """Whether a convolution with these leading pads at both ends takes the outputs back to the inputs."""
    return all(
        0 <= pad <= (taps - 1) * dilation
        and (long + 2 * pad - (taps - 1) * dilation - 1) // stride + 1 == short
        for short, long, (taps, stride, dilation, pad, _) in zip(inputs, outputs, zip(*window))
    )


@operator(
    "ConvTranspose", needs=(primitives.Conv,), layout_role=LayoutRole.SENSITIVE, refuses=refuses_high_rank
)
def conv_transpose(trace: Trace, call: Call, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    groups, layout, kernel = call["group"], call.layout or "NCHW", kernel_of(call, x, w)
    require(x.shape[1] == w.shape[0], f"the input must have {w.shape[0]} channels")
    require(groups >= 1 and x.shape[1] % groups == 0, f"{x.shape[1]} channels do not form {groups} groups")
    window, extents = transposed_window(call, x.shape[2:], kernel)
    y = Tensor.empty((x.shape[0], w.shape[1] * groups, *extents), x.dtype, order_of(layout, x.rank))
    bias = bias and channel_bias(trace, bias, y)
    if trace.transposed_conv and x.size and _is_gradient(window, x.shape[2:], extents):
        order, window = order_of(layout, x.rank), window._replace(pads_end=window.pads_begin)
        x = trace.dense(x, order)
        trace.emit(
            primitives.Conv(
                call.label, layout=layout, window=window, groups=groups, x=x, w=w, y=y, transposed=True
            )
        )
        return trace.map_into(Tensor.empty(y.shape, y.dtype, order), Term.__add__, y, bias) if bias else y
    return by_phases(trace, x, w, bias, y, window, groups, layout)


def by_phases(
    trace: Trace,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    y: Tensor,
    window: Window,
    groups: int,
    layout: Layout,
) -> Tensor:
    by_axis = [_phases(window, axis, x.shape[2 + axis], extent) for axis, extent in enumerate(y.shape[2:])]
    reached = [sum(len(phase.outputs) for phase in phases) for phases in by_axis]
    if not x.size or tuple(reached) != y.shape[2:]:
        trace.copy(bias, y) if bias else trace.fill(y)
    if not (x.size and y.size):
        return y
    filters = _as_filters(trace, w, groups)
    for phases in itertools.product(*by_axis):
        part, target = _convolve(trace, x, filters, groups, layout, phases), y
        for axis, phase in enumerate(phases, 2):
            target = target.slice(axis, phase.outputs.start, len(phase.outputs), phase.outputs.step)
        trace.map_into(target, Term.__add__, part, bias) if bias else trace.copy(part, target)
    return y
