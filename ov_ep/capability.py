"""Which nodes OpenVINO is given.

Its own `query_model` also claims the nodes that it gets wrong, so this is an allow-list. A node needs a
`Claim` for its operator's version, and must meet every `Need` that names its operator.
"""

import math
from dataclasses import dataclass

import onnx_ir as ir

from ov_ep import conditions as c
from ov_ep.ranges import MAX_EXACT_INTEGER
from ov_ep.runtime import Release
from tercet.dtypes import BOOL, FLOAT32, INT32, INT64
from tercet.graph.nodes import schema_of


@dataclass(frozen=True)
class Claim:
    operators: str
    # The first and last opset in which a version of the operator may have appeared.
    first: int
    last: int


@dataclass(frozen=True)
class Need:
    operators: str
    holds: c.Condition
    # What `explain()` prints where it does not hold.
    reason: str
    # The first OpenVINO release that does not need this row.
    fixed_in: Release | None = None
    devices: tuple[str, ...] = ("CPU", "GPU", "NPU")

    def applies(self, op_type: str, release: Release, device: str) -> bool:
        is_named = self.operators == ANY or op_type in self.operators.split()
        return is_named and device in self.devices and (self.fixed_in is None or release < self.fixed_in)


ANY = "*"
ARITHMETIC = "Add Sub Mul Div Neg Abs Sum Max Min"
FUNCTIONS = "Reciprocal Sqrt Exp Log Tanh Erf Floor Ceil Round Pow"
ACTIVATIONS = "Relu LeakyRelu PRelu Sigmoid HardSigmoid HardSwish Clip"
LOGIC = "Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor Not"
VIEWS = "Identity Dropout Reshape Flatten Squeeze Unsqueeze Transpose Expand Slice Split"
COPIES = "Concat Tile Gather Pad Where"
SHAPES = "Shape Size ConstantOfShape"
PRODUCTS = "Conv MatMul Gemm BatchNormalization"
POOLS = "MaxPool AveragePool"
REDUCTIONS = "GlobalMaxPool GlobalAveragePool ReduceMean ReduceMax"
SCATTERS = "ScatterElements ScatterND"
SAMPLERS = "GridSample RoiAlign"

_floats = c.input_kind(0, "f")
_explicit_pads = c.attribute("auto_pad", "NOTSET", "VALID")
_undilated = c.attribute_within("dilations", 1, 1)
_unpadded = c.attribute_within("pads", 0, 0)
_rounds_down = c.attribute("ceil_mode", 0)

