"""Chooses the float32 nodes that may run in a 16-bit type: products, and the tame operators between them.

Everything else stays in float32, so normalisations, softmax and its mask, and sums are safe however they are
spelt. So does a residual stream that starts in float32.
"""

from collections.abc import Collection, Iterator, Sequence

import ml_dtypes
import numpy as np
import onnx_ir as ir

from tercet.graph.nodes import bodies_of, constant_of, inputs_of, is_used
from tercet.ops.definition import definition_of, name_of

_CONVOLUTIONS = {"Conv", "ConvTranspose", "com.microsoft.FusedConv"}
_MATRIX_PRODUCTS = {"MatMul", "Gemm", "com.microsoft.FusedMatMul", "com.microsoft.FusedGemm"}
_PRODUCTS = _CONVOLUTIONS | _MATRIX_PRODUCTS
# Their other inputs are statistics or coordinates, which keep their type.
_FIRST_INPUT_ONLY = {"BatchNormalization", "GridSample", "Resize"}
_FOLLOWERS = {
    *_FIRST_INPUT_ONLY,
    *("Add", "Mul", "Div", "Neg", "Abs", "Max", "Min", "Clip"),
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Gelu", "Erf", "Mish", "Swish", "Softplus", "Tanh"),
    *("Sigmoid", "HardSigmoid", "HardSwish"),
    *("com.microsoft.Gelu", "com.microsoft.FastGelu", "com.microsoft.BiasGelu", "com.microsoft.QuickGelu"),
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "ReduceMean", "ReduceMax"),
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Pad"),
    *("Concat", "Split", "Slice", "Gather", "DepthToSpace", "SpaceToDepth"),
}
# The input that is a coordinate, or in which a small error changes the result altogether.
_EXACT_INPUT = {
    **dict.fromkeys(("RoiAlign", "MaxRoiPool", "GridSample"), 1),
    **dict.fromkeys(("AffineGrid", "NonMaxSuppression", "Floor", "Ceil", "Round", "Mod"), 0),
    **dict.fromkeys(("Sin", "Cos", "Tan"), 0),
    "DeformConv": 2,
}
# A product over no more than this is geometry, or positions times frequencies, and gains nothing anyway.
MAX_GEOMETRIC_DEPTH = 4
# A larger constant outside a product is a mask or an offset, which would swamp what it is added to.
MAX_TAME_CONSTANT = 256


def narrowed_inputs(node: ir.Node) -> list[int]:
    """The positions of the inputs that take the 16-bit type when the node does."""
    inputs = node.inputs[:1] if name_of(node) in _FIRST_INPUT_ONLY else node.inputs
    return [position for position, value in enumerate(inputs) if _is_float32(value)]


def choose(
    graph: ir.Graph, regions: Sequence[Collection[ir.Node]], dtype: np.dtype
) -> tuple[set[ir.Node], dict[ir.Node, str]]:
    """The nodes of these regions to narrow, and why each of their other float32 products is left."""
    exact, counted = _feeding_coordinates(graph), _counted(graph)
    narrowed: set[ir.Node] = set()
    left: dict[ir.Node, str] = {}
    for nodes in regions:
        own: set[ir.Node] = set()
        for node in (n for n in nodes if name_of(n) in _PRODUCTS and _is_float32(n.outputs[0])):
            if node in exact or _is_geometric(node) or counted.intersection(node.inputs):
                left[node] = "it works on coordinates or counts"
            elif not all(_fits(array, dtype) for array in _constants(node)):
                left[node] = f"its weights are out of {dtype.name}'s range"
            else:
                own.add(node)
        # What follows the last product would gain little, and often turns its results into coordinates.
        before_products = set(own)
        for node in reversed(list(nodes)):
            if before_products.intersection(node.successors()):
                before_products.add(node)
        for node in nodes:
            if node in before_products and node not in exact and _can_follow(node, own, dtype):
                own.add(node)
        narrowed |= own
    return narrowed, left


