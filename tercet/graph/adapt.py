"""Rewrites the valid ONNX that the IR cannot hold: maps, sparse constants, and bodies that return outer values."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

from tercet.errors import ModelError
from tercet.graph.types import holds_map

# The doc string of a node that is not the user's.
PLUMBING = "tercet: plumbing"
MAX_SPARSE_ELEMENTS = 1 << 29


def adapted(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model, or a changed copy of it."""
    if not any(map(_needs_adapting, _graphs(model))):
        return model
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for graph in list(_graphs(model)):
        for value in _map_values(graph):
            value.ClearField("type")
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
        for attribute in _sparse_attributes(graph):
            attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))
        for position, value in enumerate(_outer_outputs(graph) if graph is not model.graph else []):
            name = f"{value.name} (returned {position})"
            graph.node.append(onnx.helper.make_node("Identity", [value.name], [name], doc_string=PLUMBING))
            value.name = name
    return model


def _graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    holders: list[Any] = [model.graph, *model.functions]
    for holder in holders:
        holders += [a.g for node in holder.node for a in node.attribute if a.HasField("g")]
        if isinstance(holder, onnx.GraphProto):
            yield holder


def _needs_adapting(graph: onnx.GraphProto) -> bool:
    return bool(
        _map_values(graph) or graph.sparse_initializer or _sparse_attributes(graph) or _outer_outputs(graph)
    )


def _map_values(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    return [value for value in (*graph.input, *graph.output, *graph.value_info) if holds_map(value.type)]


def _sparse_attributes(graph: onnx.GraphProto) -> list[onnx.AttributeProto]:
    return [
        a
        for node in graph.node
        if node.op_type == "Constant"
        for a in node.attribute
        if a.name == "sparse_value"
    ]


def _outer_outputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    own = {value.name for value in (*graph.input, *graph.initializer)}
    own.update(name for node in graph.node for name in node.output)
    return [value for value in graph.output if value.name not in own]


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name = sparse.values.name
    if math.prod(sparse.dims) > MAX_SPARSE_ELEMENTS:
        raise ModelError(f"sparse tensor {name!r} has more than {MAX_SPARSE_ELEMENTS} elements")
    if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
        raise ModelError(f"sparse tensor {name!r} is in external data, which is not supported")
    try:
        values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
        dense = np.full(tuple(sparse.dims), "" if values.dtype == object else 0, values.dtype)
        dense[tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, dense.shape)] = values
    except (ValueError, TypeError, IndexError) as error:
        raise ModelError(f"sparse tensor {name!r} is not valid: {error}") from None
    return onnx.numpy_helper.from_array(dense, name)
