import numpy as np
import pytest
import support
from benchmarks.openvino_models import NETWORKS, decoder_step
from openvino_harness import mixed_session, regions_of, without_reruns

from tercet.registry import CPU

pytestmark = pytest.mark.models


def second_input(name, feeds):
    """Other shapes, which go to the dynamic model."""
    if name == "distilgpt2":
        return decoder_step(5, 0)
    return {key: np.concatenate([array, array[..., ::-1]]) for key, array in feeds.items()}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_model_matches_the_cpu_provider_and_never_leaves_openvino(name):
    source, feeds = NETWORKS[name].source(), next(iter(NETWORKS[name].inputs.values()))()
    session, reference = mixed_session(source), support.session(source)
    assert [row for row in session.explain() if row.provider == CPU] == []
    # NonMaxSuppression is a region of its own.
    assert len(session._executor.compiled) == len(regions_of(session)) == (2 if name == "SSD" else 1)
    for each in (feeds, second_input(name, feeds)):
        with without_reruns():
            results = session.run(None, each)
        for actual, expected in zip(results, reference.run(None, each), strict=True):
            assert support.relative_error(actual, expected) <= (1e-4 if expected.dtype.kind == "f" else 0)
