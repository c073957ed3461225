"""A sentence encoder and a language model against ONNX Runtime."""

import numpy as np
import pytest
import support
from model_support import Pair
from real_models import path_of

pytestmark = pytest.mark.models

BATCHES = ((1, 3), (1, 24), (3, 57))


def sentences(batch, length):
    """Random words between [CLS] and [SEP]. Each sentence has more padding than the one before."""
    ids = np.random.default_rng(length).integers(2000, 12000, (batch, length))
    lengths = length - 9 * np.arange(batch)
    ids[:, 0], ids[np.arange(batch), lengths - 1] = 101, 102
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


@pytest.mark.parametrize("name", ["minilm", "minilm-optimized"])
def test_minilm_matches_onnx_runtime(name):
    pair = Pair(name)
    assert ("Attention" in {row.op_type for row in pair.ours.explain()}) == (name == "minilm-optimized")
    for size in BATCHES:
        pair.run(sentences(*size))


def test_quantized_minilm_is_as_close_to_the_float_model_as_on_onnx_runtime():
    """One rounding that falls the other way changes all that follows, so the two cannot match each other."""
    pair, exact = Pair("minilm-quantized"), support.ort_session(path_of("minilm"))
    inputs = [sentences(*size) for size in BATCHES]
    ours, theirs, truth = (
        np.concatenate([session.run(None, feeds)[0].ravel() for feeds in inputs])
        for session in (pair.ours, pair.theirs, exact)
    )
    assert support.relative_error(ours, truth) < 1.1 * support.relative_error(theirs, truth)


@pytest.mark.parametrize(
    "prompts",
    [[[464, 3139, 286, 4881, 318]], [[15496], [464]]],
    ids=["The capital of France is", "Hello and The"],
)
def test_distilgpt2_decodes_greedily_from_an_empty_past_as_onnx_runtime_does(prompts):
    pair, ids, seen = Pair("distilgpt2"), np.array(prompts), 0
    slots = [argument.name for argument in pair.ours.get_inputs() if argument.name.startswith("past")]
    our_past = their_past = [np.zeros((len(ids), 12, 0, 64), np.float32)] * len(slots)
    for _ in range(6):
        total = seen + ids.shape[1]
        feeds = {
            "input_ids": ids,
            "attention_mask": np.ones((len(ids), total), np.int64),
            "position_ids": np.tile(np.arange(seen, total), (len(ids), 1)),
        }
        (logits, *our_past), (expected, *their_past) = pair.run(
            feeds | dict(zip(slots, our_past)), feeds | dict(zip(slots, their_past))
        )
        ids, seen = logits[:, -1:].argmax(2), total
        assert ids.tolist() == expected[:, -1:].argmax(2).tolist()
    assert our_past[0].shape[2] == seen
