"""One row of the matrix: a node, and how to make its inputs."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tercet import dtypes
from tercet.parity import loops
from tercet.parity.inputs import Input


def _compact(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


@dataclass(frozen=True, eq=False)
class Case:
    op_type: str
    opset: int
    inputs: tuple[Input, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    outputs: int = 1
    # The operator only moves or selects values, so floats too must be equal.
    exact: bool = False
    # The node reads views that start one element into their buffers. Needs opset 10.
    unaligned: bool = False

    @property
    def dtype(self) -> np.dtype:
        return self.inputs[0].dtype

    @property
    def has_layout(self) -> bool:
        """Only tensors with a batch axis, a channel axis and 1 to 3 spatial axes can be channels-last."""
        return 3 <= len(self.inputs[0].shape) <= 5

    @cached_property
    def name(self) -> str:
        """Says all that the case is, without spaces."""
        parts = [f"{self.op_type}{self.opset}", dtypes.name_of(self.dtype)]
        parts += [given.label for given in self.inputs if given.label]
        parts += [f"{name}={_compact(value)}" for name, value in self.attributes.items()]
        parts += [f"outputs={self.outputs}"] * (self.outputs > 1) + ["unaligned"] * self.unaligned
        return "-".join(parts)

    @cached_property
    def arrays(self) -> list[np.ndarray]:
        """The node's inputs, channels first. The name is the seed, so other rows do not change them."""
        random = np.random.default_rng(zlib.crc32(self.name.encode()))
        return [given.make(random) for given in self.inputs]

    @cached_property
    def expected(self) -> list[np.ndarray]:
        """What the plain loops give."""
        return loops.evaluate(self.op_type, self.opset, self.arrays, self.attributes)[: self.outputs]

    def __repr__(self) -> str:
        return self.name
