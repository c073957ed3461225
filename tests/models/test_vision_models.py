"""Vision transformers against ONNX Runtime."""

import pytest
from model_support import Pair
from support import normal

pytestmark = pytest.mark.models


def test_vit_matches_onnx_runtime():
    pair = Pair("vit")
    for batch in (1, 2):
        (logits,), _ = pair.run({"pixel_values": normal(batch, 3, 224, 224)})
        assert logits.shape == (batch, 1000)


def test_detr_matches_onnx_runtime():
    pair = Pair("detr")
    for batch, height, width in ((1, 224, 320), (2, 161, 135), (1, 96, 96)):
        (_, boxes), _ = pair.run({"pixel_values": normal(batch, 3, height, width)})
        assert boxes.shape == (batch, 100, 4)
