"""What the classifiers and regressors of ai.onnx.ml share."""

import numpy as np

from tercet.dtypes import STRING
from tercet.errors import require
from tercet.ops.definition import Call

# In the order of TreeEnsemble's numbers for them.
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def as_rows(x: np.ndarray) -> np.ndarray:
    require(x.ndim in (1, 2), "the input must have shape [features] or [rows, features]")
    return np.atleast_2d(x)


def floats(call: Call, name: str) -> np.ndarray:
    """A list of floats, which some operators may give as a tensor of doubles instead."""
    return np.array(call.get(f"{name}_as_tensor", call.get(name, ())), np.float64).reshape(-1)


def class_labels(call: Call) -> np.ndarray:
    if strings := call.get("classlabels_strings"):
        return np.array(strings, STRING)
    numbers = call.get("classlabels_int64s") or call.get("classlabels_ints")
    require(numbers, "it needs class labels")
    return np.array(numbers, np.int64)


def post_transform(call: Call) -> str:
    if isinstance(call["post_transform"], int):
        return TRANSFORMS[call.choice("post_transform", *range(len(TRANSFORMS)))]
    return call.choice("post_transform", *TRANSFORMS)


def logistic(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def transformed(call: Call, scores: np.ndarray) -> np.ndarray:
    transform = post_transform(call)
    if transform == "NONE":
        return scores
    if transform == "LOGISTIC":
        return logistic(scores)
    if transform == "PROBIT":
        return _probit(scores)
    powers = np.exp(scores - scores.max(1, keepdims=True))
    if transform == "SOFTMAX_ZERO":
        powers[np.abs(scores) <= 1e-7] = 0
    return powers / powers.sum(1, keepdims=True)


def both_classes(call: Call, score: np.ndarray, is_probability: bool) -> np.ndarray:
    """Two transformed columns, from the one column of scores that a binary classifier has."""
    complements = is_probability and post_transform(call) in ("NONE", "PROBIT")
    return transformed(call, np.hstack([1 - score if complements else -score, score]))


def _probit(p: np.ndarray) -> np.ndarray:
    """By Winitzki's approximation of the inverse error function, which ONNX Runtime and the reference use."""
    a, x = 0.147, 2 * p - 1
    log = np.log((1 - x) * (1 + x))
    middle = 2 / (np.pi * a) + log / 2
    return np.sign(x) * np.sqrt(2 * (np.sqrt(middle**2 - log / a) - middle))
