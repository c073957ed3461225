"""Linear models and support vector machines."""

import itertools

import numpy as np

from tercet.errors import require
from tercet.ops.cold.adapter import ML, cold, once_per_node
from tercet.ops.cold.ml_scores import as_rows, both_classes, class_labels, floats, logistic, transformed
from tercet.ops.definition import Call


@once_per_node
def _coefficients(call: Call) -> np.ndarray:
    return floats(call, "coefficients")


@once_per_node
def _support_vectors(call: Call) -> np.ndarray:
    return floats(call, "support_vectors")


def _matrix(values: np.ndarray, rows: int, columns: int, name: str) -> np.ndarray:
    require(
        rows > 0 and values.size == rows * columns, f"{name} has {values.size} values, not {rows} x {columns}"
    )
    return values.reshape(rows, columns)


def _linear(call: Call, rows: np.ndarray, outputs: int) -> np.ndarray:
    intercepts = floats(call, "intercepts")
    require(intercepts.size in (0, outputs), f"it needs {outputs} intercepts")
    products = rows @ _matrix(_coefficients(call), outputs, rows.shape[1], "coefficients").T
    return products + intercepts if intercepts.size else products


@cold(f"{ML}.LinearRegressor")
def linear_regressor(call: Call, x: np.ndarray) -> np.ndarray:
    return transformed(call, _linear(call, as_rows(x), call["targets"]))


@cold(f"{ML}.LinearClassifier")
def linear_classifier(call: Call, x: np.ndarray) -> tuple:
    rows, labels = as_rows(x), class_labels(call)
    scores = _linear(
        call, rows, len(call.get("intercepts", ())) or _coefficients(call).size // max(rows.shape[1], 1)
    )
    if scores.shape[1] == 1 and len(labels) == 2:
        return labels[(scores[:, 0] > 0).astype(int)], both_classes(call, scores, is_probability=True)
    require(scores.shape[1] == len(labels), f"there are {len(labels)} labels for {scores.shape[1]} scores")
    return labels[scores.argmax(1)], transformed(call, scores)


def _kernel(call: Call, rows: np.ndarray, count: int) -> np.ndarray:
    """Each row against each of `count` support vectors."""
    vectors = _matrix(_support_vectors(call), count, rows.shape[1], "support_vectors")
    parameters = call.get("kernel_params") or (0, 0, 0)
    require(len(parameters) == 3, "kernel_params must be gamma, coef0 and degree")
    (gamma, offset, degree), rows = parameters, rows.astype(np.float64)
    products = rows @ vectors.T
    match call.choice("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID"):
        case "POLY":
            return (gamma * products + offset) ** degree
        case "RBF":
            return np.exp(-gamma * ((rows**2).sum(1)[:, None] + (vectors**2).sum(1) - 2 * products))
        case "SIGMOID":
            return np.tanh(gamma * products + offset)
    return products


def _rho(call: Call, count: int) -> np.ndarray:
    rho = floats(call, "rho")
    require(rho.size >= count, f"rho needs {count} values")
    return rho[:count]


@cold(f"{ML}.SVMRegressor")
def svm_regressor(call: Call, x: np.ndarray) -> np.ndarray:
    rows, count = as_rows(x), call["n_supports"]
    scores = _linear(call, _kernel(call, rows, count) if count else rows, 1) + _rho(call, 1)
    return np.where(scores > 0, 1, -1) if call["one_class"] else transformed(call, scores)


@cold(f"{ML}.SVMClassifier")
def svm_classifier(call: Call, x: np.ndarray) -> tuple:
    rows, labels, counts = as_rows(x), class_labels(call), call.get("vectors_per_class", ())
    if not any(counts):
        scores = _linear(call, rows, len(labels)) + _rho(call, 1)
        return labels[scores.argmax(1)], transformed(call, scores)
    require(len(counts) == len(labels) > 1 and min(counts) >= 0, "vectors_per_class must suit the labels")
    kernel = _kernel(call, rows, sum(counts))
    coefficients = _matrix(_coefficients(call), len(labels) - 1, sum(counts), "coefficients")
    owned = [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(counts)])]
    # One contest for each pair of classes.
    first, second = np.triu_indices(len(labels), 1)
    contests = [
        kernel[:, owned[i]] @ coefficients[j - 1, owned[i]] + kernel[:, owned[j]] @ coefficients[i, owned[j]]
        for i, j in zip(first, second)
    ]
    scores = np.stack(contests, 1) + _rho(call, len(first))
    votes = (np.where(scores > 0, first, second)[..., None] == np.arange(len(labels))).sum(1)
    if call.get("prob_a"):
        slopes, offsets = floats(call, "prob_a"), floats(call, "prob_b")
        require(slopes.size == offsets.size == len(first), f"prob_a and prob_b need {len(first)} values")
        wins = np.zeros((len(rows), len(labels), len(labels)))
        wins[:, first, second] = np.clip(logistic(-(scores * slopes + offsets)), 1e-7, 1 - 1e-7)
        wins[:, second, first] = 1 - wins[:, first, second]
        scores = _coupled(wins)
    is_binary = scores.shape[1] == 1
    scores = both_classes(call, scores, is_probability=False) if is_binary else transformed(call, scores)
    return labels[votes.argmax(1)], scores


def _coupled(wins: np.ndarray) -> np.ndarray:
    """Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng.

    Each row stops where LIBSVM stops, well short of convergence, so that results match the trained model's.
    """
    classes = wins.shape[1]
    q = np.eye(classes) * (wins**2).sum(1)[:, None] - wins * wins.swapaxes(1, 2)
    p = np.full(wins.shape[:2], 1 / classes)

    def residuals() -> np.ndarray:
        qp = np.einsum("nij,nj->ni", q, p)
        return (p * qp).sum(1, keepdims=True) - qp

    for _ in range(max(100, classes)):
        unsettled = np.abs(residuals()).max(1) >= 0.005 / classes
        if not unsettled.any():
            break
        for k in range(classes):
            step = np.where(unsettled, residuals()[:, k] / q[:, k, k], 0)
            p[:, k] += step
            p /= 1 + step[:, None]
    return p
