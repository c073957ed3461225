"""RNN, GRU and LSTM, unrolled when binding.

One product projects the inputs of all steps. Every step then runs the same few kernels on the same weights.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tercet import dtypes, primitives
from tercet.errors import require
from tercet.formula import Term, apply, maximum, minimum, where
from tercet.ops.definition import Call, integers, operator
from tercet.ops.dense import multiply
from tercet.ops.elementwise import FUNCTIONS
from tercet.ops.gathers import checked_lengths, counting
from tercet.ops.trace import Trace
from tercet.ops.weights import converted
from tercet.tensor import Shape, Tensor

Activation = Callable[[Term], Term]

# Each function, with the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Term], dict[str, float]]] = {
    **{name.lower(): (FUNCTIONS[name], {}) for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
    "leakyrelu": (FUNCTIONS["LeakyRelu"], {"alpha": 0.01}),
    "thresholdedrelu": (FUNCTIONS["ThresholdedRelu"], {"alpha": 1.0}),
    "elu": (FUNCTIONS["Elu"], {"alpha": 1.0}),
    "hardsigmoid": (FUNCTIONS["HardSigmoid"], {"alpha": 0.2, "beta": 0.5}),
    "affine": (lambda x, alpha, beta: x * alpha + beta, {"alpha": 1.0, "beta": 0.0}),
    "scaledtanh": (lambda x, alpha, beta: apply("tanh", x * beta) * alpha, {"alpha": 1.0, "beta": 1.0}),
}


def _activations(call: Call, defaults: Sequence[str], directions: int) -> Iterator[list[Activation]]:
    """Those of each direction. Only a function that takes an alpha or a beta uses one up."""
    each = len(defaults)
    names = list(call.get("activations") or list(defaults) * directions)
    # RNN's schema lists two by default, whatever the direction.
    require(
        len(names) in (each * directions, each * 2), f"activations must list {each * directions} functions"
    )
    given = {key: iter(call.get(f"activation_{key}") or ()) for key in ("alpha", "beta")}
    functions: list[Activation] = []
    for name in names:
        require(name.lower() in _ACTIVATIONS, f"{name!r} is not an activation function")
        function, fallbacks = _ACTIVATIONS[name.lower()]
        parameters = {key: next(given[key], fallback) for key, fallback in fallbacks.items()}
        functions.append(partial(function, **parameters))
    return (functions[first : first + each] for first in range(0, each * directions, each))


def _linear(trace: Trace, x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    return trace.map(Term.__add__, multiply(trace, x, weights.permute((1, 0))), bias)


@dataclass
class _Cell:
    """One direction of a layer. States and gates are [batch, hidden]."""

    trace: Trace
    call: Call
    activations: list[Activation]
    weights: Tensor
    bias: Tensor
    peepholes: Tensor | None
    # This step, and the lengths of the sequences, if any of them may have ended.
    progress: tuple[Tensor, ...] = ()

    def split(self, gates: Tensor) -> list[Tensor]:
        hidden, last = self.weights.shape[1], gates.rank - 1
        return [gates.slice(last, first, hidden) for first in range(0, gates.shape[last], hidden)]

    def recur(self, state: Tensor, gates: range) -> list[Tensor]:
        """What the state adds to each of these gates."""
        hidden = self.weights.shape[1]
        weights, bias = (
            t.slice(0, gates.start * hidden, len(gates) * hidden) for t in (self.weights, self.bias)
        )
        return self.split(_linear(self.trace, state, weights, bias))

    def gate(self, activation: int, total: Term) -> Term:
        if (limit := self.call.get("clip")) is not None:
            total = minimum(maximum(total, -limit), limit)
        return self.activations[activation](total)

    def update(self, new: Tensor, function: Callable[..., Term], old: Tensor, *operands: Tensor) -> None:
        """new = function(old, *operands), except that a sequence that has ended keeps its state."""
        if not self.progress:
            self.trace.map_into(new, function, old, *operands)
            return

        def unless_ended(step: Term, length: Term, kept: Term, *terms: Term) -> Term:
            return where(step < length, function(kept, *terms), kept)

        self.trace.map_into(new, unless_ended, *self.progress, old, *operands)


def _rnn_step(cell: _Cell, inputs: list[Tensor], old: list[Tensor], new: list[Tensor]) -> None:
    cell.update(new[0], lambda _, x, h: cell.gate(0, x + h), old[0], *inputs, *cell.recur(old[0], range(1)))


def _gru_step(cell: _Cell, inputs: list[Tensor], old: list[Tensor], new: list[Tensor]) -> None:
    (x_update, x_reset, x_new), (state,) = inputs, old

    def reset(x: Term, h: Term, value: Term) -> Term:
        return cell.gate(0, x + h) * value

    def blend(kept: Term, x_z: Term, h_z: Term, x_n: Term, h_n: Term) -> Term:
        update = cell.gate(0, x_z + h_z)
        return (1 - update) * cell.gate(1, x_n + h_n) + update * kept

    if cell.call.get("linear_before_reset"):
        h_update, h_reset, h_new = cell.recur(state, range(3))
        h_new = cell.trace.map(reset, x_reset, h_reset, h_new)
    else:
        h_update, h_reset = cell.recur(state, range(2))
        (h_new,) = cell.recur(cell.trace.map(reset, x_reset, h_reset, state), range(2, 3))
    cell.update(new[0], blend, state, x_update, h_update, x_new, h_new)


def _lstm_step(cell: _Cell, inputs: list[Tensor], old: list[Tensor], new: list[Tensor]) -> None:
    entry, exit_, forget, candidate = zip(inputs, cell.recur(old[0], range(4)))
    peepholes = cell.split(cell.peepholes) if cell.peepholes else []

    def gate(total: Term, memory: Term, peephole: Sequence[Term]) -> Term:
        return cell.gate(0, total + peephole[0] * memory if peephole else total)

    def remember(c: Term, x_i: Term, h_i: Term, x_f: Term, h_f: Term, x_c: Term, h_c: Term, *p: Term) -> Term:
        admitted = gate(x_i + h_i, c, p[:1])
        kept = 1 - admitted if cell.call["input_forget"] else gate(x_f + h_f, c, p[1:])
        return kept * c + admitted * cell.gate(1, x_c + h_c)

    def reveal(_: Term, c: Term, x_o: Term, h_o: Term, *p: Term) -> Term:
        # As in ONNX Runtime, clip does not apply to the memory itself.
        return gate(x_o + h_o, c, p) * cell.activations[2](c)

    cell.update(new[1], remember, old[1], *entry, *forget, *candidate, *peepholes[::2])
    cell.update(new[0], reveal, old[0], new[1], *exit_, *peepholes[1:2])


# The step, the number of gates and of states, and the default activations.
_KINDS = {
    "RNN": (_rnn_step, 1, 1, ("Tanh",)),
    "GRU": (_gru_step, 3, 1, ("Sigmoid", "Tanh")),
    "LSTM": (_lstm_step, 4, 2, ("Sigmoid", "Tanh", "Tanh")),
}


def _operand(trace: Trace, name: str, tensor: Tensor | None, shape: Shape, dtype: np.dtype) -> Tensor:
    """An input in the type that the layer computes in. One that is left out is zero."""
    if tensor is None or (not tensor.size and tensor.rank != len(shape)):
        return Tensor.constant(np.zeros(Tensor.empty(shape, dtype).shape, dtype))
    require(tensor.shape == shape, f"{name} must have shape {list(shape)}")
    return tensor if tensor.dtype == dtype else converted(trace, tensor, dtype)


def _lengths(trace: Trace, lengths: Tensor | None, steps: int, batch: int) -> Tensor | None:
    """As [batch, 1], or None if every sequence is known to be whole."""
    require(lengths is None or lengths.shape == (batch,), f"sequence_lens must have shape [{batch}]")
    if lengths is None or (lengths.is_constant and set(integers(lengths)) <= {steps}):
        return None
    return checked_lengths(trace, lengths, steps).unsqueeze(1)


def _result(trace: Trace, y: Tensor, dtype: np.dtype, steps: Tensor, lengths: Tensor | None) -> Tensor:
    """y as `dtype`, with zeros where the sequence had ended by `steps`."""
    if lengths is None:
        return y if y.dtype == dtype else trace.copy(y, Tensor.empty(y.shape, dtype))
    return trace.map(lambda h, t, n: where(t < n, h, 0).cast(dtype), y, steps, lengths, dtype=dtype)


@operator(*_KINDS, since=7, needs=(primitives.MatMul, primitives.Gather))
def recurrent(
    trace: Trace,
    call: Call,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
) -> list[Tensor]:
    step, gates, state_count, defaults = _KINDS[call.op_type]
    direction = call.choice("direction", "forward", "reverse", "bidirectional")
    require(x.rank == w.rank == r.rank == 3, "X, W and R must have three axes")
    directions, hidden = 1 + (direction == "bidirectional"), call.get("hidden_size", r.shape[2])
    require(hidden >= 1, "hidden_size must be positive")
    require(call.get("clip", 1) > 0, "clip must be positive")
    is_batch_first, dtype, wide = call.choice("layout", 0, 1), x.dtype, dtypes.computed_as(x.dtype)
    swap = (1, 0, 2) if is_batch_first else (0, 1, 2)
    x = _operand(trace, "X", x, x.shape, wide).permute(swap)
    (steps, batch, features), width = x.shape, gates * hidden
    w = _operand(trace, "W", w, (directions, width, features), wide)
    r = _operand(trace, "R", r, (directions, width, hidden), wide)
    bias = _operand(trace, "B", bias, (directions, 2 * width), wide)
    peepholes = peepholes and _operand(trace, "P", peepholes, (directions, 3 * hidden), wide)
    state_shape = (directions, batch, hidden)
    initial = [
        _operand(trace, name, given, tuple(state_shape[axis] for axis in swap), wide).permute(swap)
        for name, given in (("initial_h", initial_h), ("initial_c", initial_c))[:state_count]
    ]
    lengths, clock = _lengths(trace, lengths, steps, batch), counting(max(steps, 1), trailing_axes=3)

    history = Tensor.empty((steps, *state_shape), wide)
    final = [Tensor.empty(state_shape, wide) for _ in initial]
    rows = trace.reshape(x, (steps * batch, features))
    for side, activations in enumerate(_activations(call, defaults, directions)):
        input_bias, state_bias = (bias.select(0, side).slice(0, first, width) for first in (0, width))
        cell = _Cell(
            trace, call, activations, r.select(0, side), state_bias, peepholes and peepholes.select(0, side)
        )
        projected = trace.reshape(_linear(trace, rows, w.select(0, side), input_bias), (steps, batch, width))
        states = [state.select(0, side) for state in initial]
        for time in range(steps)[:: -1 if side or direction == "reverse" else 1]:
            cell.progress = (clock.view((), (), time), lengths) if lengths else ()
            new = [history.select(0, time).select(0, side)]
            new += [Tensor.empty((batch, hidden), wide) for _ in states[1:]]
            step(cell, cell.split(projected.select(0, time)), states, new)
            states = new
        for output, state in enumerate(states, 1):
            if call.wants(output):
                target = final[output - 1].select(0, side)
                trace.copy(state, target) if steps else trace.fill(target)

    # A sequence of length 0 ends in a state of zeros, as in ONNX Runtime.
    y = _result(trace, history, dtype, clock.slice(0, 0, steps), lengths) if call.wants(0) else history
    final = [
        _result(trace, state, dtype, clock.select(0, 0), lengths) if call.wants(output) else state
        for output, state in enumerate(final, 1)
    ]
    return [y.permute((2, 0, 1, 3)) if is_batch_first else y, *(state.permute(swap) for state in final)]
