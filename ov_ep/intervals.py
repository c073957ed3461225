"""Bounds on each operator's results, from bounds on its operands. They prove where no guard is needed."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ov_ep import capability
from ov_ep.geometry import Site
from ov_ep.ranges import MAX_FLOAT
from tercet.graph.nodes import dtype_of

# The least number that float32 rounds to infinity.
_OVERFLOW = 2.0**128 - 2.0**103
_LEAST_NORMAL = 2.0**-126
_GAIN = "ov_ep.gain"


class Interval(NamedTuple):
    """An infinite bound may be reached. NaN for bounds means that the value may be anything, NaN included."""

    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(abs(self.low), abs(self.high))

    @property
    def is_finite(self) -> bool:
        return self.magnitude <= MAX_FLOAT

    @property
    def may_be_nan(self) -> bool:
        return math.isnan(self.low)


ANYTHING = Interval(math.nan, math.nan)
UNIT = Interval(0, 1)


def spanning(*points: float) -> Interval:
    if any(map(math.isnan, points)):
        return ANYTHING
    rounded = [math.copysign(min(abs(p), MAX_FLOAT) if abs(p) < _OVERFLOW else math.inf, p) for p in points]
    return Interval(min(rounded), max(rounded))


def around_zero(magnitude: float) -> Interval:
    return Interval(-magnitude, magnitude) if magnitude <= MAX_FLOAT else ANYTHING


def _hull(*parts: Interval) -> Interval:
    return spanning(*(bound for part in parts for bound in part))


def _add(*parts: Interval) -> Interval:
    return functools.reduce(lambda a, b: spanning(*(x + y for x in a for y in b)), parts)


def _negate(x: Interval) -> Interval:
    return Interval(-x.high, -x.low)


def _multiply(a: Interval, b: Interval) -> Interval:
    if any(x.low <= 0 <= x.high and not y.is_finite for x, y in ((a, b), (b, a))):
        return ANYTHING
    return spanning(*(x * y for x in a for y in b))


def _absolute(x: Interval) -> Interval:
    return spanning(max(x.low, -x.high, 0), x.magnitude)


def _reciprocal(x: Interval) -> Interval:
    return spanning(1 / x.low, 1 / x.high) if _absolute(x).low >= _LEAST_NORMAL else ANYTHING


def _monotonic(function: Callable[[float], float], x: Interval) -> Interval:
    try:
        return spanning(*map(function, x))
    except (ValueError, OverflowError, ZeroDivisionError):
        return ANYTHING


def _power(x: Interval, exponent: Interval) -> Interval:
    if exponent.low == exponent.high and exponent.low > 0 and (x.low >= 0 or exponent.low % 1 == 0):
        return _monotonic(lambda base: math.pow(base, exponent.low), x if exponent.low % 2 else _absolute(x))
    if x.low >= _LEAST_NORMAL:
        return _monotonic(math.exp, _multiply(_monotonic(math.log, x), exponent))
    return ANYTHING


def _sum_of(count: float, x: Interval) -> Interval:
    """Twice the exact bound leaves room for rounding."""
    return _hull(x, _multiply(x, Interval(2 * count, 2 * count)))


def _reduced(site: Site) -> int:
    """How many elements go into each result."""
    return math.prod(site.shape(0)) // math.prod(site.shape_of(site.node.outputs[0]))


def _mean_of(count: int, x: Interval) -> Interval:
    return x if _sum_of(count, x).is_finite else ANYTHING


def _producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types else None


def _normalised(site: Site, x: ir.Value | None, root: ir.Value | None) -> Interval | None:
    """For x / sqrt(mean(x²) + epsilon), which is how exporters spell a layer norm out."""
    sqrt = _producer(root, "Sqrt")
    add = sqrt and _producer(sqrt.inputs[0], "Add")
    mean = add and _producer(add.inputs[0], "ReduceMean")
    square = mean and _producer(mean.inputs[0], "Pow", "Mul")
    if add is None or mean is None or square is None or square.inputs[0] is not x:
        return None
    epsilon, exponent = Site(add).array(1), Site(square).array(1)
    is_square = square.inputs[1] is x if square.op_type == "Mul" else np.all(exponent == 2)
    if not (is_square and Site(mean).get("keepdims") and epsilon is not None and np.all(epsilon > 0)):
        return None
    return around_zero(2 * math.sqrt(math.prod(site.shape_of(x))))


def _divide(site: Site, a: Interval, b: Interval) -> Interval:
    quotient = _multiply(a, _reciprocal(b))
    return (quotient.is_finite and _normalised(site, *site.node.inputs)) or quotient


def _product(site: Site, a: Interval, b: Interval) -> Interval:
    first, second = site.node.inputs
    product = _multiply(_absolute(a), _absolute(b)) if first is second else _multiply(a, b)
    if product.is_finite and (inverse := _producer(second, "Reciprocal", "Div")):
        is_reciprocal = inverse.op_type == "Reciprocal" or np.all(Site(inverse).array(0) == 1)
        return (is_reciprocal and _normalised(site, first, inverse.inputs[-1])) or product
    return product


def _convolution(site: Site, x: Interval, w: Interval, bias: Interval = UNIT) -> Interval:
    weights, array = site.input(1), site.array(1)
    assert weights is not None
    gain = math.prod(site.shape(1)) * w.magnitude
    # The largest sum of one filter's magnitudes is far tighter, and a deep network needs fewer guards for it.
    if site.node.op_type == "Conv" and weights.const_value is not None:
        if _GAIN not in weights.meta:
            weights.meta[_GAIN] = float(np.abs(array).reshape(len(array), -1).sum(1, np.float64).max())
        gain = weights.meta[_GAIN]
    return around_zero(2 * gain * x.magnitude + bias.magnitude)


def _matrix_product(site: Site, a: Interval, b: Interval, addend: Interval = UNIT) -> Interval:
    depth = site.shape(0)[0 if site.get("transA") else -1]
    alpha, beta = (max(abs(site.get(name, 1)), 1) for name in ("alpha", "beta"))
    return around_zero(2 * alpha * depth * a.magnitude * b.magnitude + beta * addend.magnitude)


def _batch_norm(site: Site, x: Interval, scale: Interval, bias: Interval, *statistics: Interval) -> Interval:
    mean, variance = statistics
    deviation = _monotonic(lambda v: math.sqrt(v + site.get("epsilon")), variance)
    return _add(_multiply(_add(x, _negate(mean)), _multiply(scale, _reciprocal(deviation))), bias)


def _layer_norm(site: Site, x: Interval, scale: Interval, bias: Interval = UNIT) -> Interval:
    count = math.prod(site.shape(0)[site.get("axis", 2) :])
    if site.get("epsilon") < _LEAST_NORMAL or not around_zero(8 * count * x.magnitude**2).is_finite:
        return ANYTHING
    return around_zero(2 * math.sqrt(count) * scale.magnitude + bias.magnitude)


def _recurrence(site: Site, *operands: Interval) -> Interval:
    """A hidden state stays within 1 or where it began, and a cell grows by at most 1 in a step."""
    largest, steps = max(_hull(*operands).magnitude, 1), site.shape(0)[0]
    gates = around_zero(4 * (site.shape(1)[-1] + site.shape(2)[-1]) * largest**2)
    return around_zero(largest + steps) if gates.is_finite else ANYTHING


def _scatter(site: Site, x: Interval, _: Interval, updates: Interval) -> Interval:
    if site.get("reduction") == "add":
        return _hull(x, _add(x, _sum_of(math.prod(site.shape(2)), updates)))
    return ANYTHING if site.get("reduction") == "mul" else _hull(x, updates)


def _clip(site: Site, x: Interval, *bounds: Interval) -> Interval:
    given = iter(bounds)
    low, high = (
        Interval(site.get(name, default), site.get(name, default)) if site.input(i) is None else next(given)
        for i, name, default in ((1, "min", -math.inf), (2, "max", math.inf))
    )
    return spanning(*(min(max(value, least), most) for value, least, most in zip(x, low, high)))


def _rectifier(site: Site, x: Interval, slope: Interval = UNIT) -> Interval:
    """Activations that are at most a line, whose steepness and offset come from their attributes."""
    factors = (max(abs(site.get(name, 1)), 1) for name in ("alpha", "gamma", "bias"))
    return around_zero(math.prod(factors) * max(slope.magnitude, 1) * (x.magnitude + 1))


def _range(site: Site) -> Interval:
    return spanning(*(site.array(position).item() for position in (0, 1)))


def _fill(site: Site) -> Interval:
    return spanning(*np.ravel(site.get("value", 0)).astype(float))


def _padded(site: Site, *operands: Interval) -> Interval:
    return _hull(*operands, spanning(0, site.get("value", 0)))


_MONOTONIC = "Sqrt Exp Expm1 Log Log1p Asin Acos Atan Sinh Asinh Acosh Atanh"

# A rule takes the site and an interval for each operand.
_RULES: dict[str, Any] = {
    f"{capability.VIEWS} {capability.GATHERS} Slice Split Tile DepthToSpace SpaceToDepth": lambda _, x, *i: x,
    "MaxPool GlobalMaxPool ReduceMax ReduceMin TopK": lambda _, x: x,
    "Cast": lambda site, x: x if dtype_of(site.node.outputs[0]).kind == "f" else _hull(x, UNIT),
    "Concat": lambda _, *parts: _hull(*parts),
    "Where": lambda _, condition, a, b: _hull(a, b),
    "Pad": _padded,
    "Trilu": lambda site, x, *k: _padded(site, x),
    "ConstantOfShape": _fill,
    "Range": _range,
    "Add Sum": lambda _, *parts: _add(*parts),
    "Mean": lambda _, *parts: _hull(_add(*parts), *parts, UNIT),
    "Sub": lambda _, a, b: _add(a, _negate(b)),
    "Neg": lambda _, x: _negate(x),
    "Abs": lambda _, x: _absolute(x),
    "Mul": _product,
    "Div": _divide,
    "Reciprocal": lambda _, x: _reciprocal(x),
    "Pow": lambda _, x, exponent: _power(x, exponent),
    "Max": lambda _, *parts: spanning(*map(max, zip(*parts))),
    "Min": lambda _, *parts: spanning(*map(min, zip(*parts))),
    "Clip": _clip,
    "Relu": lambda _, x: spanning(max(x.low, 0), max(x.high, 0)),
    "Floor Ceil Round": lambda _, x: _add(x, around_zero(1)),
    _MONOTONIC: lambda site, x: _monotonic(getattr(math, site.node.op_type.lower()), x),
    "Cosh": lambda _, x: _monotonic(math.cosh, _absolute(x)),
    "Sin Cos Tanh Erf Sign Softsign": lambda _, x: around_zero(1),
    "Sigmoid HardSigmoid Softmax": lambda _, x: UNIT,
    "LogSoftmax ReduceLogSumExp": lambda site, x: around_zero(2 * x.magnitude + 64),
    "LeakyRelu PRelu HardSwish ThresholdedRelu Elu Selu Celu Softplus Mish Swish Gelu Shrink": _rectifier,
    "Conv ConvTranspose": _convolution,
    "MatMul Gemm": _matrix_product,
    "BatchNormalization": _batch_norm,
    "LayerNormalization RMSNormalization InstanceNormalization": _layer_norm,
    capability.RECURRENT: _recurrence,
    capability.SCATTERS: _scatter,
    "ReduceMean GlobalAveragePool": lambda site, x: _mean_of(_reduced(site), x),
    "AveragePool": lambda site, x: _mean_of(math.prod(site.get("kernel_shape")), _padded(site, x)),
    f"{capability.SAMPLERS} Resize": lambda site, x, *where: _mean_of(1 << 12, _padded(site, x)),
    "ReduceSum": lambda site, x: _sum_of(_reduced(site), x),
    "CumSum": lambda site, x: _padded(site, _sum_of(site.shape(0)[site.array(1).item()], x)),
    "ReduceL1": lambda site, x: _sum_of(_reduced(site), _absolute(x)),
    "ReduceSumSquare": lambda site, x: _sum_of(_reduced(site), _power(x, spanning(2))),
    "ReduceL2": lambda site, x: _monotonic(math.sqrt, _sum_of(_reduced(site), _power(x, spanning(2)))),
}
_RULE_OF = {name: rule for names, rule in _RULES.items() for name in names.split()}


def result_of(site: Site, *operands: Interval) -> Interval:
    """Of the node's outputs that are neither booleans nor positions. An operator without a rule gets a guard."""
    rule = _RULE_OF.get(site.node.op_type)
    return rule(site, *operands) if rule else ANYTHING
