"""The model and the feeds that run a case in one layout."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from tercet.parity.case import Case
from tercet.tensor import Layout

NODE_NAME = "checked"

# The lowest that has the 4-bit float and e8m0 types.
_IR_VERSION = 12


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def channels_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


@dataclass(frozen=True)
class Graph:
    model: onnx.ModelProto
    feeds: dict[str, np.ndarray]
    is_channels_last: bool

    def as_channels_first(self, outputs: list[np.ndarray]) -> list[np.ndarray]:
        return [y.transpose(channels_first(y.ndim)) if self.is_channels_last else y for y in outputs]


class _Builder:
    def __init__(self) -> None:
        self.graph = onnx.GraphProto(name="parity")
        self.feeds: dict[str, np.ndarray] = {}

    def constant(self, array: np.ndarray) -> str:
        name = f"constant{len(self.graph.initializer)}"
        self.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return name

    def feed(self, array: np.ndarray) -> str:
        name, element = f"input{len(self.feeds)}", helper.np_dtype_to_tensor_dtype(array.dtype)
        self.graph.input.append(helper.make_tensor_value_info(name, element, array.shape))
        self.feeds[name] = array.copy()
        return name

    def unaligned_feed(self, array: np.ndarray) -> str:
        padded = self.feed(np.concatenate([array.ravel()[-1:], array.ravel()]))
        bounds = (self.constant(np.array([bound], np.int64)) for bound in (1, array.size + 1))
        flat = self.node("Slice", padded, *bounds)
        return self.node("Reshape", flat, self.constant(np.array(array.shape, np.int64)))

    def node(self, op_type: str, *inputs: str, perm: list[int] | None = None) -> str:
        name = f"value{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op_type, inputs, [name], perm=perm))
        return name


def build(case: Case, layout: Layout) -> Graph:
    """For NHWC, feeds and outputs are channels-last, with a Transpose on each side of the node."""
    builder, is_channels_last = _Builder(), layout == "NHWC" and case.has_layout
    feed = builder.unaligned_feed if case.unaligned else builder.feed
    inputs = []
    for given, array in zip(case.inputs, case.arrays):
        if given.constant:
            inputs.append(builder.constant(array))
        elif is_channels_last and given.follows_layout:
            fed = feed(array.transpose(channels_last(array.ndim)))
            inputs.append(builder.node("Transpose", fed, perm=channels_first(array.ndim)))
        else:
            inputs.append(feed(array))
    outputs = [f"output{position}" for position in range(case.outputs)]
    builder.graph.node.append(helper.make_node(case.op_type, inputs, outputs, NODE_NAME, **case.attributes))
    if is_channels_last:
        outputs = [builder.node("Transpose", y, perm=channels_last(case.arrays[0].ndim)) for y in outputs]
    builder.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    opsets = [helper.make_opsetid("", case.opset)]
    model = helper.make_model(builder.graph, opset_imports=opsets, ir_version=_IR_VERSION)
    return Graph(model, builder.feeds, is_channels_last)
