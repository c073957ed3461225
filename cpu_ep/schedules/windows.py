"""A sliding window as kernels take it: along three axes."""

import math
from typing import NamedTuple

from tercet.primitives import Window
from tercet.tensor import Shape, Tensor


class WindowAxis(NamedTuple):
    size: int
    kernel: int
    stride: int
    dilation: int
    pad: int
    # Where the positions that an average counts end, or negative if it counts only the input's.
    counted_end: int

    def reach(self, outputs: int) -> int:
        return (outputs - 1) * self.stride + (self.kernel - 1) * self.dilation + 1


def axes_of(
    window: Window, x: Tensor, y: Tensor, count_padding: bool = False
) -> tuple[tuple[WindowAxis, ...], Shape]:
    """The axes, and y's extents along them."""
    kernel, strides, dilations, pads_begin, pads_end = window.with_rank(3)
    sizes, outputs = ((1,) * (5 - t.rank) + t.shape[2:] for t in (x, y))
    ends = [size + pad if count_padding else -1 for size, pad in zip(sizes, pads_end)]
    return tuple(map(WindowAxis, sizes, kernel, strides, dilations, pads_begin, ends)), outputs


def pixel_steps(axes: tuple[WindowAxis, ...], scale: int = 1) -> Shape:
    """From one tap to the next along each axis."""
    return tuple(
        axis.dilation * scale * math.prod(a.size for a in axes[i + 1 :]) for i, axis in enumerate(axes)
    )
