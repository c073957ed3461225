"""How a cold operator is declared, and how it reaches onnx.reference."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from tercet import dtypes
from tercet.errors import NodeError, require
from tercet.ops.definition import Call, HostFunction, host_operator

ML = "ai.onnx.ml"


def cold(*names: str, **traits: Any) -> Callable[[HostFunction], HostFunction]:
    """Declares a function of a call and its inputs. It sees 16-bit floats as float32."""

    def register(function: HostFunction) -> HostFunction:
        @host_operator(*names, is_cold=True, **traits)
        def run(call: Call, *inputs: Any) -> Any:
            # As in a kernel, overflow and NaN are results and not warnings.
            with np.errstate(all="ignore"):
                try:
                    return function(call, *map(_widened, inputs))
                except MemoryError as error:
                    raise NodeError(str(error) or "it needs more memory than there is") from None

        return function

    return register


def _widened(value: Any) -> Any:
    is_half = isinstance(value, np.ndarray) and value.dtype in dtypes.HALVES
    return value.astype(np.float32) if is_half else value


def once_per_node(build: Callable[[Call], Any]) -> Callable[[Call], Any]:
    """For the tables that are made from a node's attributes."""

    @functools.wraps(build)
    def cached(call: Call) -> Any:
        if build not in call.memo:
            call.memo[build] = build(call)
        return call.memo[build]

    return cached


def scalar(array: np.ndarray, name: str) -> Any:
    require(array.size == 1, f"{name} must be a scalar")
    return array.item()


def reference(
    call: Call, *inputs: np.ndarray | None, domain: str = "", outputs: int = 1
) -> tuple[np.ndarray, ...]:
    """The node's results according to onnx.reference."""
    from onnx.reference import ReferenceEvaluator

    names = tuple("" if value is None else f"input{i}" for i, value in enumerate(inputs))
    try:
        if names not in call.memo:
            results = [f"output{i}" for i in range(outputs)]
            node = onnx.helper.make_node(call.op_type, names, results, domain=domain, **call.attributes)
            declared = [
                [onnx.ValueInfoProto(name=name) for name in each if name] for each in (names, results)
            ]
            graph = onnx.helper.make_graph([node], "cold", declared[0], declared[1])
            call.memo[names] = ReferenceEvaluator(graph, opsets={domain: call.version})
        return tuple(call.memo[names].run(None, {name: value for name, value in zip(names, inputs) if name}))
    except Exception as error:
        # The reference validates little, so any exception may be how it meets a bad input.
        raise NodeError(str(error.__cause__ or error) or type(error).__name__) from None