# fmt: off
TABLE: tuple[Claim | Need, ...] = (
    Claim(f"{ARITHMETIC} {FUNCTIONS} {ACTIVATIONS} {LOGIC} Cast", 1, 29),
    Claim(f"{VIEWS} {COPIES} {SHAPES}", 1, 29),
    Claim(f"{PRODUCTS} {POOLS} {REDUCTIONS}", 1, 29),
    Claim(SCATTERS, 11, 29),
    Claim(SAMPLERS, 16, 29),

    # Types and values
    Need(ANY, c.typed(FLOAT32, INT32, INT64, BOOL),
         "only float32, int32, int64 and bool keep their own range and rounding"),
    Need(ANY, c.nothing_empty, "empty tensors can crash it"),
    Need(ANY, c.ranks_at_most(6), "tensors of more than 6 axes are not checked"),
    Need(ANY, c.finite_constants, "it can lose a constant NaN or infinity"),
    Need(ANY, c.exact_constants, "integers above 2**24 are not exact"),
    Need(f"{FUNCTIONS} {ACTIVATIONS} {PRODUCTS} {SCATTERS} {SAMPLERS}", _floats,
         "it computes this on integers in float32"),
    Need(ARITHMETIC, c.either(_floats, c.from_shapes),
         "integer arithmetic can leave its exact range, unless it is on shapes"),

    # Elementwise
    Need("Div", c.either(_floats, c.divides_extents),
         "integer division is only safe for an extent over a positive constant"),
    Need("Pow", c.input_kind(1, "f"), "an integer exponent is not checked"),
    Need("Cast", c.either(c.input_kind(0, "ib"), c.output_kind("f")),
         "a float can become an integer outside its exact range"),
    Need("PRelu", c.either(c.rank(1, 0, 0), c.rank(1, 2, 6), c.rank(0, 1, 2)),
         "it may take a slope of one axis for the channels, not the last axis"),
    Need("Clip", c.either(c.rank(1, 0, 0), c.rank(0, 1, 6)), "it broadcasts a scalar to the shape of min"),
    Need("Clip", c.either(c.rank(2, 0, 0), c.rank(0, 1, 6)), "it broadcasts a scalar to the shape of max"),
    Need("Dropout", c.constant(1), "it drops an input that it does not read"),

    # Movement
    Need("Tile", c.constant(1), "it is wrong with repeats given at run time"),
    Need("Pad", c.constant_within(1, 0), "pads that are negative, or may be, can crash it"),
    Need("Pad", c.attribute_within("pads", 0, math.inf), "negative pads can crash it"),
    Need("Pad", c.attribute("mode", "constant", "edge"), "it cannot wrap, or reflect more than once"),
    Need("Pad", c.constant(2), "it can ignore a fill value given at run time"),
    Need("Pad", c.constant(3), "it needs constant axes"),
    Need("Squeeze Unsqueeze ReduceMean ReduceMax", c.constant(1), "it needs constant axes"),
    Need("Squeeze", c.names_axes, "without axes it cannot tell the rank of the result"),
    Need("Slice", c.constant(3), "it needs constant axes"),
    Need("Slice", c.constant_within(4, -MAX_EXACT_INTEGER, MAX_EXACT_INTEGER),
         "it needs small constant steps"),
    Need("Slice", c.either(_floats, c.computed(0)), "it does not keep large integer constants exact"),
    Need("Split", c.either(c.attribute("num_outputs", None), c.equal_parts),
         "it fails where num_outputs may give unequal parts"),
    Need("Split", c.constant(1), "it needs constant sizes"),

    # Products
    Need("Conv", c.constant(1, 2), "weights given at run time are not checked"),
    Need("Gemm", c.either(c.constant(1), c.left_out(2)), "it can fail to add C where B is given at run time"),
    Need("Gemm", c.rank(0, 2, 2), "only a matrix is checked for A"),
    Need("BatchNormalization", c.attribute("spatial", 1), "it has no statistics for each position"),
    Need("BatchNormalization", c.rank(0, 2, 6), "it needs a channel axis"),

    # Windows
    Need(f"Conv {POOLS} GlobalMaxPool GlobalAveragePool", c.rank(0, 3, 5), "it needs 1 to 3 spatial axes"),
    Need(f"Conv {POOLS}", c.either(c.attribute("auto_pad", "NOTSET"), _unpadded),
         "it may use pads that auto_pad overrides"),
    Need(f"Conv {POOLS}", c.either(_explicit_pads, c.every_axis(lambda kernel, stride, *_: stride <= kernel)),
         "SAME with a stride longer than the kernel can give it a negative pad"),
    Need("MaxPool", c.one_output,
         "its indices are wrong in column-major order, and not checked otherwise"),
    Need(POOLS, _undilated, "it is wrong for some dilated windows"),
    Need(POOLS, c.every_axis(lambda kernel, _, begin, end: max(begin, end) < kernel),
         "a window that holds only padding is not checked"),
    Need(POOLS, c.either(_rounds_down, c.attribute("auto_pad", "NOTSET")),
         "ceil_mode with auto_pad is not checked"),
    Need(POOLS, c.either(_rounds_down, c.every_axis(lambda kernel, stride, _, end: stride + end <= kernel)),
         "with ceil_mode it can keep a window that starts in the padding"),
    Need(POOLS, c.either(_rounds_down, c.kernel_fits),
         "with ceil_mode it refuses a kernel longer than the input"),
    Need("AveragePool", c.either(_rounds_down, c.attribute("count_include_pad", 0)),
         "with ceil_mode and count_include_pad it can count taps beyond the padding"),

    # Scatter and sampling
    Need(SCATTERS, c.given(1), "computed indices cannot be checked before it writes"),
    Need(SCATTERS, c.attribute("reduction", None, "none", "add", "mul", "min", "max"), "its mean is not checked"),
    Need("ScatterND", c.rank(1, 2, 6), "a single index tuple is not checked"),
    Need("GridSample", c.rank(0, 4, 4), "it samples only images, not volumes"),
    Need("GridSample", c.attribute("mode", "linear", "bilinear"), "only linear sampling is checked"),
    Need(SAMPLERS, c.given(1, 2), "computed positions cannot be checked before it reads"),
    Need("RoiAlign", c.fixed_channels, "it needs a fixed number of channels"),
    Need("RoiAlign", c.attribute("mode", "avg"), "its max mode is another function than ONNX's"),
    Need("RoiAlign", c.attribute_within("sampling_ratio", 1, 64),
         "adaptive sampling has no bound on its work"),
)
# fmt: on


def refusal(node: ir.Node, release: Release, device: str) -> str | None:
    """The reason of the first row that keeps the node from this release and kind of device."""
    schema = schema_of(node)
    assert schema is not None
    claims = [row for row in TABLE if isinstance(row, Claim) and node.op_type in row.operators.split()]
    if not claims:
        return f"{node.op_type} is not in its capability table"
    if not any(claim.first <= schema.since_version <= claim.last for claim in claims):
        return f"version {schema.since_version} of {node.op_type} is not in its capability table"
    needs = (row for row in TABLE if isinstance(row, Need) and row.applies(node.op_type, release, device))
    return next((need.reason for need in needs if not need.holds(node)), None)
