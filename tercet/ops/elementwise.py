"""Operators that compute each element of the result from the matching elements of their inputs."""

import functools
import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from tercet import dtypes
from tercet.errors import require
from tercet.formula import Term, apply, maximum, minimum, where
from tercet.graph.nodes import attributes_of, constant_of, dtype_of, is_used
from tercet.ops.definition import Call, LayoutRole, operator
from tercet.ops.trace import Trace
from tercet.tensor import Tensor


def only_types(allowed: tuple[np.dtype, ...], operands: int | None = None) -> Callable[[ir.Node], str | None]:
    """Refuses a node unless its first output and its first `operands` inputs (or all) have these types."""

    def refuses(node: ir.Node) -> str | None:
        inputs = [v for v in node.inputs[:operands] if v]
        other = [t for t in map(dtype_of, (*inputs, node.outputs[0])) if t not in allowed]
        return f"{node.op_type} on {dtypes.name_of(other[0])} is not supported" if other else None

    return refuses


_TRAITS = {"layout_role": LayoutRole.FOLLOWS, "refuses": only_types(dtypes.ARITHMETIC)}


def elementwise(
    op_type: str, function: Callable[..., Term], since: int = 6, floats_only: bool = False
) -> None:
    """`function` takes a term for each input, and the attributes by name."""
    refuses = only_types(dtypes.FLOATS if floats_only else dtypes.ARITHMETIC)

    @operator(op_type, since=since, layout_role=LayoutRole.FOLLOWS, refuses=refuses)
    def lower(trace: Trace, call: Call, *operands: Tensor) -> Tensor:
        attributes = {name: value for name, value in call.attributes.items() if not name.startswith("_")}
        return trace.map(functools.partial(function, **attributes), *operands, dtype=call.output_types[0])


def _clamp(x: Term, low: Term | float, high: Term | float) -> Term:
    return minimum(maximum(x, low), high)


def _sigmoid(x: Term) -> Term:
    return 1 / (1 + apply("exp", -x))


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
elementwise("Abs", lambda x: apply("abs", x))
elementwise("Sqrt", lambda x: apply("sqrt", x))
elementwise("Exp", lambda x: apply("exp", x))
elementwise("Log", lambda x: apply("log", x))
elementwise("Tanh", lambda x: apply("tanh", x))
elementwise("Erf", lambda x: apply("erf", x), floats_only=True)
elementwise("Floor", lambda x: apply("floor", x))
elementwise("Ceil", lambda x: apply("ceil", x))
elementwise("Round", lambda x: apply("rint", x))
elementwise(
    "Pow", lambda x, y: apply("pow", x, y.cast(dtypes.computed_as(x.dtype))), since=7, floats_only=True
)
elementwise("Equal", lambda a, b: apply("equal", a, b), since=7)
elementwise("Less", lambda a, b: a < b, since=7)
elementwise("LessOrEqual", lambda a, b: a <= b)
elementwise("Greater", lambda a, b: b < a, since=7)
elementwise("GreaterOrEqual", lambda a, b: b <= a)
elementwise("And", lambda a, b: apply("and", a, b), since=7)
elementwise("Or", lambda a, b: apply("or", a, b), since=7)
elementwise("Xor", lambda a, b: apply("xor", a, b), since=7)
elementwise("Not", lambda x: apply("xor", x, 1), since=1)
elementwise("Where", where)

_COMBINE = {"Sum": Term.__add__, "Max": maximum, "Min": minimum}


@operator(*_COMBINE, since=6, **_TRAITS)
def variadic(trace: Trace, call: Call, *operands: Tensor) -> Tensor:
    return functools.reduce(lambda a, b: trace.map(_COMBINE[call.op_type], a, b), operands)


@operator("Cast", since=6, **_TRAITS)
def cast(trace: Trace, call: Call, x: Tensor) -> Tensor:
    dtype = call.output_types[0]
    return x if x.dtype == dtype else trace.map(lambda term: term.cast(dtype), x, dtype=dtype)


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
    flag = node.inputs[2] if node.op_type == "Dropout" and len(node.inputs) > 2 else None
    is_off = flag is None or ((value := constant_of(flag)) is not None and not value.any())
    if not is_off or attributes_of(node).get("training_mode") or any(map(is_used, node.outputs[1:])):
        return "training mode and its outputs are not supported"
    return None


@operator("Dropout", since=7, layout_role=LayoutRole.FOLLOWS, refuses=_refuses_training)
def dropout(trace: Trace, call: Call, x: Tensor, *_: Tensor | None) -> Tensor:
    return x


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
