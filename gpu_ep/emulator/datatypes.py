"""PTX's fundamental types as NumPy dtypes."""

from typing import Any

import ml_dtypes
import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
DType = np.dtype[Any]

PRED = np.dtype(np.bool_)
U32, U64, S64 = np.dtype(np.uint32), np.dtype(np.uint64), np.dtype(np.int64)
F16, F32, F64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
BF16 = np.dtype(ml_dtypes.bfloat16)

UNSIGNED: dict[int, DType] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
SIGNED: dict[int, DType] = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}
FLOATS: dict[str, DType] = {"f16": F16, "bf16": BF16, "f32": F32, "f64": F64}
PAIRS: dict[str, DType] = {"f16x2": F16, "bf16x2": BF16}
TYPES: dict[str, DType] = {
    "pred": PRED,
    **{f"{kind}{8 * size}": dtype for size, dtype in UNSIGNED.items() for kind in "bu"},
    **{f"s{8 * size}": dtype for size, dtype in SIGNED.items()},
    **FLOATS,
    **dict.fromkeys(PAIRS, U32),
}


def bits(values: Array) -> Array:
    return values.view(UNSIGNED[values.itemsize])


def is_float(dtype: DType) -> bool:
    return dtype.kind not in "biu"


def poison(dtype: DType) -> Array:
    """The value of an undefined register: NaN as any float, and far out of range as an index."""
    if dtype == PRED:
        return np.ones(1, PRED)
    return np.frombuffer(b"\xed\x7f\xfd\x7f\xed\x7f\xfd\x7f"[-dtype.itemsize :], dtype)
