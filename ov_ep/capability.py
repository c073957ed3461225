"""Which nodes OpenVINO is given. `scripts/check_openvino_table` tests the rows against a release and device.

Its own `query_model` also claims the nodes that it gets wrong, so this is an allow-list. A node needs a
`Claim` for its operator's version, and must meet every `Need` that names its operator.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ov_ep import conditions as c
from ov_ep.geometry import Site
from ov_ep.ranges import MAX_EXACT_INTEGER, MAX_FLOAT
from ov_ep.runtime import Release
from tercet.dtypes import BOOL, FLOAT32, INT32, INT64, UINT8
from tercet.graph.nodes import schema_of
from tercet.ops.definition import name_of

ANY = "*"
DEVICES = ("CPU", "GPU", "NPU")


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
    # The first OpenVINO release that needs this row, and the first that no longer does.
    since: Release = (0, 0)
    fixed_in: Release | None = None
    devices: tuple[str, ...] = DEVICES

    def applies(self, op_type: str, release: Release, device: str) -> bool:
        is_named = self.operators == ANY or op_type in self.operators.split()
        is_current = self.since <= release and (self.fixed_in is None or release < self.fixed_in)
        return is_named and is_current and device in self.devices


class Limit(Need):
    """A need on shapes or values that the model may leave open. It is checked again for each set of inputs."""


ARITHMETIC = "Add Sub Mul Neg Abs Sum Max Min Sign"
FUNCTIONS = (
    "Mean Reciprocal Sqrt Exp Expm1 Log Log1p Erf Floor Ceil Round Pow "
    "Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"
)
ACTIVATIONS = (
    "Relu LeakyRelu PRelu Sigmoid HardSigmoid HardSwish ThresholdedRelu Elu Selu Celu Softplus Softsign "
    "Mish Swish Gelu Shrink Softmax LogSoftmax"
)
COMPARISONS = "Equal Less LessOrEqual Greater GreaterOrEqual"
LOGIC = "And Or Xor Not"
VIEWS = "Identity Dropout Reshape Flatten Squeeze Unsqueeze Transpose Expand"
COPIES = "Slice Split Concat Tile Pad Where Trilu DepthToSpace SpaceToDepth"
GATHERS = "Gather GatherElements GatherND"
SHAPES = "Shape Size ConstantOfShape Range"
PRODUCTS = "Conv ConvTranspose MatMul Gemm"
NORMS = "BatchNormalization LayerNormalization RMSNormalization InstanceNormalization"
POOLS = "MaxPool AveragePool"
GLOBAL_POOLS = "GlobalMaxPool GlobalAveragePool"
SUMS = "ReduceMean ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp ReduceProd"
REDUCTIONS = f"{SUMS} ReduceSum ReduceMax ReduceMin"
SELECTIONS = "ArgMax ArgMin TopK"
SCATTERS = "ScatterElements ScatterND"
SAMPLERS = "GridSample RoiAlign"
RECURRENT = "LSTM GRU RNN"
NMS = "NonMaxSuppression"

_WIDE = (FLOAT32, INT32, INT64, BOOL)
_floats = c.input_kind(0, "f")
_explicit_pads = c.attribute("auto_pad", "NOTSET", "VALID")
_unpadded = c.attribute_within("pads", 0, 0)
_rounds_down = c.attribute("ceil_mode", 0)
_moves = c.operator_in(f"{VIEWS} {COPIES} {GATHERS} Shape Size Cast")
_takes_infinity = c.operator_in(f"{VIEWS} {COPIES} {GATHERS} {COMPARISONS} Add Sub Mul ConstantOfShape")

# fmt: off
TABLE: tuple[Claim | Need, ...] = (
    Claim(f"{ARITHMETIC} Div Mod Clip {FUNCTIONS} {ACTIVATIONS} {COMPARISONS} {LOGIC} IsNaN IsInf Cast", 1, 29),
    Claim(f"{VIEWS} {COPIES} {GATHERS} {SHAPES}", 1, 29),
    Claim(f"{PRODUCTS} {NORMS} {POOLS} {GLOBAL_POOLS} {REDUCTIONS} CumSum {SELECTIONS}", 1, 29),
    Claim(RECURRENT, 7, 29),
    Claim(NMS, 10, 29),
    Claim(f"{SCATTERS} Resize", 11, 29),
    Claim(SAMPLERS, 16, 29),

    # Types and values
    Need(ANY, c.either(c.typed(*_WIDE), c.both(_moves, c.typed(*_WIDE, np.dtype(np.int8), UINT8))),
         "only float32, int32, int64 and bool keep their own range and rounding"),
    Limit(ANY, c.nothing_empty, "empty tensors can crash it"),
    Limit(ANY, c.ranks_at_most(6), "tensors of more than 6 axes are not checked"),
    Need(ANY, c.either(c.constants_within("f", MAX_FLOAT), c.both(_takes_infinity, c.constants_within("f", math.inf))),
         "it can lose a constant NaN or infinity"),
    Need(ANY, c.constants_within("i", MAX_EXACT_INTEGER), "integers above 2**24 are not exact"),
    Need(f"{FUNCTIONS} {ACTIVATIONS} {PRODUCTS} {SUMS} {SCATTERS} {SAMPLERS} Resize", _floats,
         "it computes this on integers in float32"),
    Need(f"{ARITHMETIC} Clip ReduceSum CumSum {SELECTIONS}", c.either(_floats, c.from_shapes),
         "an NPU computes integers in float16", devices=("NPU",)),
    Need(f"{NMS} {RECURRENT} {SCATTERS} {SAMPLERS} TopK", c.never,
         "an NPU has no exact positions and no shapes that depend on data", devices=("NPU",)),

    # Elementwise
    Need("Div Mod", c.either(c.both(c.operator_in("Div"), _floats), c.from_shapes),
         "its integer division and its remainders are only right for extents"),
    Limit("Div Mod", c.either(_floats, c.both(c.within(0, 0), c.within(1, 1))),
          "it rounds negative quotients the other way"),
    Need("Pow", c.input_kind(1, "f"), "an integer exponent is not checked"),
    Need("Cast", c.output_type(*_WIDE), "it saturates where a cast to 8 bits wraps"),
    Limit("PRelu", c.either(c.rank(1, 0, 0), c.rank(1, 2, 6), c.rank(0, 1, 2), c.shapes(lambda s: s == (1,), 1)),
          "it may take a slope of one axis for the channels, not the last axis"),
    Limit("PRelu", c.slope_suits_a_product(f"{ARITHMETIC} Div Clip {FUNCTIONS} {ACTIVATIONS} BatchNormalization"),
          "fused into a matrix product, its slope runs along the last axis"),
    Limit("Add Sub Mul Div Pow", c.no_axes_from_a_number, "it drops the axes that a constant of one element adds"),
    Need("Add Sub", c.no_large_offset_ahead, "it combines the constants, and loses the rounding between them"),
    Limit("Mul", c.not_a_spelt_out_slope, "it makes a PRelu of this, with the slope on another axis"),
    Limit("Add", c.rotation_is_not_broadcast, "it makes a rotary embedding of this, which cannot broadcast"),
    Limit("Clip", c.both(c.rank(1, 0, 0), c.rank(2, 0, 0)), "it broadcasts the input to the shape of min or max"),
    Need("Celu", c.attribute_within("alpha", 1e-6), "a negative alpha is not checked"),
    Need("Range", c.input_kind(0, "i"), "it adds up float steps, and their errors"),
    Limit("Range", c.both(*(c.within(i, -MAX_EXACT_INTEGER, MAX_EXACT_INTEGER) for i in range(3))),
          "bounds above 2**24 are not exact"),

    # Movement
    Need("Dropout", c.one_output, "its mask is not checked"),
    Limit("Pad", c.both(c.within(1, 0), c.attribute_within("pads", 0)), "negative pads can crash it"),
    Need("Pad", c.attribute("mode", "constant", "edge", "reflect"), "it cannot wrap"),
    Limit("Pad", c.either(c.attribute("mode", "constant", "edge"), c.reflects_once), "it reflects only once"),
    Need("Pad", c.constant(2), "it can ignore a fill value given at run time"),
    Limit("Slice", c.within(4, -MAX_EXACT_INTEGER, MAX_EXACT_INTEGER), "it needs small steps"),
    Need("SpaceToDepth", c.attribute("mode", "DCR"), "it ignores the CRD mode"),
    Limit("GatherND", c.shapes(lambda indices: 0 not in indices, 1), "it needs index tuples that are not empty"),
    Limit("GatherElements", c.same_shape_off_axis, "it needs indices as large as the data on the other axes"),

    # Products and normalisation
    Need("Gemm", c.either(c.constant(1), c.left_out(2)), "it can fail to add C where B is given at run time"),
    Limit("MatMul", c.either(c.rank(1, 2, 6), c.computed(1)), "it folds the next factor into a constant vector"),
    Limit("Gemm", c.rank(0, 2, 2), "only a matrix is checked for A"),
    Need("ConvTranspose", c.both(c.attribute("auto_pad", "NOTSET"), c.absent("output_shape")),
         "it splits automatic padding the other way"),
    Need("ConvTranspose", c.not_after("Pad"), "it folds a Pad into the wrong shape"),
    Limit("Conv", c.no_scale_for_each_position, "it folds a factor for each position into the kernel"),
    Need("BatchNormalization", c.both(c.attribute("training_mode", 0), c.one_output), "training is not checked"),
    Need("BatchNormalization", c.attribute("spatial", 1), "it has no statistics for each position"),
    Limit("BatchNormalization", c.rank(0, 2, 6), "it needs a channel axis"),
    Need("LayerNormalization", c.one_output, "its mean and deviation outputs are not checked"),
    Need("LayerNormalization RMSNormalization", c.attribute("stash_type", 1), "it computes only in float32"),

    # Windows
    Limit(f"Conv ConvTranspose InstanceNormalization {POOLS} {GLOBAL_POOLS}", c.rank(0, 3, 5),
          "it needs 1 to 3 spatial axes"),
    Need(f"Conv {POOLS}", c.either(c.attribute("auto_pad", "NOTSET"), _unpadded),
         "it may use pads that auto_pad overrides"),
    Limit(f"Conv {POOLS}", c.either(_explicit_pads, c.every_axis(lambda kernel, stride, *_: stride <= kernel)),
          "SAME with a stride longer than the kernel can give it a negative pad"),
    Need("MaxPool", c.one_output, "its indices are wrong in column-major order, and not checked otherwise"),
    Need(POOLS, c.attribute_within("dilations", 1, 1), "it is wrong for some dilated windows"),
    Need(POOLS, c.every_axis(lambda kernel, _, begin, end: max(begin, end) < kernel),
         "a window that holds only padding is not checked"),
    Need(POOLS, c.either(_rounds_down, c.attribute("auto_pad", "NOTSET")), "ceil_mode with auto_pad is not checked"),
    Need(POOLS, c.either(_rounds_down, c.every_axis(lambda kernel, stride, _, end: stride + end <= kernel)),
         "with ceil_mode it can keep a window that starts in the padding"),
    Limit(POOLS, c.either(_rounds_down, c.kernel_fits), "with ceil_mode it refuses a kernel longer than the input"),
    Need("AveragePool", c.either(_rounds_down, c.attribute("count_include_pad", 0)),
         "with ceil_mode and count_include_pad it can count taps beyond the padding"),

    # Reductions and selection
    Need("ReduceMax ReduceMin", c.input_kind(0, "fi"), "it has no extremes of booleans"),
    Limit("TopK", c.both(c.within(1, 0, 4096), c.attribute_within("k", 0, 4096), c.extent_at_most(2**23)),
          "it cannot order the ties of so many values exactly"),
    Limit(NMS, c.shapes(c.boxes_suit_scores, 0, 1), "the boxes do not suit the scores"),
    Limit(NMS, c.both(*map(c.one_number, (2, 3, 4)), c.within(2, 1), c.within(3, 0, 1)),
          "it needs one value in range for each limit"),
    Need(NMS, c.both(c.attribute("center_point_box", 0, 1), c.present(2)),
         "it needs a known box format and a limit on the boxes"),

    # Recurrent layers
    Need("LSTM", c.left_out(7), "it ignores peepholes"),
    Need("LSTM", c.attribute("input_forget", 0), "it ignores input_forget"),
    Need(RECURRENT, c.both(c.default_activations, c.absent("clip")),
         "it is wrong for some activations, and clips other values"),
    Need(RECURRENT, c.attribute("layout", 0), "it takes only time-major sequences"),
    Need(RECURRENT, c.left_out(4), "sequence lengths are not checked"),

    # Scatter and sampling
    Need(SCATTERS, c.attribute("reduction", "none", "add", "mul", "min", "max"), "its mean is not checked"),
    Limit("ScatterND", c.rank(1, 2, 6), "a single index tuple is not checked"),
    Limit("GridSample", c.rank(0, 4, 4), "it samples only images, not volumes"),
    Need("GridSample", c.attribute("mode", "linear", "bilinear"), "only linear sampling is checked"),
    Need("RoiAlign", c.given(1), "computed boxes cannot be checked before it reads"),
    Need("RoiAlign", c.attribute("mode", "avg"), "its max mode is another function than ONNX's"),
    Need("RoiAlign", c.attribute_within("sampling_ratio", 1, 64), "adaptive sampling has no bound on its work"),
    Need("Resize", c.both(c.attribute("antialias", 0), c.attribute("exclude_outside", 0),
                          c.attribute("keep_aspect_ratio_policy", "stretch"), c.absent("axes")),
         "it ignores antialias, exclude_outside, axes and the aspect ratio policy"),
    Need("Resize", c.attribute("coordinate_transformation_mode", "half_pixel", "pytorch_half_pixel", "asymmetric",
                               "align_corners"), "it lacks this coordinate transformation"),
    Need("Resize", c.either(c.attribute("mode", "linear"), c.both(c.attribute("mode", "nearest"), c.whole_scales,
         c.attribute("coordinate_transformation_mode", "asymmetric", "half_pixel"))),
         "only linear sampling, and nearest by whole constant scales, round as ONNX does"),
    Limit("Resize", c.both(c.rank(0, 4, 4), c.resizes_only_the_image),
          "only the height and width of images are checked"),

    # Older releases
    Need("Clip", _floats, "it gives zeros for integers with one bound", fixed_in=(2026, 5)),
    Need("ReduceMax ReduceMin ReduceLogSumExp LogSoftmax", c.not_after("Concat"),
         "it loses the kept axes of an extreme that follows a Concat", fixed_in=(2026, 5)),
    Need("AveragePool", c.either(_rounds_down, c.not_after("Pad")),
         "with ceil_mode it counts taps beyond a Pad that it folds in", fixed_in=(2026, 5)),
    Need("Swish", c.attribute("alpha", 1), "it ignores alpha", fixed_in=(2026, 5)),
    Need("Pad", c.left_out(3), "it ignores Pad's axes", fixed_in=(2026, 5)),
    Need("ScatterND", c.attribute("reduction", "none"), "it has no reductions for ScatterND", fixed_in=(2026, 5)),
    Need("GridSample", c.either(c.absent("mode"), c.attribute("mode", "bilinear")),
         "it knows the mode only by its old name", fixed_in=(2026, 5)),
)
# fmt: on


class Capability:
    """The table, for one release and the kinds of device that may run a node."""

    def __init__(
        self, release: Release, devices: Iterable[str], rows: Sequence[Claim | Need] | None = None
    ) -> None:
        self._release, self._devices, self._rows = release, tuple(devices), TABLE if rows is None else rows
        self.needs = functools.cache(self._needs)

    def _needs(self, op_type: str) -> list[Need]:
        rows = (row for row in self._rows if isinstance(row, Need))
        return [row for row in rows if any(row.applies(op_type, self._release, d) for d in self._devices)]

    def claims(self, name: str) -> list[Claim]:
        return [row for row in self._rows if isinstance(row, Claim) and name in row.operators.split()]

    def refusal(self, site: Site) -> str | None:
        """The reason of the first row that keeps the node from OpenVINO."""
        name, schema = name_of(site.node), schema_of(site.node)
        assert schema is not None
        if not (claims := self.claims(name)):
            return f"{name} is not in its capability table"
        if not any(claim.first <= schema.since_version <= claim.last for claim in claims):
            return f"version {schema.since_version} of {name} is not in its capability table"
        return next((need.reason for need in self.needs(name) if not need.holds(site)), None)

    def exceeded_limit(self, site: Site) -> str | None:
        limits = (need for need in self.needs(site.node.op_type) if isinstance(need, Limit))
        return next((limit.reason for limit in limits if not limit.holds(site)), None)
