"""Scatter, ScatterElements, ScatterND, TensorScatter and MaxUnpool. A bad index raises IndexError."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tercet.parity.loops.numbers import largest, narrowed, smallest, widened


def _mean(group: list[Any]) -> Any:
    return sum(group) // len(group) if isinstance(group[0], int) else sum(group) / len(group)


_REDUCTIONS: dict[str, Callable[[list[Any]], Any]] = {
    "add": sum,
    "mul": math.prod,
    "min": smallest,
    "max": largest,
    "mean": _mean,
}


def _scatter(
    data: np.ndarray,
    updates: np.ndarray,
    target_of: Callable[[tuple], Sequence[int]],
    reduction: str = "none",
) -> np.ndarray:
    """`target_of` gives the place in `data` for a position in `updates`."""
    sources: dict[tuple, list[tuple]] = {}
    for position in np.ndindex(updates.shape):
        target = tuple(range(size)[index] for size, index in zip(data.shape, target_of(position)))
        sources.setdefault(target, []).append(position)
    if reduction == "none":
        y = data.copy()
        for target, positions in sources.items():
            y[target] = updates[positions[-1]]
        return y
    y, values = widened(data), widened(updates)
    for target, positions in sources.items():
        y[target] = _REDUCTIONS[reduction]([y[target], *(values[position] for position in positions)])
    return narrowed(y, data.dtype)


def scatter_elements(
    data: np.ndarray, indices: np.ndarray, updates: np.ndarray, axis: int = 0, reduction: str = "none"
) -> np.ndarray:
    def target_of(position: tuple) -> list[int]:
        target = list(position)
        target[axis] = indices[position]
        return target

    return _scatter(data, updates, target_of, reduction)


def scatter_nd(
    data: np.ndarray, indices: np.ndarray, updates: np.ndarray, reduction: str = "none"
) -> np.ndarray:
    leading = indices.ndim - 1
    return _scatter(data, updates, lambda at: (*indices[at[:leading]], *at[leading:]), reduction)


def tensor_scatter(
    cache: np.ndarray,
    update: np.ndarray,
    write_indices: np.ndarray | None = None,
    axis: int = -2,
    mode: str = "linear",
) -> np.ndarray:
    def target_of(position: tuple) -> list[int]:
        target = list(position)
        target[axis] += 0 if write_indices is None else int(write_indices[position[0]])
        if mode == "circular":
            target[axis] %= cache.shape[axis]
        if target[axis] < 0:
            raise IndexError(target[axis])
        return target

    return _scatter(cache, update, target_of)


def max_unpool(
    x: np.ndarray,
    indices: np.ndarray,
    output_shape: np.ndarray | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> np.ndarray:
    shape = list(x.shape)
    for axis, size in enumerate(kernel_shape):
        padding = sum(pads[axis :: len(kernel_shape)])
        shape[2 + axis] = (x.shape[2 + axis] - 1) * (strides[axis] if strides else 1) + size - padding
    y = np.zeros(shape if output_shape is None else output_shape.tolist(), x.dtype)
    for position, index in np.ndenumerate(indices):
        if index < 0:
            raise IndexError(index)
        y.flat[index] = x[position]
    return y
