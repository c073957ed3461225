"""The table of operator definitions."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from tercet.errors import require
from tercet.graph.nodes import attributes_of, dtype_of, is_used, label_of, schema_of
from tercet.tensor import Layout, Tensor

# Called with a Trace, a Call and one Tensor for each input; None stands for one that is left out.
Lowering = Callable[..., Tensor | Sequence[Tensor]]
L = TypeVar("L", bound=Lowering)


class LayoutRole(enum.Enum):
    NONE = enum.auto()  # its result is row-major, or a view
    FOLLOWS = enum.auto()  # its result lies as its largest input does
    SENSITIVE = enum.auto()  # it has one schedule for NCHW and one for NHWC
    ANY_STRIDES = enum.auto()  # it follows its input, unless the provider asks for a layout
    TRANSPOSES = enum.auto()


@dataclass(frozen=True)
class Definition:
    lower: Lowering
    # The oldest version of the operator that the lowering covers.
    since: int = 1
    layout_role: LayoutRole = LayoutRole.NONE
    # Positions of the inputs whose values the lowering reads, with `Tensor.array`.
    deciding_inputs: tuple[int, ...] = ()
    reads_only_shape: bool = False
    # Why a valid node cannot be run, if that is so.
    refuses: Callable[[ir.Node], str | None] = lambda node: None


DEFINITIONS: dict[str, Definition] = {}


def operator(*op_types: str, **traits: Any) -> Callable[[L], L]:
    def register(lower: L) -> L:
        DEFINITIONS.update(dict.fromkeys(op_types, Definition(lower, **traits)))
        return lower

    return register


def definition_of(node: ir.Node) -> Definition:
    return DEFINITIONS[node.op_type]


def refusal_of(node: ir.Node) -> str | None:
    """Why there is no definition for this node, if there is none."""
    if node.domain:
        return f"{node.domain}.{node.op_type} is not supported"
    schema = schema_of(node)
    if schema is None:
        return f"{node.op_type} is not an ONNX operator at opset {node.version}"
    if node.op_type == "Constant":
        return "sparse constants are not supported" if "sparse_value" in node.attributes else None
    if node.op_type not in DEFINITIONS:
        return f"{node.op_type} is not supported"
    since = DEFINITIONS[node.op_type].since
    return f"{node.op_type} is supported from opset {since}" if schema.since_version < since else None


@dataclass(frozen=True)
class Call:
    """What a lowering knows of its node. Index it for an attribute; the schema's defaults are filled in."""

    op_type: str
    label: str
    version: int
    attributes: dict[str, Any]
    layout: Layout | None
    output_types: tuple[np.dtype, ...]
    outputs_used: tuple[bool, ...]

    @staticmethod
    def of(node: ir.Node, layout: Layout | None = None) -> Call:
        schema = schema_of(node)
        assert schema is not None
        types, used = tuple(map(dtype_of, node.outputs)), tuple(map(is_used, node.outputs))
        return Call(
            node.op_type, label_of(node), schema.since_version, attributes_of(node), layout, types, used
        )

    def __getitem__(self, name: str) -> Any:
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def choice(self, name: str, *choices: Any) -> Any:
        """An attribute that must be one of `choices`. The first stands in where this version lacks it."""
        value = self.get(name, choices[0])
        require(value in choices, f"{name} is {value!r}; it can be {', '.join(map(str, choices))}")
        return value

    def wants(self, output: int) -> bool:
        return output < len(self.outputs_used) and self.outputs_used[output]


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    normal = [axis_of(axis, rank) for axis in axes]
    require(len(set(normal)) == len(normal), f"the axes {list(axes)} repeat")
    return normal


def integers(tensor: Tensor) -> list[int]:
    """The values of a deciding input."""
    return tensor.array().reshape(-1).tolist()
