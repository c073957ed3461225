"""Speech recognition, synthesis and detection against ONNX Runtime."""

import numpy as np
import pytest
from model_support import Pair
from support import normal

pytestmark = pytest.mark.models

# "Hello world", as piper numbers its phonemes.
PHONEMES = [20, 59, 24, 120, 27, 100, 3, 35, 120, 62, 122, 24, 17]


def test_whispers_encoder_matches_onnx_runtime():
    pair = Pair("whisper-encoder")
    for batch in (1, 2):
        (states,), _ = pair.run({"input_features": 0.3 * normal(batch, 80, 3000)})
        assert states.shape == (batch, 1500, 384)


def utterance(phonemes, slowness=1):
    """Without noise, in the sound or in the durations."""
    ids = [1, 0, *(symbol for phoneme in phonemes for symbol in (phoneme, 0)), 2]
    return {
        "input": np.array([ids]),
        "input_lengths": np.array([len(ids)]),
        "scales": np.array([0, slowness, 0], np.float32),
    }


def test_piper_matches_onnx_runtime():
    pair = Pair("piper")
    for feeds in (utterance(PHONEMES[:6]), utterance(PHONEMES), utterance(PHONEMES, slowness=1.5)):
        (sound,), _ = pair.run(feeds)
        assert np.abs(sound).max() > 0.05


@pytest.mark.parametrize(("rate", "chunk", "context"), [(16000, 512, 64), (8000, 256, 32)])
def test_silero_vad_follows_a_stream_as_onnx_runtime_does(rate, chunk, context):
    pair = Pair("silero-vad")
    seconds = np.arange(20 * chunk + context) / rate
    # A vowel-like buzz that swells and fades, over noise.
    buzz = sum(np.sin(2 * np.pi * k * (120 + 40 * seconds) * seconds) / k for k in range(1, 20))
    for batch in (1, 3):
        stream = (0.2 * buzz * np.sin(5 * seconds) ** 2 + 0.01 * normal(batch, len(seconds))).astype(
            np.float32
        )
        our_state = their_state = np.zeros((2, batch, 128), np.float32)
        for start in range(0, 20 * chunk, chunk):
            feeds = {"input": stream[:, start : start + context + chunk], "sr": np.array(rate)}
            (_, our_state), (_, their_state) = pair.run(
                feeds | {"state": our_state}, feeds | {"state": their_state}
            )
        assert our_state.any()
