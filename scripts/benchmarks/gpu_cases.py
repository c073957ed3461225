"""Which benchmarks gpu_check runs, and their inputs."""

import functools
import math
from typing import NamedTuple

import numpy as np

from benchmarks.kernel_cases import CASES, Case, Shape
from benchmarks.whole_models import MODELS

# About twice the L2 cache of an H100.
LARGE_BYTES = 96 << 20
# By stage.
MODEL_DTYPES = {"models": "float32", "models16": "float16"}
TINY_NETWORK = "tiny"
_CASES = {case.name: case for case in CASES}
# One for each operator, and each rank and kind of output that PyTorch is called differently for.
_REHEARSED = (
    "SegNet encoder, indices",
    "SincNet audio",
    "C3D video",
    "Inception v3 branch",
    "L2 pooling",
    "ResNet head",
    "PointNet",
    "GCN on a small graph",
    "One-hot labels",
    "Expert outputs",
    "KV cache, prefill",
    "SegNet decoder",
    "RoiAlign max",
    "PWC-Net feature warp",
)


class KernelVariant(NamedTuple):
    case_name: str
    layout: str
    dtype: str
    # "listed", "large" or "tiny".
    size: str

    @property
    def case(self) -> Case:
        return _CASES[self.case_name]

    @property
    def name(self) -> str:
        return f"{self.case.op_type}: {self.case_name}, {self.layout}, {self.dtype}, {self.size}"

    def inputs(self) -> list[np.ndarray]:
        arrays = _inputs(self.case_name, self.size)
        return [a.astype(self.dtype, copy=False) if a.dtype.kind == "f" else a for a in arrays]


class ModelVariant(NamedTuple):
    network: str
    batch: int
    dtype: str

    @property
    def name(self) -> str:
        return f"{self.network}, batch {self.batch}, {self.dtype}"


Variant = KernelVariant | ModelVariant


@functools.lru_cache(maxsize=1)
def _inputs(case_name: str, size: str) -> list[np.ndarray]:
    case = _CASES[case_name]
    if size == "tiny":
        return case.inputs(_tiny(case.shape))
    inputs = case.inputs()
    if size == "large":
        factor = max(math.ceil(LARGE_BYTES / sum(array.nbytes for array in inputs)), 2)
        return case.inputs((factor * case.shape[0], *case.shape[1:]))
    return inputs


def _tiny(shape: Shape) -> Shape:
    limits = (24, 8) if len(shape) == 2 else (2, 8, 14, 14, 14)
    return tuple(map(min, shape, limits))


def variants(family: str, rehearsal: bool) -> list[Variant]:
    if family in MODEL_DTYPES:
        if rehearsal:
            return [ModelVariant(TINY_NETWORK, 2, dtype) for dtype in MODEL_DTYPES.values()]
        return [ModelVariant(name, batch, MODEL_DTYPES[family]) for name in MODELS for batch in (1, 32)]
    cases = [case for case in CASES if case.family == family]
    dtypes = ("float32", "float16") if family == "pooling" else ("float32",)
    if rehearsal:
        sample = [case for case in cases if case.name in _REHEARSED]
        return [
            KernelVariant(
                case.name, case.layouts[turn % len(case.layouts)], dtypes[turn % len(dtypes)], "tiny"
            )
            for turn, case in enumerate(sample)
        ]
    # At the listed sizes, the launch costs more than the bytes do, so a second type would add little.
    forms = [("float32", "listed"), *((dtype, "large") for dtype in dtypes)]
    return [
        KernelVariant(case.name, layout, *form) for case in cases for form in forms for layout in case.layouts
    ]


def has_unique_indices(case: Case, inputs: list[np.ndarray]) -> bool:
    """Whether `assume_unique_indices` would be a true promise for a scatter."""
    if case.op_type == "TensorScatter":
        return True
    indices = inputs[1]
    if case.op_type == "ScatterElements":
        axis = case.attributes.get("axis", 0)
    elif case.op_type == "ScatterND":
        indices, axis = np.ravel_multi_index(indices.T, inputs[0].shape[: indices.shape[-1]]), 0
    else:
        indices, axis = indices.ravel(), 0
    return bool(np.diff(np.sort(indices, axis=axis), axis=axis).all())
