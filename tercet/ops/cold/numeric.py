"""Linear algebra, signals, sampling and optimizer steps."""

import numpy as np

from tercet.dtypes import STRING
from tercet.errors import require
from tercet.ops.cold.adapter import cold, once_per_node, reference, scalar
from tercet.ops.definition import Call, axis_of

TRAINING = "ai.onnx.preview.training"


@cold("Det")
def determinant(call: Call, x: np.ndarray) -> tuple:
    return reference(call, x)


@cold("MelWeightMatrix")
def mel_weight_matrix(call: Call, *settings: np.ndarray) -> tuple:
    bins, length, rate, low, high = (scalar(setting, "each input") for setting in settings)
    require(bins >= 0 and length > 0 and rate > 0, "the sizes and sample_rate must be positive")
    require(0 <= low <= high, "the edges must be in order, and not negative")
    return reference(call, *(setting.reshape(()) for setting in settings))


def _check_signal(x: np.ndarray, must_be_real: bool) -> None:
    require(x.ndim >= 2 and x.shape[-1] in (1, 2), "the last axis must have 1 (real) or 2 (complex) elements")
    require(not must_be_real or x.shape[-1] == 1, "a one-sided transform needs a real input")


@cold("DFT")
def dft(call: Call, x: np.ndarray, length: np.ndarray | None = None, axis: np.ndarray | None = None) -> tuple:
    _check_signal(x, must_be_real=call["onesided"] and not call["inverse"])
    along = axis_of(call.get("axis", -2) if axis is None else scalar(axis, "axis"), x.ndim)
    require(along != x.ndim - 1, "the last axis holds the real and imaginary parts")
    length = None if length is None else np.array(scalar(length, "dft_length"))
    return reference(call, x, length, *([np.array(along)] if call.version >= 20 else []))


@cold("STFT")
def stft(
    call: Call,
    signal: np.ndarray,
    step: np.ndarray,
    window: np.ndarray | None = None,
    length: np.ndarray | None = None,
) -> tuple:
    # PyTorch exports a real signal without the last axis.
    signal = signal[..., None] if signal.ndim == 2 else signal
    require(signal.ndim == 3, "the signal must have 3 axes")
    _check_signal(signal, must_be_real=call["onesided"])
    implied = signal.shape[1] if window is None else window.size
    frame, hop = implied if length is None else scalar(length, "frame_length"), scalar(step, "frame_step")
    require(window is None or window.shape == (frame,), f"the window must have shape [{frame}]")
    require(0 < frame <= signal.shape[1], f"a frame of {frame} does not fit a signal of {signal.shape[1]}")
    require(hop > 0, "frame_step must be positive")
    return reference(call, signal, np.array(hop), window, np.array(frame))


_STATES_OF_OPTIMIZER = {"Adagrad": 1, "Adam": 2, "Momentum": 1}


@cold(*(f"{TRAINING}.{name}" for name in _STATES_OF_OPTIMIZER))
def optimizer_step(call: Call, rate: np.ndarray, count: np.ndarray, *tensors: np.ndarray) -> tuple:
    """One tensor at a time, because the reference's Adam rounds several to float32."""
    call.choice("mode", "standard", "nesterov")
    states = _STATES_OF_OPTIMIZER[call.op_type]
    updated, spare = divmod(len(tensors), 2 + states)
    require(
        not spare and len(call.output_types) == updated * (1 + states),
        f"each tensor needs {2 + states} inputs and {1 + states} outputs",
    )
    settings = np.array(scalar(rate, "R"), rate.dtype), np.array(scalar(count, "T"))
    steps = [
        reference(call, *settings, *tensors[i::updated], domain=TRAINING, outputs=1 + states)
        for i in range(updated)
    ]
    return tuple(result for kind in zip(*steps) for result in kind)


@cold("Unique")
def unique(call: Call, x: np.ndarray) -> tuple:
    if "axis" not in call.attributes:
        x = x.reshape(-1)
    axis = axis_of(call.get("axis", 0), x.ndim)
    # NumPy compares slices only of numbers.
    keys = np.unique(x, return_inverse=True)[1].reshape(x.shape) if x.dtype == STRING else x
    _, first, inverse, counts = np.unique(keys, True, True, True, axis=axis if x.ndim > 1 else None)
    if not call["sorted"]:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return x.take(first, axis), first, inverse.reshape(-1), counts


@once_per_node
def _generator(call: Call) -> np.random.Generator:
    seed = call.get("seed")
    return np.random.default_rng(None if seed is None else int(np.float32(seed).view(np.uint32)))


@cold("Multinomial")
def multinomial(call: Call, logits: np.ndarray) -> np.ndarray:
    require(logits.ndim == 2 and logits.shape[1] > 0, "the input must have shape [batch, classes]")
    require(call["sample_size"] >= 0, "sample_size cannot be negative")
    totals = np.exp(logits.astype(np.float64) - logits.max(1, keepdims=True)).cumsum(1)
    require(np.isfinite(totals).all(), "each row needs a finite logit, and none that is NaN or +inf")
    draws = _generator(call).random((len(logits), call["sample_size"])) * totals[:, -1:]
    return np.array([row.searchsorted(drawn, "right") for row, drawn in zip(totals, draws)]).reshape(
        draws.shape
    )