def _is_float32(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.FLOAT


def _constants(node: ir.Node) -> Iterator[np.ndarray]:
    for position, value in enumerate(node.inputs):
        if value and position in narrowed_inputs(node) and (array := constant_of(value)) is not None:
            yield array
    if name_of(node) in _MATRIX_PRODUCTS:
        yield from (np.array(node.attributes.get_float(name, 1.0)) for name in ("alpha", "beta"))


def _magnitude(array: np.ndarray) -> float:
    return float(max(array.max(initial=0), -array.min(initial=0)))


def _fits(array: np.ndarray, dtype: np.dtype) -> bool:
    magnitude, limits = _magnitude(array), ml_dtypes.finfo(dtype)
    return magnitude == 0 or float(limits.smallest_normal) <= magnitude <= float(limits.max)


def _can_follow(node: ir.Node, narrowed: set[ir.Node], dtype: np.dtype) -> bool:
    name, inputs = name_of(node), [node.inputs[position] for position in narrowed_inputs(node)]
    computed = [value for value in inputs if value and value.const_value is None]
    if name not in _FOLLOWERS or not computed or any(v.producer() not in narrowed for v in computed):
        return False
    is_delicate = (
        # A square overflows early, a quotient when its divisor is small, and a difference cancels.
        (name == "Mul" and inputs[0] is inputs[1])
        or (name == "Div" and inputs[1] in computed)
        or any(reader.op_type == "Sub" for reader in node.successors())
        or (name == "BatchNormalization" and any(map(is_used, node.outputs[1:])))
    )
    return not is_delicate and all(
        _fits(array, dtype) and _magnitude(array) <= MAX_TAME_CONSTANT for array in _constants(node)
    )


def _is_geometric(node: ir.Node) -> bool:
    if name_of(node) not in _MATRIX_PRODUCTS:
        return False
    depths = []
    for value, flag, axis in zip(node.inputs, ("transA", "transB"), (-1, -2)):
        if value is not None and value.shape is not None and len(value.shape) >= 2:
            depths.append(value.shape[-3 - axis if node.attributes.get_int(flag) else axis])
    return any(isinstance(depth, int) and depth <= MAX_GEOMETRIC_DEPTH for depth in depths)


def _exact_inputs(node: ir.Node) -> list[ir.Value | None]:
    to_integer = node.op_type == "Cast" and node.outputs[0].dtype and node.outputs[0].dtype.is_integer()
    if to_integer or bodies_of(node):
        return list(node.inputs)
    positions = (*definition_of(node).deciding_inputs, _EXACT_INPUT.get(name_of(node)))
    return [value for position, value in enumerate(node.inputs) if position in positions]


def _feeding_coordinates(graph: ir.Graph) -> set[ir.Node]:
    """The arithmetic that ends in a coordinate or an index, back to and including the layer that predicts it."""
    exact: set[ir.Node | None] = set()
    for node in reversed(graph):
        has_weights = any(value.const_value is not None for value in inputs_of(node))
        is_layer = name_of(node) in _PRODUCTS and has_weights and not _is_geometric(node)
        inputs = node.inputs if node in exact and not is_layer else _exact_inputs(node)
        exact.update(value.producer() for value in inputs if value and _is_float32(value))
    return {node for node in exact if node}


def _counted(graph: ir.Graph) -> set[ir.Value]:
    """Values made from whole numbers alone, such as positions. 16 bits cannot count far."""
    wide = (ir.DataType.INT16, ir.DataType.INT32, ir.DataType.INT64, ir.DataType.UINT16, ir.DataType.UINT32)
    counted: set[ir.Value] = set()
    for node in graph:
        floats = [value for value in inputs_of(node) if _is_float32(value) and value.const_value is None]
        starts = node.op_type == "Range" or (node.op_type == "Cast" and inputs_of(node)[0].dtype in wide)
        is_layer = name_of(node) in _PRODUCTS and not _is_geometric(node)
        if starts or (floats and counted.issuperset(floats) and not is_layer):
            counted.update(node.outputs)
    return counted
