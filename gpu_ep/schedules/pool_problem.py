"""A pool as the window kernels see it: on five axes, with what is compiled in set apart from what is not."""

import math
from dataclasses import replace

from gpu_ep.schedules.pool_arguments import Axes, Geometry, Reducer, reducer_of
from gpu_ep.steps import Divisor, Fixed
from tercet.primitives import Pool, Window
from tercet.tensor import Shape, Tensor, dense_strides

# Windows with more taps, or with longer strides or dilations, are walked in loops.
MAX_UNROLLED_TAPS, MAX_UNROLLED_STEP = 64, 64


def _extents(pool: Pool, tensor: Tensor) -> Shape:
    images, channels, *spatial = tensor.shape
    padded = (1,) * (3 - len(spatial)) + tuple(spatial)
    return (images, *padded, channels) if pool.layout == "NHWC" else (images * channels, *padded, 1)


def _edges(pool: Pool, reducer: Reducer) -> Reducer:
    """The reducer with only as much care for the edges as this geometry needs."""
    crosses = misses = overhangs = False
    for size, outputs, kernel, stride, dilation, before, after in zip(
        pool.x.shape[2:], pool.y.shape[2:], *pool.window
    ):
        last, reach = (outputs - 1) * stride - before, (kernel - 1) * dilation
        leaves = before > 0 or last + reach >= size
        crosses |= leaves
        overhangs |= last + reach >= size + after
        # The nearest element to a tap in the padding may not be in the tap's window.
        misses |= leaves and (dilation > 1 or before > reach or last >= size)
    counted = pool.kind == "average" and (overhangs if pool.count_padding else crosses)
    return replace(reducer, masked=misses if pool.kind == "max" else crosses, counted=counted)


class Problem:
    def __init__(self, pool: Pool) -> None:
        reducer, self.pool = reducer_of(pool)
        self.inputs, self.outputs = _extents(pool, pool.x), _extents(pool, pool.y)
        self.window = Window(*((*values, values[0]) for values in pool.window.with_rank(4)))
        self.is_unrolled = (
            math.prod(self.window.kernel) <= MAX_UNROLLED_TAPS
            and max(self.window.strides + self.window.dilations) <= MAX_UNROLLED_STEP
        )
        self.reducer = _edges(pool, reducer)
        if not self.is_unrolled:
            # A loop starts from a result that no tap has, which is what a mask deals with.
            self.reducer = replace(self.reducer, masked=True)
        missing = 5 - pool.x.rank
        self._is_unit = (False, *(axis < missing for axis in range(3)), pool.layout != "NHWC")

    def axes(self, values: Shape, kind: type = int) -> Axes:
        """An argument in which the axes that the tensors lack are compiled in."""
        return tuple(
            Fixed(value) if is_unit else kind(value) for value, is_unit in zip(values, self._is_unit)
        )

    def spatial(self, values: Shape, kind: type = int) -> Axes:
        return (Fixed(values[0]), *self.axes(values, kind)[1:-1], Fixed(values[-1]))

    def strides(self, values: Axes) -> Axes:
        """The innermost stride is compiled in. No coordinate moves along an axis that the tensors lack."""
        inner = 3 if self._is_unit[-1] else 4
        outer = (Fixed(0) if is_unit else value for value, is_unit in zip(values[:inner], self._is_unit))
        return (*outer, *(Fixed(1),) * (5 - inner))

    def geometry(self) -> Geometry:
        pool, window, inputs = self.pool, self.window, self.inputs
        begin, end = tuple(0 for _ in inputs), inputs
        if pool.count_padding:
            begin = tuple(-pad for pad in window.pads_begin)
            end = tuple(size + pad for size, pad in zip(inputs, window.pads_end))
        return Geometry(
            self.axes(inputs),
            self.axes(self.outputs),
            self.spatial(window.kernel, Fixed if self.is_unrolled else int),
            self.spatial(window.strides, Fixed if self.is_unrolled else int),
            self.spatial(window.dilations, Fixed if self.is_unrolled else Divisor),
            self.spatial(window.pads_begin),
            self.axes(begin),
            self.axes(end),
            self.strides(dense_strides(inputs, (0, 1, 2, 3, 4))),
            self.strides(dense_strides(self.outputs, (0, 1, 2, 3, 4))),
            dense_strides(inputs, (0, 4, 3, 2, 1) if pool.column_major else (0, 4, 1, 2, 3)),
        )
