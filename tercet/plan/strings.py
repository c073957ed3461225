"""Strings pass through kernels as int64 positions in a table, so moving them needs no kernel of its own."""

from collections.abc import Sequence

import numpy as np

from tercet.dtypes import INT64, STRING
from tercet.graph.nodes import dtype_of
from tercet.provider import CompiledRegion, Region


def stored_as(dtype: np.dtype) -> np.dtype:
    return INT64 if dtype == STRING else dtype


def _append(table: list[np.ndarray], array: np.ndarray) -> np.ndarray:
    if array.dtype != STRING:
        return array
    start = sum(len(part) for part in table)
    table.append(array.reshape(-1))
    return np.arange(start, start + array.size, dtype=INT64).reshape(array.shape)


class StringTable:
    def __init__(self, region: Region) -> None:
        self._is_string = [dtype_of(value) == STRING for value in region.outputs]
        self._has_string_inputs = any(dtype_of(value) == STRING for value in region.inputs)
        # Position 0 is the empty string, so that padding with zeros means the same for strings.
        self._constants = [np.array([""], STRING)]

    def add_constant(self, array: np.ndarray) -> np.ndarray:
        return _append(self._constants, array)

    def wrap(self, run: CompiledRegion) -> CompiledRegion:
        if not (self._has_string_inputs or any(self._is_string)):
            return run

        def run_with_strings(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
            parts = list(self._constants)
            outputs = run([_append(parts, array) for array in inputs])
            table = np.concatenate(parts)
            return [
                table[output.reshape(-1)].reshape(output.shape) if is_string else output
                for output, is_string in zip(outputs, self._is_string)
            ]

        return run_with_strings
