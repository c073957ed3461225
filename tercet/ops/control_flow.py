"""If, Loop and Scan. The host steers; each body is a graph that is partitioned like any other.

A body is called with its own inputs and then the values that it captures.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tercet.errors import ModelError, require
from tercet.graph.nodes import attributes_of, capture_count, label_of, own_inputs
from tercet.graph.types import is_tensor, type_name
from tercet.ops.definition import Call, axis_of, host_operator

Simplify = Callable[[ir.Graph], None]


def _expect(node: ir.Node, condition: object, cause: str) -> None:
    if not condition:
        raise ModelError(f"{label_of(node)}: {cause}")


def _type_body(node: ir.Node, name: str, types: Sequence[Any], simplify: Simplify) -> list[ir.Value]:
    """Gives the body's own inputs these types, simplifies it, and returns its outputs."""
    body = node.attributes[name].value
    count = len(body.inputs) - capture_count(node)
    _expect(node, count == len(types), f"{name} has {count} inputs, and must have {len(types)}")
    for value, kind in zip(body.inputs, types):
        # Shapes may change from one iteration to the next, whatever the file declares.
        value.type, value.shape = value.type if isinstance(value.type, ir.OptionalType) else kind, None
    # All that is left to go by for the stacked outputs of a loop that runs no iteration.
    body.meta["declared_shapes"] = [value.shape for value in body.outputs]
    simplify(body)
    return list(body.outputs)


def _held(kind: Any) -> Any:
    return kind.elem_type if isinstance(kind, ir.OptionalType) else kind


def _same_type(node: ir.Node, a: Any, b: Any, what: str) -> None:
    _expect(
        node, _held(a) == _held(b), f"{what} is {type_name(a)} in one place and {type_name(b)} in another"
    )


def _type_if(node: ir.Node, simplify: Simplify) -> None:
    branches = [_type_body(node, name, [], simplify) for name in ("then_branch", "else_branch")]
    _expect(node, all(len(b) == len(node.outputs) for b in branches), "each branch must give every output")
    for value, a, b in zip(node.outputs, *branches):
        _same_type(node, a.type, b.type, "an output")
        value.type = b.type if isinstance(b.type, ir.OptionalType) else a.type
        is_alike = a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape)
        value.shape = (
            ir.Shape([m if m == n else None for m, n in zip(a.shape, b.shape)]) if is_alike else None
        )  # type: ignore[arg-type]


def _scalar(value: np.ndarray, name: str) -> Any:
    require(value.size == 1, f"{name} must have one element")
    return value.item()


@host_operator("If", type_bodies=_type_if)
def if_(call: Call, condition: np.ndarray, *captured: Any) -> tuple:
    return tuple(call["then_branch" if _scalar(condition, "the condition") else "else_branch"](captured))


def _type_iteration(node: ir.Node, states: Sequence[Any], results: Sequence[ir.Value]) -> None:
    """`results` are the body's new states and then what it adds to each stacked output."""
    _expect(
        node,
        len(states) <= len(results) and len(node.outputs) <= len(results),
        "the body has too few outputs",
    )
    for state, result in zip(states, results):
        _same_type(node, state, result.type, "a carried value")
    _expect(node, all(map(is_tensor, results[len(states) :])), "only tensors can be stacked")
    for value, result in zip(node.outputs, results):
        value.type, value.shape = result.type, None


def _type_loop(node: ir.Node, simplify: Simplify) -> None:
    _expect(node, None not in own_inputs(node)[2:], "a carried value is missing")
    states = [value.type for value in own_inputs(node)[2:] if value]
    counters = [ir.TensorType(ir.DataType.INT64), ir.TensorType(ir.DataType.BOOL)]
    results = _type_body(node, "body", counters + states, simplify)
    _expect(node, results and results[0].type == counters[1], "the body must first give a bool condition")
    _type_iteration(node, states, results[1:])


def _stack(body: Any, first: int, steps: list[list[np.ndarray]]) -> list[np.ndarray]:
    """The body's outputs from `first` on, each stacked over the steps."""
    if not steps:
        return [np.empty((0, *shape), dtype) for shape, dtype in body.output_hints[first:]]
    columns = list(zip(*steps))
    require(
        all(len({a.shape for a in c}) == 1 for c in columns), "a stacked output changes shape between steps"
    )
    return [np.stack(column) for column in columns]


