"""The shapes to compile for: those that the model declares, narrowed by the option `reshape_input`."""

import re

import onnx_ir as ir

from ov_ep.recipe import PartialShape
from tercet.errors import InputError, OptionError
from tercet.feeds import declared_shape
from tercet.provider import Provider
from tercet.tensor import Shape

# By the name of a model's input, the least and the greatest extent of each axis.
Bounds = dict[str, tuple[tuple[int, int], ...]]

_EXTENT = r"\d{1,9}(?:\.\.\d{1,9})?"
_ENTRY = rf"([^\[\],]+)\[({_EXTENT}(?:,{_EXTENT})*)\]"


def parse_bounds(provider: Provider) -> Bounds:
    """ONNX Runtime's syntax: `image[1,3,224,224],tokens[1,1..512]`."""
    given = provider.options.get("reshape_input", "")
    text = re.sub(r"\s*([\[\],])\s*", r"\1", str(given).strip())
    bounds = {
        name: tuple((int(e.split("..")[0]), int(e.split("..")[-1])) for e in extents.split(","))
        for name, extents in re.findall(_ENTRY, text)
    }
    is_ordered = all(low <= high for shape in bounds.values() for low, high in shape)
    if text and not (re.fullmatch(rf"{_ENTRY}(,{_ENTRY})*", text) and is_ordered):
        raise OptionError(
            f"{provider.name} option 'reshape_input' is {given!r}; it must be like 'x[1,3,224,224],y[1..8,16]'"
        )
    return bounds


def check_names(bounds: Bounds, graph: ir.Graph) -> None:
    inputs = {value.name: declared_shape(value) for value in graph.inputs}
    for name, shape in bounds.items():
        if name not in inputs:
            raise OptionError(f"'reshape_input' names {name!r}, and the model's inputs are {list(inputs)}")
        declared = inputs[name]
        if declared is not None and not (len(declared) == len(shape) and all(map(_allows, shape, declared))):
            raise OptionError(f"'reshape_input' does not suit input {name!r}, whose shape is {declared}")


def _allows(bound: tuple[int, int], extent: int | str | None) -> bool:
    return not isinstance(extent, int) or bound[0] <= extent <= bound[1]


def partial_shape(value: ir.Value, bounds: Bounds) -> PartialShape | None:
    declared = declared_shape(value)
    fixed = None if declared is None else tuple(e if isinstance(e, int) else None for e in declared)
    if not value.is_graph_input() or value.name not in bounds:
        return fixed
    narrowed = [low if low == high else (low, high) for low, high in bounds[value.name]]
    return tuple(given if e is None else e for given, e in zip(narrowed, fixed or [None] * len(narrowed)))


def generalised(value: ir.Value, shape: Shape, bounds: Bounds) -> PartialShape:
    """`shape` without the extents that are left free."""
    partial = partial_shape(value, bounds)
    if partial is None or len(partial) != len(shape):
        return (None,) * len(shape)
    return tuple(free if isinstance(free, tuple) or free == e else None for e, free in zip(shape, partial))


def require_within(value: ir.Value, shape: Shape, bounds: Bounds) -> None:
    allowed = bounds.get(value.name or "") if value.is_graph_input() else None
    if allowed and not (len(allowed) == len(shape) and all(map(_allows, allowed, shape))):
        spelt = ", ".join(str(low) if low == high else f"{low}..{high}" for low, high in allowed)
        raise InputError(
            f"input {value.name!r} has shape {list(shape)}, and 'reshape_input' allows [{spelt}]"
        )
