"""Operators that compute each element of the result from the matching elements of their inputs."""

import functools
import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from tercet import dtypes
from tercet.errors import require
from tercet.formula import Term, apply, equal, maximum, minimum, where
from tercet.graph.nodes import attributes_of, dtype_of, is_used
from tercet.ops.definition import Call, LayoutRole, operator
from tercet.ops.trace import Trace, broadcast_shape
from tercet.tensor import Tensor


def only_types(allowed: tuple[np.dtype, ...], operands: int | None = None) -> Callable[[ir.Node], str | None]:
    """Refuses a node unless its first output and its first `operands` inputs (or all) have these types."""

    def refuses(node: ir.Node) -> str | None:
        inputs = [v for v in node.inputs[:operands] if v]
        other = [t for t in map(dtype_of, (*inputs, node.outputs[0])) if t not in allowed]
        return f"{node.op_type} on {dtypes.name_of(other[0])} is not supported" if other else None

    return refuses


_TRAITS = {"layout_role": LayoutRole.FOLLOWS, "refuses": only_types(dtypes.ARITHMETIC)}
# By operator, for those that name one as their activation.
FUNCTIONS: dict[str, Callable[..., Term]] = {}


def elementwise(op_type: str, function: Callable[..., Term], since: int = 6) -> None:
    """`function` takes a term for each input, and the attributes by name."""
    FUNCTIONS[op_type] = function

    @operator(op_type, since=since, **_TRAITS)
    def lower(trace: Trace, call: Call, *operands: Tensor) -> Tensor:
        attributes = {name: value for name, value in call.attributes.items() if not name.startswith("_")}
        return trace.map(functools.partial(function, **attributes), *operands, dtype=call.output_types[0])


def _clamp(x: Term, low: Term | float, high: Term | float) -> Term:
    return minimum(maximum(x, low), high)


def _sigmoid(x: Term) -> Term:
    return 1 / (1 + apply("exp", -x))


def _softplus(x: Term) -> Term:
    return maximum(x, 0) + apply("log1p", apply("exp", -abs(x)))


def _gelu(x: Term, approximate: str) -> Term:
    require(approximate in ("none", "tanh"), f"approximate is {approximate!r}; it can be none, tanh")
    if approximate == "none":
        return x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))
    # (1 + tanh(u)) / 2 is sigmoid(2 * u), which is cheaper and does not cancel.
    return x * _sigmoid(x * (1 + x * x * 0.044715) * math.sqrt(8 / math.pi))


def _shrink(x: Term, lambd: float, bias: float) -> Term:
    real = x if x.dtype in dtypes.FLOATS else x.cast(dtypes.FLOAT64)
    return where(real < -lambd, real + bias, where(real > lambd, real - bias, 0)).cast(x.dtype)


def _erf(x: Term) -> Term:
    return apply("erf", x) if x.dtype in dtypes.FLOATS else apply("erf", x.cast(dtypes.FLOAT64)).cast(x.dtype)


def _mod(a: Term, b: Term, fmod: int) -> Term:
    require(fmod in (0, 1), f"fmod is {fmod}; it can be 0, 1")
    if fmod or a.dtype not in dtypes.FLOATS:
        return apply("fmod" if fmod else "mod", a, b)
    rest = apply("fmod", a, b)
    return where(equal(rest, 0), apply("copysign", 0, b), where((rest < 0) ^ (b < 0), rest + b, rest))


def _shift(x: Term, count: Term, direction: str) -> Term:
    require(direction in ("LEFT", "RIGHT"), f"direction is {direction!r}; it can be LEFT, RIGHT")
    return x << count if direction == "LEFT" else x >> count


_IN_C_LIBRARY = (
    "Abs", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Floor", "Ceil",
    "Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh",
)  # fmt: skip
for _name in _IN_C_LIBRARY:
    elementwise(_name, functools.partial(apply, _name.lower()))

