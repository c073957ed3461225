"""What the core asks of an execution provider."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from tercet.errors import OptionError, ProviderError
from tercet.memory import DeviceMemory
from tercet.options import SessionOptions
from tercet.tensor import Layout

# Host values are C-contiguous NumPy arrays. A region never changes its inputs, and its outputs are new.
#
# The regions of a provider that has a `memory` also take row-major `DeviceArray`s in it, except as deciding
# inputs, and may get a second argument: a `Target` for each output. A target is a wish. A region that
# cannot write to an array, as when its shape or type is wrong, returns a new one, on the device or the host.
# Work on results that stay on the device may still be running, until `memory.finish()`.
CompiledRegion = Callable[[Sequence[Any]], list[Any]]


@dataclass(eq=False)
class Region:
    """Nodes, in execution order, that one provider runs as a unit. Constants are not among the inputs."""

    provider: Provider
    nodes: list[ir.Node] = field(default_factory=list)
    inputs: list[ir.Value] = field(default_factory=list)
    outputs: list[ir.Value] = field(default_factory=list)
    # Nodes that only compute shapes. Binding evaluates them on the host.
    shape_nodes: set[ir.Node] = field(default_factory=set)
    # Inputs whose values, and not only their shapes, decide the plan. They arrive on the host.
    deciding_inputs: set[ir.Value] = field(default_factory=set)
    layouts: dict[ir.Node, Layout] = field(default_factory=dict)
    # Why the CPU provider has had to run it instead, for the latest inputs that its own provider gave up on.
    fallback: str | None = None


class Provider(ABC):
    """The constructor raises OptionError for a bad option, and ProviderError if it cannot run here."""

    name: ClassVar[str]
    # False for a provider that lays tensors out by itself.
    takes_layouts: ClassVar[bool] = True
    # Where its regions can read and write arrays other than the host's.
    memory: DeviceMemory | None = None
    # The 16-bit type that the user lets its regions use in place of float32.
    narrow_type: np.dtype | None = None
    # Whether it runs a transposed `Conv` primitive. The others get one convolution for each phase.
    takes_transposed_conv: ClassVar[bool] = False
    # Whether `supports` is also asked about cold operators. Each that it takes is a region of its own.
    takes_cold: ClassVar[bool] = False

    def __init__(self, options: Mapping[str, Any], session_options: SessionOptions) -> None:
        self.options = dict(options)
        self.session_options = session_options

    @abstractmethod
    def supports(self, node: ir.Node) -> str | None:
        """None for yes, or the reason why not. The core has a definition of the node, and has checked it."""

    @abstractmethod
    def compile(self, region: Region) -> CompiledRegion:
        """A thread-safe function from the region's inputs to its outputs."""

    def declines(self, region: Region) -> str | None:
        """Why a region that borders on another provider's is not worth taking, if it is not."""
        return None

    @classmethod
    def open_memory(cls, device_type: str, device_id: int) -> DeviceMemory:
        """The memory of a device that `registry` lists for this provider, for values made outside a session."""
        raise ProviderError(f"{cls.name} cannot hold values on {device_type}")

    def close(self) -> None:  # noqa: B027
        """Gives back what dropping the compiled regions would not. They are not called afterwards."""

    def layout_for(self, node: ir.Node) -> Layout | None:
        """The layout for a layout-sensitive node, or None to take its input as it comes."""
        return None

    def reject_unknown_options(self, known: Collection[str], ignored: Collection[str] = ()) -> None:
        """`ignored` are ONNX Runtime's options that have no meaning here."""
        for key in self.options:
            if key not in known and key not in ignored:
                raise OptionError(f"{self.name} has no option {key!r}; it has {', '.join(sorted(known))}")

    def choice(self, key: str, choices: Sequence[str]) -> str:
        """An option that is one of `choices`, in either case. The first is the default."""
        given = self.options.get(key, choices[0])
        for choice in choices:
            if str(given).lower() == choice.lower():
                return choice
        raise OptionError(f"{self.name} option {key!r} is {given!r}; it can be {', '.join(choices)}")

    def flag(self, key: str, default: bool = False) -> bool:
        """A yes-or-no option. ONNX Runtime users write these as strings too."""
        return self.choice(key, (str(default), str(not default), "0", "1")) in ("True", "1")

    def count(self, key: str) -> int:
        """An option that is a whole number, 0 by default."""
        given = self.options.get(key, 0)
        if not str(given).isdecimal():
            raise OptionError(f"{self.name} option {key!r} is {given!r}; it must be a whole number")
        return int(given)
