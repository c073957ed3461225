"""Small graphs that try each claim of the capability table with edge values, and a witness for its needs.

The tests run them, and so does scripts/check_openvino_table.
"""

import re
from dataclasses import dataclass

import numpy as np
from openvino_harness import floats, integers
from support import model, normal

from ov_ep import capability

X = normal(2, 4, 5, 6)
CONSTANTS = {
    "w": normal(8, 4, 3, 3),
    "wt": normal(4, 3, 3, 3),
    "m": normal(6, 20),
    "row": normal(6),
    "channel": floats(1, 2, 3, 4),
    "half": np.float32(0.5),
    "two": np.float32(2),
    "minus_infinity": np.float32(-np.inf),
    "nan": np.float32(np.nan),
    "zero": integers(0),
    "one": integers(1),
    "three": integers(3),
    "many": integers(27),
    "last": integers(-1),
    "axis": np.int64(2),
    "end": integers(2**63 - 1),
    "start": integers(-(2**63)),
    "picks": integers(-1, 0, 2),
    "counts": integers(1, 2, 1, 2),
    "pads": integers(0, 0, 1, 2, 0, 0, 2, 1),
    "long_pads": integers(0, 0, 7, 0, 0, 0, 0, 0),
    "negative_pads": integers(0, 0, -7, 2, 0, 0, 4, 1),
    "huge": integers(2**40 + 3),
    "rows": integers(1, -2).reshape(2, 1),
    "grid": 2 * normal(2, 3, 3, 2),
    "boxes": floats(0.5, 1, 4, 3.5).reshape(1, 4),
    "scales": floats(1, 1, 2, 3),
    "odd_scales": floats(1, 1, 0.7, 1.3),
    "sizes": integers(2, 4, 1, 11),
    "steps": integers(8, 5, 6),
    "corners": integers(2, -1, 4),
    "scores": integers(2, 4, 30),
    "peepholes": normal(1, 9),
    **{
        f"{name}{gates}{way}": normal(count, 3 * gates * copies, *rest) / 2
        for name, copies, rest in (("W", 1, [6]), ("R", 1, [3]), ("B", 2, []))
        for gates in (1, 3, 4)
        for way, count in (("", 1), ("b", 2))
    },
}


