"""Reads a model from a path, bytes or a ModelProto into the IR."""

import os
from collections.abc import Mapping
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from tercet.errors import ModelError, UnsupportedError
from tercet.graph.adapt import adapted
from tercet.graph.external_data import ExternalFiles
from tercet.graph.nodes import array_of, label_of, set_constant
from tercet.graph.types import type_from_proto

ModelSource = str | os.PathLike | bytes | bytearray | memoryview | onnx.ModelProto

# The newest opset whose operator definitions have been read against ours.
NEWEST_OPSET = 29
_MAX_PROTOBUF_BYTES = 2**31


def load(source: ModelSource) -> ir.Model:
    """A sorted graph in which every node knows its opset and every initializer is a NumPy array."""
    path = Path(os.fsdecode(source)) if isinstance(source, str | os.PathLike) else None
    subject = f"model {str(path)!r}" if path else "the model"
    try:
        model = _deserialize(_parse(path or source))
        opsets, files = _set_versions(model.graph, {}), ExternalFiles(path.parent if path else None)
        for function in model.functions.values():
            _set_versions(function, opsets)
        for graph in (model.graph, *(function.graph for function in model.functions.values())):
            _check_structure(graph)
            _read_tensors(graph, files)
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"cannot load {subject}: {error}") from None
    return model


def _parse(source: ModelSource) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        return source
    if isinstance(source, Path):
        try:
            if source.stat().st_size >= _MAX_PROTOBUF_BYTES:
                raise ModelError("it is over 2 GB, which no ONNX file is; larger models use external data")
            source = source.read_bytes()
        except (OSError, ValueError) as error:
            raise ModelError(getattr(error, "strerror", None) or str(error)) from None
    if not isinstance(source, bytes | bytearray | memoryview):
        raise ModelError(f"expected a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    try:
        proto = onnx.ModelProto.FromString(bytes(source))
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.HasField("graph"):
        raise ModelError(f"it is not an ONNX model: {_what_it_is(bytes(source[:256]))}")
    return proto


def _what_it_is(start: bytes) -> str:
    if not start:
        return "it is empty"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull` to fetch the file itself"
    if b"<html" in start.lower() or b"<!doctype html" in start.lower():
        return "it is an HTML page; download the raw file instead"
    if start.startswith(b"PK\x03\x04"):
        return "it is a zip archive, such as a PyTorch checkpoint"
    return "it is truncated, damaged or in another format"


def _deserialize(proto: onnx.ModelProto) -> ir.Model:
    if not proto.HasField("graph"):
        raise ModelError("it has no graph")
    holdable = adapted(proto)
    try:
        model = ir.serde.deserialize_model(holdable)
        # The IR has no maps, and lets an output's declaration replace that of the same input.
        for value, declared in zip(model.graph.inputs, proto.graph.input):
            value.type = type_from_proto(declared.type)
            is_tensor = declared.type.HasField("tensor_type")
            value.shape = ir.serde.deserialize_type_proto_for_shape(declared.type) if is_tensor else None
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError(f"it is not valid ONNX: {str(cause)[:300]!r}") from None
    return model


def _set_versions(graph: ir.Graph | ir.Function, inherited: Mapping[str, int]) -> dict[str, int]:
    opsets = {**inherited, **{"" if d == "ai.onnx" else d: v for d, v in graph.opset_imports.items()}}
    if opsets.get("", 0) > NEWEST_OPSET:
        raise UnsupportedError(f"it uses opset {opsets['']}, and the newest supported is {NEWEST_OPSET}")
    for node in graph.all_nodes():
        # As in ONNX Runtime, another domain need not be imported.
        node.version = opsets.get(node.domain, 1 if node.domain else 0)
        if not 0 < node.version < 2**31:
            raise ModelError(f"{label_of(node)} is in domain {node.domain!r}, for which there is no opset")
    return opsets


def _check_structure(graph: ir.Graph) -> None:
    def is_undefined(value: ir.Value) -> bool:
        return value.producer() is None and not value.is_graph_input() and not value.is_initializer()

    for node in graph.all_nodes():
        for value in node.inputs:
            if value is not None and is_undefined(value):
                raise ModelError(f"{label_of(node)} reads {value.name!r}, which nothing defines")
    for value in (value for each in (graph, *graph.subgraphs()) for value in each.outputs):
        if is_undefined(value):
            raise ModelError(f"nothing defines the output {value.name!r}")
    try:
        graph.sort()
    except ValueError:
        raise ModelError("its graph has a cycle") from None


def _read_tensors(graph: ir.Graph, files: ExternalFiles) -> None:
    def read(tensor: ir.TensorProtocol, owner: str) -> ir.Value:
        holder = ir.Value(name=tensor.name)
        try:
            set_constant(
                holder, files.read(tensor) if isinstance(tensor, ir.ExternalTensor) else array_of(tensor)
            )
        except (ValueError, TypeError, AssertionError, OverflowError) as error:
            raise ModelError(f"the data of {owner} does not match its type and shape ({error})") from None
        return holder

    for each in (graph, *graph.subgraphs()):
        for value in each.initializers.values():
            assert value.const_value is not None
            holder = read(value.const_value, f"initializer {value.name!r}")
            value.const_value, value.type = holder.const_value, holder.type
            # An input that overrides it may have any shape that was declared.
            value.shape = value.shape if value.is_graph_input() else holder.shape
    for node in graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                tensor = read(attribute.value, label_of(node)).const_value
                node.attributes[name] = ir.Attr(name, attribute.type, tensor)
