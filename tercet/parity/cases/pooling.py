"""Pooling rows: opset, type, input shape, kernel, and then whatever is not the default."""

from functools import partial
from typing import Any

import numpy as np

from tercet.parity.case import Case
from tercet.parity.cases.types import BF16, F16, F32, F64, I8, U8
from tercet.parity.inputs import Fill, values
from tercet.tensor import Shape


def pool(
    op_type: str,
    opset: int,
    dtype: np.dtype,
    shape: Shape,
    kernel: Shape = (),
    fill: Fill = "random",
    *,
    indices: bool = False,
    unaligned: bool = False,
    **attributes: Any,
) -> Case:
    attributes = {"kernel_shape": kernel, **attributes} if kernel else attributes
    inputs = (values(dtype, shape, fill),)
    return Case(op_type, opset, inputs, attributes, 1 + indices, "Max" in op_type, unaligned)


maximum, global_max = partial(pool, "MaxPool"), partial(pool, "GlobalMaxPool")
average, global_average = partial(pool, "AveragePool"), partial(pool, "GlobalAveragePool")
lp, global_lp = partial(pool, "LpPool"), partial(pool, "GlobalLpPool")
argmax = partial(maximum, indices=True)

# The window that halves an image in most networks.
HALVING: dict[str, Any] = {"strides": (2, 2), "pads": (1, 1, 1, 1)}

