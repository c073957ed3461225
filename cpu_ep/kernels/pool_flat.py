"""Pooling in NCHW where small planes keep their size, so that short lines would waste most of each vector.

A group of planes is one flat run. A tap is that run, shifted, without the lanes that left their plane.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from cpu_ep.kernels.intrinsics import Pointer, load, splat, store, where
from cpu_ep.kernels.reducers import reducer


def windows(kind: str, p: float, dtype: np.dtype, lanes: int) -> Callable[..., None]:
    identity, prepare, combine, finish = reducer(kind, p, dtype)

    def kernel(
        first: int, last: int, x: Pointer, y: Pointer, sizes: Any, axes: Any, positions: Pointer, divisors: Pointer,
        room: Pointer,
    ) -> None:  # fmt: skip
        """An item is one group. `positions` has each element's unsigned position along each axis."""
        total_size, count, margin, pitch = sizes
        for item in range(first, last):
            begin = min(item * count, total_size - count)
            source, target = room + margin, room + (margin + pitch)
            for start in range(0, count, lanes):
                i = min(start, count - lanes)
                store(source + i, prepare(load(x + (begin + i), lanes)))
            for axis in range(3):
                size, taps, dilation, pad, step = axes[axis]
                if taps == 1 and axis < 2:
                    continue
                for start in range(0, count, lanes):
                    i = min(start, count - lanes)
                    position = load(positions + (axis * count + i), lanes)
                    total = splat(identity, dtype, lanes)
                    for tap in range(taps):
                        shift = tap * dilation - pad
                        value = load(source + (i + shift * step), lanes)
                        total = combine(total, where(position + shift < size, value, identity))
                    if axis < 2:
                        store(target + i, total)
                    else:
                        store(y + (begin + i), finish(total, load(divisors + i, lanes)))
                source, target = target, source

    return kernel
