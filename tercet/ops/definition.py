"""The table of operator definitions."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from tercet.errors import require
from tercet.graph.nodes import attributes_of, capture_count, dtype_of, inputs_of, is_used, label_of, schema_of
from tercet.graph.types import is_tensor
from tercet.primitives import Primitive
from tercet.tensor import Layout, Tensor

# Called with a Trace, a Call and one Tensor for each input; None stands for one that is left out.
Lowering = Callable[..., Tensor | Sequence[Tensor]]
# Called with a Call and one value for each input, which it must not change. A tuple is several outputs.
HostFunction = Callable[..., Any]
F = TypeVar("F", bound=Callable)


class LayoutRole(enum.Enum):
    NONE = enum.auto()  # its result is row-major
    FOLLOWS = enum.auto()  # its result lies as its largest input does
    GROWS = (
        enum.auto()
    )  # the same, and it is told of NHWC, which an input of one pixel or channel does not show
    REDUCES = enum.auto()  # the axes that it leaves lie as they did
    GATHERS = enum.auto()  # the same, with the axes of its indices in place of `axis`
    SORTS = enum.auto()  # it needs `axis` innermost
    RESHAPES = enum.auto()  # its result is a view if the strides allow one, and else a row-major copy
    SENSITIVE = enum.auto()  # it has one schedule for NCHW and one for NHWC
    ANY_STRIDES = enum.auto()  # it follows its input, unless the provider asks for a layout
    TRANSPOSES = enum.auto()


@dataclass(frozen=True)
class Definition:
    """One way to run an operator: lowered to primitives by `lower`, or on the host by `run`."""

    lower: Lowering | None = None
    run: HostFunction | None = None
    # The oldest version of the operator that it covers.
    since: int = 1
    # Why it cannot take a valid node, if that is so. The operator's next definition is then asked.
    refuses: Callable[[ir.Node], str | None] = lambda node: None

    layout_role: LayoutRole = LayoutRole.NONE
    # Positions of the inputs whose values the lowering reads, with `Tensor.array`.
    deciding_inputs: tuple[int, ...] = ()
    reads_only_shape: bool = False
    # The primitives other than Map that the lowering may emit, so that a provider can say no ahead of time.
    needs: tuple[type[Primitive], ...] = ()

    # `run` leaves the arithmetic to NumPy or onnx.reference.
    is_cold: bool = False
    # For control flow: types the bodies' inputs, simplifies them with the function given, and types the outputs.
    type_bodies: Callable[[ir.Node, Callable[[ir.Graph], None]], None] | None = None


# By "Name", or by "domain.Name" outside ONNX's own domain. Lowerings come first.
DEFINITIONS: dict[str, list[Definition]] = {}
EXPANSIONS: dict[str, Callable[[ir.Node], str]] = {}


def _registrar(names: Sequence[str], role: str, traits: dict[str, Any]) -> Callable[[F], F]:
    def register(function: F) -> F:
        for name in names:
            DEFINITIONS.setdefault(name, []).append(Definition(**{role: function}, **traits))  # type: ignore[arg-type]
            DEFINITIONS[name].sort(key=lambda definition: (definition.lower is None, definition.is_cold))
        return function

    return register


def operator(*names: str, **traits: Any) -> Callable[[F], F]:
    return _registrar(names, "lower", traits)


def host_operator(*names: str, **traits: Any) -> Callable[[F], F]:
    return _registrar(names, "run", traits)


def expansion(*names: str) -> Callable[[F], F]:
    """Defines operators by a function in ONNX text, made for each node. It is tried after any definitions.

    This is how one operator spans two plans, as it must when its output's shape depends on its data.
    """

    def register(function: F) -> F:
        EXPANSIONS.update(dict.fromkeys(names, function))
        return function

    return register


def name_of(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def refusal_of(node: ir.Node) -> str | None:
    """Why there is no definition for this operator at this version, if there is none."""
    schema, name = schema_of(node), name_of(node)
    if schema is None and not node.domain:
        return f"{name} is not an ONNX operator at opset {node.version}"
    if name == "Constant":
        return None
    if schema is None or name not in DEFINITIONS:
        return f"{name} is not supported"
    since = min(definition.since for definition in DEFINITIONS[name])
    return f"{name} is supported from opset {since}" if schema.since_version < since else None


def choose_definition(node: ir.Node) -> str | None:
    """Picks the first definition that takes the node, whose values are typed by now. Else says why none does."""
    schema, reasons = schema_of(node), []
    assert schema is not None
    for definition in DEFINITIONS[name_of(node)]:
        if definition.since > schema.since_version:
            continue
        is_misfit = definition.lower and not all(map(is_tensor, (*inputs_of(node), *node.outputs)))
        reasons.append("it takes only tensors" if is_misfit else definition.refuses(node))
        if reasons[-1] is None:
            node.meta["definition"] = definition
            return None
    return reasons[-1]


def definition_of(node: ir.Node) -> Definition:
    return node.meta["definition"]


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
    # Strings reach a lowering as int64 tensors, and this tells them apart. None for an input that is left out.
    input_types: tuple[np.dtype | None, ...]
    captures: int
    # A host operator has one Call for all its runs, and may keep here what it works out from the attributes.
    memo: dict[Any, Any] = field(default_factory=dict, compare=False)

    @staticmethod
    def of(node: ir.Node, layout: Layout | None = None) -> Call:
        schema = schema_of(node)
        assert schema is not None
        given = tuple(None if value is None else dtype_of(value) for value in node.inputs)
        types, used = tuple(map(dtype_of, node.outputs)), tuple(map(is_used, node.outputs))
        return Call(
            node.op_type,
            label_of(node),
            schema.since_version,
            attributes_of(node),
            layout,
            types,
            used,
            given,
            capture_count(node),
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

    def split_captures(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        own = len(inputs) - self.captures
        return inputs[:own], inputs[own:]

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