elementwise("Add", lambda a, b: a + b, since=7)
elementwise("Sub", lambda a, b: a - b, since=7)
elementwise("Mul", lambda a, b: a * b, since=7)
elementwise("Div", lambda a, b: a / b, since=7)
elementwise("Neg", lambda x: -x)
elementwise("Reciprocal", lambda x: 1 / x)
elementwise("Relu", lambda x: maximum(x, 0))
elementwise("LeakyRelu", lambda x, alpha: where(x < 0, x * alpha, x))
elementwise("PRelu", lambda x, slope: where(x < 0, x * slope, x), since=7)
elementwise("Sigmoid", _sigmoid)
elementwise("HardSigmoid", lambda x, alpha, beta: _clamp(x * alpha + beta, 0, 1))
elementwise("HardSwish", lambda x: x * _clamp(x * (1 / 6) + 0.5, 0, 1))
elementwise("ThresholdedRelu", lambda x, alpha: where(x > alpha, x, 0))
elementwise("Elu", lambda x, alpha: where(x < 0, apply("expm1", x) * alpha, x))
elementwise("Selu", lambda x, alpha, gamma: where(x < 0, apply("expm1", x) * alpha, x) * gamma)
elementwise("Celu", lambda x, alpha: where(x < 0, apply("expm1", x / alpha) * alpha, x))
elementwise("Softplus", _softplus, since=1)
elementwise("Softsign", lambda x: x / (1 + abs(x)), since=1)
elementwise("Mish", lambda x: x * apply("tanh", _softplus(x)))
elementwise("Swish", lambda x, alpha: x * _sigmoid(x * alpha))
elementwise("Gelu", _gelu)
elementwise("Shrink", _shrink)
elementwise("Erf", _erf)
elementwise("Mod", _mod)
elementwise("Sign", lambda x: where(x > 0, 1, where(x < 0, -1, x)))
elementwise("Round", lambda x: apply("rint", x))
elementwise("Equal", equal, since=7)
elementwise("Less", lambda a, b: a < b, since=7)
elementwise("LessOrEqual", lambda a, b: a <= b)
elementwise("Greater", lambda a, b: b < a, since=7)
elementwise("GreaterOrEqual", lambda a, b: b <= a)
elementwise("And", lambda a, b: a & b, since=7)
elementwise("Or", lambda a, b: a | b, since=7)
elementwise("Xor", lambda a, b: a ^ b, since=7)
elementwise("Not", lambda x: ~x, since=1)
elementwise("BitwiseAnd", lambda a, b: a & b)
elementwise("BitwiseOr", lambda a, b: a | b)
elementwise("BitwiseXor", lambda a, b: a ^ b)
elementwise("BitwiseNot", lambda x: ~x)
elementwise("BitShift", _shift)

_COMBINE = {"Sum": Term.__add__, "Max": maximum, "Min": minimum}


@operator(*_COMBINE, since=6, **_TRAITS)
def variadic(trace: Trace, call: Call, *operands: Tensor) -> Tensor:
    return functools.reduce(lambda a, b: trace.map(_COMBINE[call.op_type], a, b), operands)


@operator("Mean", since=6, **_TRAITS)
def mean(trace: Trace, call: Call, first: Tensor, *rest: Tensor) -> Tensor:
    total, wide = first, dtypes.computed_as(first.dtype)
    for operand in rest:
        total = trace.map(Term.__add__, total, operand, dtype=wide)
    return trace.map(lambda term: term / (1 + len(rest)), total, dtype=first.dtype)


@operator("Where", layout_role=LayoutRole.FOLLOWS)
def select(trace: Trace, call: Call, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype in dtypes.ARITHMETIC:
        return trace.map(where, condition, a, b, dtype=a.dtype)
    y = Tensor.empty(broadcast_shape(condition.shape, a.shape, b.shape), a.dtype)
    condition = condition.unsqueeze(condition.rank) if y.as_bits().rank > y.rank else condition
    trace.map_into(y.as_bits(), where, condition, a.as_bits(), b.as_bits())
    return y


@operator("Clip", since=6, **_TRAITS)
def clip(
    trace: Trace, call: Call, x: Tensor, low: Tensor | None = None, high: Tensor | None = None
) -> Tensor:
    if call.version < 11:
        return trace.map(lambda term: _clamp(term, call["min"], call["max"]), x)
    for bound, combine in ((low, maximum), (high, minimum)):
        if bound is not None:
            require(bound.size == 1, "min and max must be scalars")
            x = trace.map(combine, x, bound.view((), ()))
    return x


def _refuses_training(node: ir.Node) -> str | None:
    if attributes_of(node).get("training_mode") or any(map(is_used, node.outputs[1:])):
        return "training mode and its outputs are not supported"
    return None


@operator("BatchNormalization", since=7, layout_role=LayoutRole.FOLLOWS, refuses=_refuses_training)
def batch_normalization(trace: Trace, call: Call, x: Tensor, *statistics: Tensor) -> Tensor:
    require(x.rank >= 1, "the input needs a batch axis")
    shape = (x.shape[1:2] or (1,)) if call.get("spatial", 1) else x.shape[1:]
    require(all(t.size == math.prod(shape) for t in statistics), f"the statistics need shape {list(shape)}")
    padded = shape + (1,) * (x.rank - 1 - len(shape))
    scale, bias, mean, variance = (trace.reshape(tensor, padded) for tensor in statistics)
    wide = dtypes.computed_as(x.dtype)
    with trace.on_host(scale.is_constant and variance.is_constant):
        factor = trace.map(
            lambda s, v: s.cast(wide) / apply("sqrt", v.cast(wide) + call["epsilon"]),
            scale,
            variance,
            dtype=wide,
        )
    return trace.map(lambda t, m, f, b: (t - m.cast(wide)) * f + b.cast(wide), x, mean, factor, bias)