def _with(*values):
    """X with these values in every third place, and filling one whole plane."""
    x = X.copy()
    x.flat[::3] = np.resize(floats(*values), x.size // 3)
    x[1, 2] = values[0]
    return x


FLOAT_EDGES = {
    "ordinary": X,
    "ties": np.round(2 * X) / 2,
    "positive": np.abs(X) + 1,
    "fractions": np.tanh(X) * np.float32(0.99),
    "small": X * np.float32(1e-4),
    "wide": X * 30,
    "large": X * np.float32(1e6),
    "huge": _with(3e38, -3e38, 1e20),
    "nan": _with(np.nan),
    "infinity": _with(np.inf),
    "minus infinity": _with(-np.inf),
    "empty": X[:0],
}
_SMALL = np.round(2 * X).astype(np.int64)
INTEGER_EDGES = {
    "ordinary": _SMALL,
    **{f"2**{bits}": _SMALL * (2**bits // 8) + _SMALL[::-1] for bits in (12, 16, 23, 24, 26, 31, 40)},
    "empty": _SMALL[:0],
}


@dataclass(frozen=True)
class Probe:
    nodes: str
    input_type: str = "float"
    opset: int = 22

    def __str__(self):
        return f"{self.input_type}: {self.nodes}"

    @property
    def model(self):
        used = {name: CONSTANTS[name] for name in re.findall(r"\w+", self.nodes) if name in CONSTANTS}
        return model(f"g ({self.input_type}[n, 4, 5, 6] x) => (y) {{ {self.nodes} }}", self.opset, **used)

    @property
    def inputs(self):
        return FLOAT_EDGES if self.input_type == "float" else INTEGER_EDGES


def _each(template, operators, **options):
    return [Probe(template.replace("OP", name), **options) for name in operators.split()]


_SEQUENCE = "s = Reshape(x, steps)"
_DETECTIONS = "b = Reshape(x, corners) t = Transpose(x) s = Reshape(t, scores)"
_BINARY = f"Add Sub Mul Max Min {capability.COMPARISONS}"
_UNARY = f"{capability.FUNCTIONS} {capability.ACTIVATIONS}".replace("Pow", "").replace("PRelu", "")
_SHAPE = "s = Shape(x)"

CLAIMED = [
    *_each("y = OP(x)", f"{_UNARY} Neg Abs Sign Sum Max Min Clip IsNaN IsInf", opset=29),
    *_each("y = OP(x)", f"Identity Dropout Flatten Transpose Trilu {capability.GLOBAL_POOLS}"),
    *_each("t = Slice(x, last, start, last, last) y = OP(x, t)", f"{_BINARY} Div Pow Mean Sum PRelu"),
    *_each("y = OP(x, half)", "Pow Div PRelu Clip"),
    *_each("y = OP(x, minus_infinity)", f"Add {capability.COMPARISONS}"),
    *_each("y = OP(x, one)", f"Unsqueeze Expand {capability.REDUCTIONS}"),
    *_each("y = OP<keepdims = 0>(x)", "ReduceMean ReduceMax ReduceL2 ReduceLogSumExp"),
    *_each("y = OP<axis = 1>(x)", "ArgMax ArgMin Softmax LogSoftmax"),
    *_each("y = OP<axis = 1>(x)", "Softmax LogSoftmax", opset=11),
    *_each("y = OP<axis = -1, select_last_index = 1>(x)", "ArgMax ArgMin"),
    *_each("a = Less(x, half) b = Not(a) y = OP(a, b)", "And Or Xor"),
    *_each("y = Cast<to = OP>(x)", "6 7 9"),
    *_each('y = Pad<mode = "OP">(x, pads)', "constant edge reflect"),
    *_each('y = ScatterND<reduction = "OP">(x, rows, x)', "none add mul min max"),
    *_each(
        'y = Resize<mode = "linear", coordinate_transformation_mode = "OP">(x, "", odd_scales)',
        "half_pixel pytorch_half_pixel asymmetric",
    ),
    *_each(
        'y = Resize<mode = "linear", coordinate_transformation_mode = "OP">(x, "", "", sizes)',
        "half_pixel pytorch_half_pixel asymmetric align_corners",
    ),
    *_each(
        'y = Resize<nearest_mode = "OP">(x, "", scales)', "floor ceil round_prefer_floor round_prefer_ceil"
    ),
    *_each(
        'y = Resize<nearest_mode = "OP", coordinate_transformation_mode = "asymmetric">(x, "", scales)',
        "floor ceil round_prefer_floor round_prefer_ceil",
    ),
    *_each('y = GridSample<padding_mode = "OP">(x, grid)', "zeros border reflection"),
    *(
        Probe(f'{_SEQUENCE} y = {name}<hidden_size = 3, direction = "{way}"{more}>(s, W{n}, R{n}, B{n})')
        for name, gates, more in (
            ("LSTM", 4, ""),
            ("GRU", 3, ""),
            ("GRU", 3, ", linear_before_reset = 1"),
            ("RNN", 1, ""),
        )
        for way, n in (("reverse", gates), ("bidirectional", f"{gates}b"))
    ),
    *map(
        Probe,
        [
            "y = Pow(x, two)",
            'y = Gelu<approximate = "tanh">(x)',
            "a = Gelu(x) y = Mul(a, two)",
            "y = Clip(x, two, half)",
            "a = Less(x, half) b = Cast<to = 1>(a) y = Where(a, x, b)",
            "a = Less(x, half) b = Where(a, minus_infinity, x) y = Softmax(b)",
            "a = Less(x, half) b = Where(a, minus_infinity, x) y = ReduceMax(b, last)",
            "a = Unsqueeze(x, one) y = Squeeze(a, one)",
            "y = Slice(x, one, end, one)",
            "a, y = Split<axis = 1, num_outputs = 2>(x)",
            "y, b = Split<axis = 2, num_outputs = 2>(x)",
            "y = Concat<axis = 2>(x, x)",
            "a = Slice(x, end, end, one) y = Concat<axis = 1>(a, x)",
            "y = Tile(x, counts)",
            "y = Trilu<upper = 0>(x, axis)",
            'y = DepthToSpace<blocksize = 2, mode = "CRD">(x)',
            "a = DepthToSpace<blocksize = 2>(x) y = SpaceToDepth<blocksize = 2>(a)",
            "y = Gather<axis = 1>(x, picks)",
            "y = GatherND(x, rows)",
            "i = Cast<to = 7>(x) y = GatherElements<axis = 3>(x, i)",
            'a = Abs(x) i = Cast<to = 7>(a) y = ScatterElements<axis = 3, reduction = "add">(x, i, x)',
            "v, y = TopK(x, three)",
            "f = Flatten(x) v, y = TopK(f, many)",
            "f = Reshape(x, corners) v, y = TopK<axis = 1, largest = 0>(f, many)",
            "c = Concat<axis = 3>(x, x) y = LogSoftmax(c)",
            "v, i = TopK<axis = 1, largest = 0>(x, three) y = GatherElements<axis = 1>(x, i)",
            "y = CumSum<exclusive = 1, reverse = 1>(x, axis)",
            "y = Pad(x, pads, half)",
            f"{_SHAPE} z = ConstantOfShape(s) y = Add(x, z)",
            f"{_SHAPE} a = Div(s, three) b = Mod(s, three) c = Add(a, b) d = Max(c, one) e = Size(x) "
            "f = Range(axis, e, axis) y = Concat<axis = 0>(d, f)",
            "y = Conv<pads = [1, 0, 1, 2], strides = [2, 1]>(x, w)",
            'y = Conv<auto_pad = "SAME_LOWER", dilations = [2, 1], strides = [2, 2]>(x, w)',
            "y = ConvTranspose<strides = [2, 3], pads = [1, 0, 0, 2], output_padding = [1, 2]>(x, wt)",
            "y = ConvTranspose<group = 2, dilations = [2, 1]>(x, wt)",
            "y = MatMul(x, m)",
            "a = Flatten<axis = 3>(x) y = Gemm<alpha = 0.5>(a, m, half)",
            "y = BatchNormalization(x, channel, channel, channel, channel)",
            "y = InstanceNormalization(x, channel, channel)",
            "y = LayerNormalization(x, row, row)",
            "y = LayerNormalization<axis = 1>(x, row)",
            "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x)",
            "y = AveragePool<kernel_shape = [3, 2], pads = [1, 1, 1, 0]>(x)",
            "g = Slice(x, one, three, last) y = GridSample(x, g)",
            "y = RoiAlign<sampling_ratio = 2>(x, boxes, one)",
            f"{_DETECTIONS} y = NonMaxSuppression(b, s, end, half, half)",
            f"{_DETECTIONS} y = NonMaxSuppression<center_point_box = 1>(b, s, three)",
        ],
    ),
    Probe("y = RMSNormalization(x, row)", opset=23),
    *_each("y = OP(x)", "Identity Neg Abs Sign Transpose Trilu ArgMax", input_type="int64"),
    *_each("t = Slice(x, last, start, last, last) y = OP(x, t)", _BINARY, input_type="int64"),
    *_each("a = OP(x, one) y = Sub(a, one)", "ReduceSum ReduceMax ReduceMin", input_type="int64"),
    *_each("y = Cast<to = OP>(x)", "1 6 9", input_type="int64"),
    Probe("y = CumSum(x, axis)", "int64"),
    Probe("y = Clip(x, axis)", "int64"),
    Probe("y, i = TopK(x, three)", "int64"),
    Probe("f = Flatten(x) v, y = TopK(f, many)", "int64"),
    Probe("y = Gather(row, x)", "int64"),
    Probe("a = Mul(x, axis) y = Gather<axis = 1>(m, a)", "int64"),
    Probe("a = Less(x, one) y = Where(a, x, three)", "int64"),
]

# With a part of the reason that `explain()` must give.
REFUSED = {
    Probe("y = LpPool<kernel_shape = [2, 2]>(x)"): "not in its capability table",
    Probe("a = Cast<to = 11>(x) b = Exp(a) y = Mul(b, b)"): "only float32",
    Probe("a = Cast<to = 3>(x) y = Mul(a, a)", "int64"): "only float32",
    Probe("y = Cast<to = 2>(x)", "int64"): "saturates",
    Probe("y = Max(x, nan)"): "constant NaN or infinity",
    Probe("y = Add(x, huge)", "int64"): "not exact",
    Probe("y = Div(x, three)", "int64"): "only right for extents",
    Probe("y = Pow(x, three)", "int64"): "on integers in float32",
    Probe("y = ReduceMean(x, one)", "int64"): "on integers in float32",
    Probe("v = ReduceMax<keepdims = 0>(x) y = Pad(x, pads, v)"): "fill value",
    Probe("y = Pad(x, negative_pads)"): "can crash it",
    Probe('y = Pad<mode = "reflect">(x, long_pads)'): "reflects only once",
    Probe('y = Pad<mode = "wrap">(x, pads)'): "cannot wrap",
    Probe("p, y = MaxPool<kernel_shape = [2, 2], storage_order = 1>(x)"): "its indices",
    Probe("y = MaxPool<kernel_shape = [2, 2], strides = [3, 3], ceil_mode = 1>(x)"): "starts in the padding",
    Probe(
        "y = AveragePool<kernel_shape = [6, 6], strides = [2, 2], ceil_mode = 1>(x)"
    ): "longer than the input",
    Probe(
        "y = AveragePool<kernel_shape = [4, 4], strides = [3, 3], ceil_mode = 1, count_include_pad = 1>(x)"
    ): "beyond the padding",
    Probe('y = RoiAlign<mode = "max", sampling_ratio = 2>(x, boxes, one)'): "max mode",
    Probe('y = Resize<mode = "linear", antialias = 1>(x, "", odd_scales)'): "antialias",
    Probe(f'{_SEQUENCE} y = LSTM<hidden_size = 3>(s, W4, R4, B4, "", "", "", peepholes)'): "peepholes",
    Probe(f"{_SEQUENCE} y = LSTM<hidden_size = 3, input_forget = 1>(s, W4, R4, B4)"): "input_forget",
    Probe(
        f'{_SEQUENCE} y = RNN<hidden_size = 3, direction = "bidirectional", activations = ["Tanh", "Relu"]>'
        "(s, W1b, R1b)"
    ): "some activations",
}
