"""Sequences and optionals. They are Python lists and None, so these run on the host and move no tensor data."""

from typing import Any

import numpy as np

from tercet.errors import require
from tercet.ops.definition import Call, axis_of, host_operator


def _position(position: np.ndarray, length: int, may_append: bool = False) -> int:
    require(position.size == 1, "position must be a scalar")
    index = position.item()
    require(-length <= index < length + may_append, f"position {index} is out of range for {length} tensors")
    return index + length if index < 0 else index


@host_operator("Identity", "Optional")
def wrap(call: Call, value: Any = None) -> Any:
    return value


@host_operator("OptionalHasElement")
def optional_has_element(call: Call, value: Any = None) -> np.ndarray:
    return np.array(value is not None)


@host_operator("OptionalGetElement")
def optional_get_element(call: Call, value: Any) -> Any:
    require(value is not None, "the optional is empty")
    return value


@host_operator("SequenceEmpty", "SequenceConstruct")
def sequence_construct(call: Call, *tensors: np.ndarray) -> list:
    return list(tensors)


@host_operator("SequenceLength")
def sequence_length(call: Call, sequence: list) -> np.ndarray:
    return np.array(len(sequence), np.int64)


@host_operator("SequenceAt")
def sequence_at(call: Call, sequence: list, position: np.ndarray) -> np.ndarray:
    return sequence[_position(position, len(sequence))]


@host_operator("SequenceInsert")
def sequence_insert(
    call: Call, sequence: list, tensor: np.ndarray, position: np.ndarray | None = None
) -> list:
    index = len(sequence) if position is None else _position(position, len(sequence), may_append=True)
    return [*sequence[:index], tensor, *sequence[index:]]


@host_operator("SequenceErase")
def sequence_erase(call: Call, sequence: list, position: np.ndarray | None = None) -> list:
    index = _position(np.array(-1) if position is None else position, len(sequence))
    return sequence[:index] + sequence[index + 1 :]


@host_operator("ConcatFromSequence")
def concat_from_sequence(call: Call, sequence: list) -> np.ndarray:
    require(sequence, "the sequence is empty")
    stacks = call.choice("new_axis", 0, 1)
    return (np.stack if stacks else np.concatenate)(
        sequence, axis_of(call["axis"], sequence[0].ndim + stacks)
    )


@host_operator("SplitToSequence")
def split_to_sequence(call: Call, x: np.ndarray, split: np.ndarray | None = None) -> list:
    axis = axis_of(call["axis"], x.ndim)
    extent = x.shape[axis]
    if split is None or split.ndim == 0:
        each = 1 if split is None else split.item()
        require(each > 0, "split must be positive")
        ends = list(range(each, extent + each, each))
    else:
        require(
            split.ndim == 1 and (split >= 0).all() and split.sum() == extent, f"split must add up to {extent}"
        )
        ends = np.cumsum(split).tolist()
    parts = np.split(x, ends, axis)[:-1]
    parts = [part.squeeze(axis) for part in parts] if split is None and not call["keepdims"] else parts
    # Kernels read a sequence's tensors through raw pointers.
    return [np.require(part, requirements="C") for part in parts]