ROWS = [
    # Channel counts and widths on both sides of a vector's length.
    maximum(1, F32, (2, 3, 9, 8), (3, 3), "negative", **HALVING),
    maximum(22, F32, (1, 64, 7, 6), (3, 3), **HALVING),
    maximum(22, F32, (1, 67, 5, 6), (3, 3), "special", **HALVING),
    maximum(22, F32, (1, 2, 6, 136), (3, 3), "nan", **HALVING),
    maximum(22, F32, (2, 16, 6, 8), (3, 3), unaligned=True, **HALVING),
    maximum(22, F32, (1, 1, 1, 1), (3, 3), **HALVING),
    maximum(22, F32, (0, 3, 5, 5), (3, 3), **HALVING),
    maximum(22, F32, (2, 0, 5, 5), (3, 3), **HALVING),
    maximum(22, F16, (1, 40, 5, 16), (3, 3), "special", **HALVING),
    maximum(22, BF16, (1, 8, 4, 72), (2, 2), "nan", strides=(2, 2)),
    maximum(12, U8, (1, 80, 4, 6), (2, 2), strides=(2, 2)),
    maximum(12, I8, (2, 3, 133), (3,), "negative", strides=(2,), pads=(1, 1)),
    # Geometry.
    maximum(11, F32, (1, 8, 10, 20), (5, 5), "nan", pads=(2, 2, 2, 2)),
    maximum(11, F32, (1, 4, 14, 15), (13, 13), pads=(6, 6, 6, 6)),
    maximum(12, I8, (3, 5, 4, 5, 9), (3, 2, 4), "negative", dilations=(1, 2, 1), auto_pad="SAME_LOWER"),
    maximum(22, F32, (1, 2, 131), (3,), "special", strides=(3,)),
    maximum(10, F32, (1, 5, 6, 7), (2, 3), "negative", dilations=(3, 2), auto_pad="SAME_UPPER"),
    maximum(11, F64, (2, 3, 7, 6), (2, 3), strides=(2, 2), auto_pad="SAME_LOWER"),
    maximum(22, F32, (1, 3, 8), (3,), strides=(2,), auto_pad="VALID", ceil_mode=1),
    maximum(22, F32, (1, 3, 8), (1,), strides=(4,), auto_pad="SAME_UPPER"),
    maximum(22, F32, (1, 4, 3, 5, 4), (2, 2, 3), strides=(2, 2, 2), pads=(1, 1, 0, 1, 1, 0), ceil_mode=1),
    # Indices.
    argmax(8, F32, (2, 3, 7, 8), (3, 3), "ties", **HALVING),
    argmax(22, F32, (2, 32, 5, 6), (3, 3), "special", **HALVING),
    argmax(22, F32, (1, 2, 5, 70), (3, 3), "special", unaligned=True, **HALVING),
    argmax(22, F32, (0, 2, 5, 6), (3, 3), **HALVING),
    argmax(8, F16, (2, 8, 4, 9), (2, 3), "ties", strides=(2, 3), storage_order=1),
    argmax(22, BF16, (2, 5, 19), (3,), "special", dilations=(2,), pads=(2, 1)),
    argmax(12, F64, (2, 3, 4, 3, 5), (2, 2, 2), "ties", dilations=(2, 1, 2), storage_order=1),
    argmax(12, I8, (1, 19, 4, 5), (2, 2), "negative", strides=(2, 2), ceil_mode=1),
    argmax(12, U8, (1, 3, 3, 4, 5), (2, 2, 2), "ties", pads=(1, 0, 1, 0, 1, 0)),
    argmax(22, F32, (2, 3, 6), (2,), pads=(3, 2)),
    argmax(22, F32, (2, 5, 4, 6), (4, 6), "ties"),
    # Averages.
    average(1, F32, (2, 3, 9, 8), (3, 3), **HALVING),
    average(22, F32, (1, 64, 5, 6), (3, 3), "special", **HALVING),
    average(22, F32, (1, 2, 5, 136), (3, 3), unaligned=True, **HALVING),
    average(22, F32, (0, 3, 5, 5), (3, 3), **HALVING),
    average(7, F32, (1, 35, 6, 20), (3, 3), pads=(1, 1, 1, 1), count_include_pad=1),
    average(22, F16, (5, 7, 9, 11), (2, 5), pads=(0, 3, 1, 1)),
    average(10, F32, (1, 3, 6, 8), (3, 3), ceil_mode=1, count_include_pad=1, **HALVING),
    average(22, F32, (1, 2, 5, 7), (2, 3), strides=(2, 4), pads=(1, 1, 1, 2), ceil_mode=1),
    average(19, F32, (1, 2, 5), (7,), strides=(7,), ceil_mode=1),
    average(19, F32, (2, 3, 6), (3,), strides=(2,), pads=(3, 0)),
    average(19, F64, (1, 5, 7, 8), (2, 3), dilations=(3, 2), pads=(2, 0, 1, 3), count_include_pad=1),
    average(11, F16, (1, 24, 4, 48), (2, 2), strides=(2, 2), auto_pad="VALID"),
    average(11, F16, (1, 3, 600), (256,), "negative", strides=(100,)),
    average(22, BF16, (2, 8, 41), (4,), strides=(3,), auto_pad="SAME_LOWER", count_include_pad=1),
    average(11, F32, (1, 4, 4, 5, 6), (2, 3, 2), strides=(1, 2, 2), auto_pad="SAME_UPPER"),
    average(22, F32, (2, 20, 7, 7), (7, 7)),
    # Norms.
    lp(1, F32, (2, 3, 7, 6), (2, 2), p=1.5),
    lp(2, F32, (1, 35, 5, 6), (3, 3), "special", **HALVING),
    lp(22, F32, (1, 4, 5, 72), (3, 3), unaligned=True, **HALVING),
    lp(22, F32, (2, 0, 5, 5), (3, 3), **HALVING),
    lp(11, F16, (1, 16, 37), (4,), "small", strides=(2,), auto_pad="SAME_LOWER", p=3),
    lp(18, F64, (1, 3, 4, 5, 4), (2, 2, 2), dilations=(1, 2, 1), pads=(1, 0, 0, 0, 1, 1), p=3),
    lp(18, F32, (1, 2, 5, 7), (2, 3), strides=(2, 4), pads=(1, 1, 1, 2), ceil_mode=1, p=1),
    lp(22, BF16, (1, 8, 5, 6), (2, 3), strides=(2, 1), auto_pad="SAME_UPPER"),
    lp(22, F32, (1, 3, 8), (3,), strides=(2,), auto_pad="VALID", ceil_mode=1),
    # Whole planes, from one element to thousands.
    global_max(1, F32, (2, 67, 3, 2), fill="special"),
    global_max(22, F32, (1, 3, 45, 47), fill="negative"),
    global_max(22, F32, (2, 16, 4, 8), unaligned=True),
    global_max(22, F32, (0, 3, 4, 4)),
    global_max(1, F16, (2, 24, 9), fill="nan"),
    global_max(22, BF16, (1, 5, 4, 6, 8), fill="negative"),
    global_max(1, F64, (3, 2, 1, 1)),
    global_average(1, F32, (2, 64, 7, 7)),
    global_average(22, F32, (1, 3, 64, 65)),
    global_average(22, F32, (2, 19, 5), fill="special", unaligned=True),
    global_average(22, F32, (2, 0, 4, 4)),
    global_average(1, F16, (1, 8, 40, 40), fill="negative"),
    global_average(22, BF16, (2, 3, 700), fill="negative"),
    global_average(1, F64, (2, 5, 2, 3, 4)),
    global_lp(1, F32, (2, 3, 4, 5), p=2.5),
    global_lp(2, F32, (2, 35, 7), fill="special"),
    global_lp(22, F32, (1, 4, 18, 20), unaligned=True),
    global_lp(22, F32, (0, 3, 4)),
    global_lp(2, F16, (1, 16, 6, 8), fill="small"),
    global_lp(22, BF16, (2, 3, 70), p=1),
    global_lp(2, F64, (1, 5, 2, 3, 4), p=3),
]
