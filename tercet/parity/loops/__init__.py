"""Each operator as plain loops over the ONNX specification, in float64 and unbounded integers.

They share nothing with `tercet.ops`, so that a fault in the providers' common geometry shows up here.
Each takes the node's inputs in order, and its attributes by name.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tercet.parity.loops import pooling, sampling, scatter

LOOPS: dict[str, Callable[..., Any]] = {
    "MaxPool": pooling.max_pool,
    "AveragePool": pooling.average_pool,
    "LpPool": pooling.lp_pool,
    "GlobalMaxPool": pooling.global_max_pool,
    "GlobalAveragePool": pooling.global_average_pool,
    "GlobalLpPool": pooling.global_lp_pool,
    "MaxUnpool": scatter.max_unpool,
    "Scatter": scatter.scatter_elements,
    "ScatterElements": scatter.scatter_elements,
    "ScatterND": scatter.scatter_nd,
    "TensorScatter": scatter.tensor_scatter,
    "RoiAlign": sampling.roi_align,
    "GridSample": sampling.grid_sample,
}

# Behaviour of old versions that later ones spell as an attribute.
_IMPLIED = {("RoiAlign", range(10, 16)): {"coordinate_transformation_mode": "output_half_pixel"}}


def evaluate(
    op_type: str, opset: int, inputs: Sequence[np.ndarray], attributes: Mapping[str, Any]
) -> list[np.ndarray]:
    """Every output that the operator can have."""
    for (name, opsets), implied in _IMPLIED.items():
        if name == op_type and opset in opsets:
            attributes = {**implied, **attributes}
    result = LOOPS[op_type](*inputs, **attributes)
    return list(result) if isinstance(result, tuple) else [result]
