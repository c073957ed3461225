"""Recipes for a case's inputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from tercet.dtypes import INT64, STRING
from tercet.tensor import Shape

Random = np.random.Generator

# random: normal floats, or integers over the type's whole range.
# small: whole numbers from -100 to 100, whose sums and blends by short fractions are exact.
# ties: three different values. negative: all below zero, so that padding with zeros would win a max.
# nan: one value in twelve is NaN. special: ties, among NaN, both infinities and whole runs of -inf.
Fill = Literal["random", "small", "ties", "negative", "nan", "special"]


@dataclass(frozen=True)
class Input:
    dtype: np.dtype
    shape: Shape
    draw: Callable[[Random], Any]
    # Its part of the case's name.
    label: str = ""
    # Fed channels-last in an NHWC cell.
    follows_layout: bool = False
    # An initializer, and not a feed.
    constant: bool = False

    def make(self, random: Random) -> np.ndarray:
        return np.asarray(self.draw(random)).astype(self.dtype).reshape(self.shape)


def shape_label(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _numbers(random: Random, dtype: np.dtype, count: int, fill: Fill) -> np.ndarray:
    if dtype == STRING:
        return np.array([f"é{number}" * (number % 4) for number in random.integers(0, 1000, count)], STRING)
    if dtype.kind == "b":
        return random.integers(0, 2, count)
    if dtype.kind == "c":
        return random.standard_normal(count) + 1j * random.standard_normal(count)
    if fill == "small":
        return random.integers(0 if dtype.kind == "u" else -100, 101, count)
    if fill in ("ties", "special"):
        numbers = random.integers(0, 3, count) - (0.0 if dtype.kind == "u" else 1.0)
    elif "int" in dtype.name:
        limits = ml_dtypes.iinfo(dtype)
        wide: Any = np.int64 if limits.min else np.uint64
        return random.integers(limits.min, -1 if fill == "negative" else limits.max, count, wide, True)
    else:
        numbers = random.standard_normal(count)
    if fill == "negative":
        return -1 - abs(numbers)
    if fill == "special":
        numbers[random.random(count) < 0.2] = -np.inf
        numbers[random.random(count) < 0.02] = np.inf
    if fill in ("nan", "special"):
        numbers[random.random(count) < 1 / 12] = np.nan
    if fill == "special":
        numbers[: count // 3] = -np.inf
    # A type without a sign would make every negative number NaN.
    return abs(numbers) if dtype == ml_dtypes.float8_e8m0fnu else numbers


def values(dtype: Any, shape: Shape, fill: Fill = "random", follows_layout: bool = True) -> Input:
    dtype = np.dtype(dtype)
    label = shape_label(shape) + ("" if fill == "random" else f":{fill}")
    return Input(dtype, shape, lambda r: _numbers(r, dtype, math.prod(shape), fill), label, follows_layout)


def listed(numbers: Sequence[int], constant: bool = False) -> Input:
    label = ",".join(map(str, numbers))
    return Input(INT64, (len(numbers),), lambda _: list(numbers), label, constant=constant)