@host_operator("Loop", type_bodies=_type_loop)
def loop(call: Call, *inputs: Any) -> tuple:
    own, captured = call.split_captures(inputs)
    (trips, condition), states = (*own, None, None)[:2], list(own[2:])
    limit = float("inf") if trips is None else _scalar(trips, "the trip count")
    going = np.array(True) if condition is None else condition
    body, count = call["body"], len(states)
    steps: list[list[np.ndarray]] = []
    iteration = 0
    # As in ONNX Runtime, the body's condition ends the loop even if the node was given none.
    while iteration < limit and _scalar(going, "the condition"):
        going, *results = body([np.array(iteration, np.int64), going, *states, *captured])
        states = results[:count]
        steps += [results[count:]] if results[count:] else []
        iteration += 1
    return (*states, *_stack(body, 1 + count, steps))


def _type_scan(node: ir.Node, simplify: Simplify) -> None:
    # Version 8 starts with the optional sequence lengths.
    inputs = own_inputs(node)[(node.version or 0) < 9 :]
    scanned = attributes_of(node)["num_scan_inputs"]
    _expect(node, 0 < scanned <= len(inputs), f"num_scan_inputs is {scanned}, with {len(inputs)} inputs")
    types = [value.type for value in inputs if value]
    _type_iteration(node, types[:-scanned], _type_body(node, "body", types, simplify))


def _per_tensor(call: Call, name: str, count: int) -> Sequence[int]:
    values = call.get(name) or [0] * count
    require(len(values) == count, f"{name} must have {count} values")
    return values


def _scan(
    call: Call, inputs: Sequence[np.ndarray], captured: Sequence[Any], length: int | None = None
) -> list:
    body, scanned = call["body"], call["num_scan_inputs"]
    states, count = list(inputs[:-scanned]), len(inputs) - scanned
    directions = _per_tensor(call, "directions" if call.version < 9 else "scan_input_directions", scanned)
    sequences = [
        np.moveaxis(array, axis_of(axis, array.ndim), 0)[:length][:: -1 if backwards else 1]
        for array, axis, backwards in zip(
            inputs[count:], _per_tensor(call, "scan_input_axes", scanned), directions
        )
    ]
    require(len(set(map(len, sequences))) == 1, "the scanned inputs differ in length")
    steps = []
    for step in range(len(sequences[0])):
        results = body([*states, *(np.array(s[step, ...], order="C") for s in sequences), *captured])
        states = results[:count]
        steps.append(results[count:])
    stacked = _stack(body, count, steps)
    settings = (_per_tensor(call, f"scan_output_{name}", len(stacked)) for name in ("axes", "directions"))
    return states + [
        np.moveaxis(array[:: -1 if backwards else 1], 0, axis_of(axis, array.ndim))
        for array, axis, backwards in zip(stacked, *settings)
    ]


@host_operator("Scan", type_bodies=_type_scan)
def scan(call: Call, *inputs: Any) -> tuple:
    own, captured = call.split_captures(inputs)
    if call.version >= 9:
        return tuple(_scan(call, own, captured))
    lengths, *batched = own
    require(batched[-1].ndim >= 2, "a scanned input needs a batch axis and a sequence axis")
    batch, longest = batched[-1].shape[:2]
    lengths = np.full(batch, longest) if lengths is None else lengths
    require(
        batch and all(a.shape[:1] == (batch,) for a in (lengths, *batched)), "the inputs need one batch size"
    )
    require(
        lengths.ndim == 1 and ((lengths > 0) & (lengths <= longest)).all(),
        "a sequence length is out of range",
    )
    count = len(batched) - call["num_scan_inputs"]
    samples = []
    for sample, length in enumerate(lengths):
        results = _scan(call, [array[sample, ...] for array in batched], captured, length)
        padded = [np.pad(a, [(0, longest - length)] + [(0, 0)] * (a.ndim - 1)) for a in results[count:]]
        samples.append(results[:count] + padded)
    return tuple(_stack(call["body"], 0, samples))


def _type_sequence_map(node: ir.Node, simplify: Simplify) -> None:
    types = [ir.TensorType(value.dtype) for value in own_inputs(node) if value and value.dtype]
    results = _type_body(node, "body", types, simplify)
    _expect(
        node,
        len(results) == len(node.outputs) and all(map(is_tensor, results)),
        "the body must give a tensor for each output",
    )
    for value, result in zip(node.outputs, results):
        value.type, value.shape = ir.SequenceType(result.type), None  # type: ignore[arg-type]


@host_operator("SequenceMap", type_bodies=_type_sequence_map)
def sequence_map(call: Call, *inputs: Any) -> tuple:
    own, captured = call.split_captures(inputs)
    require(all(len(v) == len(own[0]) for v in own if isinstance(v, list)), "the sequences differ in length")
    steps = [
        call["body"]([*(v[i] if isinstance(v, list) else v for v in own), *captured])
        for i in range(len(own[0]))
    ]
    return tuple([step[output] for step in steps] for output in range(len(call.output_types)))
