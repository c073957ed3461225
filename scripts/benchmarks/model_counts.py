"""What a model's CUDA plan launches and moves. These come from its steps, so nothing has to run."""

import math
from collections.abc import Mapping

import numpy as np

from gpu_ep.steps import Step
from tercet import InferenceSession


def steps_of(session: InferenceSession, feeds: Mapping[str, np.ndarray]) -> list[Step]:
    """For a model that is one CUDA region."""
    ((region, plans),) = session._executor.compiled
    return plans.plan_for([feeds[value.name] for value in region.inputs]).scheduled.steps


def bytes_moved(step: Step) -> int:
    """Each element of each of the step's tensors, once. Caches and re-reading are left out."""
    spans = [
        math.prod(n for n, stride in zip(t.shape, t.strides) if stride) * t.dtype.itemsize
        for t in step.tensors
    ]
    return sum(spans)
