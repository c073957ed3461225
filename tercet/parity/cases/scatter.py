"""Scatter rows: opset, type, data shape, the shape of what is written, and whatever is not the default."""

import math
from functools import partial
from typing import Any, Literal

import numpy as np

from tercet.parity.case import Case
from tercet.parity.cases.types import (
    BF16,
    BOOL,
    C64,
    C128,
    CLASSIC,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    NARROW,
    STRING,
    U8,
    U16,
    U32,
    U64,
)
from tercet.parity.inputs import Fill, Input, Random, listed, shape_label, values
from tercet.tensor import Shape

# any: from either end of the axis, with duplicates. distinct: no two meet. same: all meet.
Spread = Literal["any", "distinct", "same"]


def _moves_only(attributes: dict[str, Any]) -> bool:
    return attributes.get("reduction", "none") in ("none", "min", "max")


def _positions(random: Random, limit: int, shape: Shape, axis: int, spread: Spread) -> np.ndarray:
    """Positions below `limit`. Distinct ones differ along `axis`."""
    if spread == "distinct":
        keys = random.random([limit if a == axis % len(shape) else size for a, size in enumerate(shape)])
        return keys.argsort(axis).take(range(shape[axis]), axis)
    return np.full(shape, limit // 2) if spread == "same" else random.integers(0, max(limit, 1), shape)


def _from_either_end(random: Random, positions: np.ndarray, limits: Any) -> np.ndarray:
    return positions - random.integers(0, 2, positions.shape) * np.array(limits, np.int64)


def _scatter_elements(
    op_type: str,
    opset: int,
    dtype: np.dtype,
    shape: Shape,
    written: Shape,
    fill: Fill = "random",
    *,
    index: np.dtype = I64,
    spread: Spread = "any",
    unaligned: bool = False,
    **attributes: Any,
) -> Case:
    axis = attributes.get("axis", 0)

    def draw(random: Random) -> np.ndarray:
        return _from_either_end(random, _positions(random, shape[axis], written, axis, spread), shape[axis])

    indices = Input(index, written, draw, f"{index}:{spread}", follows_layout=True)
    inputs = (values(dtype, shape, fill), indices, values(dtype, written, fill))
    return Case(op_type, opset, inputs, attributes, exact=_moves_only(attributes), unaligned=unaligned)


scatter, elements = partial(_scatter_elements, "Scatter"), partial(_scatter_elements, "ScatterElements")


def nd(
    opset: int,
    dtype: np.dtype,
    shape: Shape,
    index_shape: Shape,
    fill: Fill = "random",
    *,
    index: np.dtype = I64,
    spread: Spread = "any",
    constant: bool = False,
    unaligned: bool = False,
    **attributes: Any,
) -> Case:
    leading, indexed = index_shape[:-1], shape[: index_shape[-1]]

    def draw(random: Random) -> np.ndarray:
        flat = _positions(random, math.prod(indexed), (math.prod(leading),), 0, spread)
        tuples = np.array(list(np.ndindex(indexed)), np.int64)[flat] if len(flat) else np.zeros(index_shape)
        return _from_either_end(random, tuples, indexed)

    label = f"{index}:{shape_label(index_shape)}:{spread}" + ":constant" * constant
    written = (*leading, *shape[len(indexed) :])
    updates = values(dtype, written, fill, follows_layout=len(written) == len(shape))
    inputs = (values(dtype, shape, fill), Input(index, index_shape, draw, label, constant=constant), updates)
    return Case("ScatterND", opset, inputs, attributes, exact=_moves_only(attributes), unaligned=unaligned)


def cache(
    dtype: np.dtype,
    shape: Shape,
    length: int,
    starts: Shape | None,
    unaligned: bool = False,
    **attributes: Any,
) -> Case:
    written = list(shape)
    written[attributes.get("axis", -2)] = length
    inputs = [values(dtype, shape), values(dtype, tuple(written))]
    inputs += [] if starts is None else [listed(starts)]
    return Case("TensorScatter", 24, tuple(inputs), attributes, exact=True, unaligned=unaligned)


def unpool(
    opset: int,
    dtype: np.dtype,
    shape: Shape,
    restored: Shape,
    kernel: Shape,
    fill: Fill = "random",
    *,
    spread: Spread = "distinct",
    give_shape: bool = False,
    unaligned: bool = False,
    **attributes: Any,
) -> Case:
    """`restored` is the output's spatial shape. An index may point into any plane."""
    output_shape = (*shape[:2], *restored)
    limit, count = math.prod(output_shape), math.prod(shape)
    draw = partial(_positions, limit=limit, shape=(count,), axis=0, spread=spread)
    inputs = [values(dtype, shape, fill), Input(I64, shape, draw, spread, follows_layout=True)]
    inputs += [listed(output_shape, constant=True)] * give_shape
    attributes = {"kernel_shape": kernel, **attributes}
    return Case("MaxUnpool", opset, tuple(inputs), attributes, exact=True, unaligned=unaligned)


ROWS = [
    unpool(9, F32, (2, 3, 3, 4), (6, 8), (2, 2), strides=(2, 2)),
    unpool(11, F32, (1, 35, 2, 3), (5, 7), (2, 2), "special", strides=(2, 2), give_shape=True),
    unpool(22, F32, (2, 4, 4, 36), (5, 37), (2, 2), spread="any", unaligned=True),
    unpool(22, F32, (0, 3, 3, 4), (6, 8), (2, 2), strides=(2, 2)),
    unpool(11, F16, (2, 16, 5), (8,), (3,), strides=(2,), pads=(1, 2)),
    unpool(22, BF16, (1, 5, 3, 3), (5, 6), (3, 3), strides=(2, 2), pads=(1, 0, 1, 1), spread="any"),
    unpool(11, F64, (1, 3, 2, 2, 3), (4, 3, 6), (2, 2, 2), strides=(2, 1, 2)),
    # The name that ScatterElements had before opset 11.
    *(scatter(9, dtype, (2, 3, 4, 5), (2, 3, 6, 5), axis=2) for dtype in CLASSIC),
    scatter(10, F32, (4, 3), (2, 3), spread="distinct"),
    scatter(10, F32, (2, 5, 4), (2, 3, 4), axis=-2, index=I32, unaligned=True),
    scatter(9, F32, (2, 3, 4), (2, 0, 4), axis=1),
    # Moves.
    *(elements(11, dtype, (2, 3, 4, 5), (2, 3, 6, 5), axis=2) for dtype in CLASSIC),
    elements(13, BF16, (2, 35, 3, 2), (2, 20, 3, 2), axis=1, index=I32, spread="distinct"),
    elements(13, F32, (3, 4, 3, 4, 5), (2, 3, 2, 3, 7), "special", axis=-1),
    elements(13, F32, (5, 32, 2, 4), (1, 32, 2, 4), unaligned=True),
    elements(13, F32, (7,), (700,), spread="same"),
    elements(13, F32, (2, 3, 4), (2, 3, 0), axis=2),
    elements(13, F32, (0, 3, 4), (0, 3, 4), axis=1),
    # Reductions.
    elements(16, F32, (4, 67, 3), (9, 67, 3), reduction="add"),
    elements(16, F32, (2, 3, 5, 36), (2, 3, 8, 36), axis=2, index=I32, reduction="add", unaligned=True),
    elements(16, F32, (5, 2), (1500, 2), "small", spread="same", reduction="add"),
    elements(16, F32, (2, 3, 4, 5), (2, 5, 4, 5), axis=1, reduction="mul"),
    elements(18, F32, (3, 19, 2, 2), (7, 19, 2, 2), "special", reduction="max"),
    elements(18, F32, (2, 3, 6), (2, 3, 9), "nan", axis=-1, index=I32, reduction="min"),
    elements(16, F16, (2, 3, 3), (2, 3, 300), "negative", axis=2, reduction="add"),
    elements(18, F16, (2, 5, 3), (2, 9, 3), "nan", axis=1, reduction="max"),
    elements(16, BF16, (2, 3, 2, 3, 2), (2, 3, 5, 3, 2), axis=2, reduction="mul"),
    elements(18, F64, (3, 3, 4), (6, 3, 4), "special", reduction="min"),
    elements(16, I8, (3, 5, 3), (8, 5, 3), reduction="add"),
    elements(18, U16, (3, 5, 3), (8, 5, 3), reduction="min"),
    elements(16, I32, (3, 5, 3), (8, 5, 3), index=I32, reduction="mul"),
    elements(18, U64, (3, 5, 3), (8, 5, 3), reduction="max"),
    elements(16, BOOL, (3, 5, 3), (4, 5, 3), reduction="add"),
    elements(16, C64, (3, 5, 3), (6, 5, 3), reduction="mul"),
    elements(16, C128, (3, 5, 3), (6, 5, 3), reduction="add"),
    elements(29, F32, (4, 5, 3), (6, 5, 3), "special", reduction="mean"),
    elements(29, I8, (4, 5, 3), (6, 5, 3), index=I32, reduction="mean"),
    # Moves of slices, from whole tensors down to single elements.
    *(nd(11, dtype, (4, 3, 2, 5), (6, 1)) for dtype in CLASSIC),
    nd(13, BF16, (5, 16, 2, 4), (3, 1), spread="distinct", constant=True),
    nd(13, F32, (3, 4, 5, 72), (2, 3, 2), "special", unaligned=True),
    nd(13, F32, (2, 3, 4, 3, 2), (40, 5)),
    nd(29, F32, (3, 4, 5), (2,), index=I32),
    nd(13, F32, (2, 3, 4), (3, 0)),
    nd(13, F32, (3, 2, 4), (0, 1)),
    nd(13, F32, (3, 0, 4), (2, 1)),
    nd(13, STRING, (3, 4), (5, 2)),
    # Reductions.
    nd(16, F32, (5, 64, 2), (12, 1), reduction="add"),
    nd(16, F32, (5, 35, 1, 3), (12, 1), "special", reduction="add", unaligned=True),
    nd(16, F32, (6, 4), (1200, 1), "small", spread="same", reduction="add"),
    nd(16, F32, (2, 3, 4), (3, 0), reduction="add"),
    nd(29, F32, (2, 3, 4, 5), (9, 2), index=I32, reduction="mul"),
    nd(18, F32, (2, 3, 4), (60, 3), "special", reduction="min"),
    nd(18, F32, (4, 20, 2), (9, 1), "nan", reduction="max"),
    nd(16, F16, (4, 3, 3), (9, 1), reduction="mul"),
    nd(18, F16, (4, 3, 3), (3, 1), spread="distinct", constant=True, reduction="min"),
    nd(16, BF16, (3, 8, 1), (400, 1), "negative", reduction="add"),
    nd(18, BF16, (4, 3, 3), (9, 1), "special", reduction="max"),
    nd(16, F64, (4, 3, 3), (9, 1), reduction="add"),
    nd(16, U8, (4, 3, 3), (9, 1), reduction="mul"),
    nd(18, I16, (4, 3, 3), (9, 1), reduction="max"),
    nd(18, U32, (4, 3, 3), (9, 1), reduction="min"),
    nd(16, I64, (4, 3, 3), (9, 1), reduction="add"),
    nd(16, BOOL, (4, 3, 3), (5, 1), reduction="mul"),
    nd(16, C64, (4, 3, 3), (9, 1), reduction="add"),
    nd(16, C128, (4, 3, 3), (6, 1), reduction="mul"),
    nd(29, F16, (5, 3, 3), (7, 1), index=I32, reduction="mean"),
    nd(29, I32, (2, 3, 4), (9, 2), reduction="mean"),
    # Key-value caches: type, shape, the update's length, and where each sample's starts.
    *(cache(dtype, (2, 3, 6, 4), 2, (4, 1)) for dtype in (*CLASSIC, BF16, *NARROW)),
    cache(F32, (2, 3, 6, 4), 3, None),
    cache(F32, (2, 3, 6, 4), 0, (0, 6)),
    cache(F16, (3, 2, 5, 64), 1, (0, 4, 2), mode="linear", unaligned=True),
    cache(F32, (3, 5, 35), 3, (4, 0, 13), mode="circular", axis=1),
    cache(F16, (2, 2, 3, 2, 4), 4, (3, 8), mode="circular", axis=-1),
]
