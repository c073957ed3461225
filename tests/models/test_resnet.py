"""ResNet-50 against ONNX Runtime, on every provider."""

import functools

import pytest
import support
from real_models import path_of

from tercet import registry

pytestmark = pytest.mark.models

EXPORTS = ("resnet50", "resnet50-torchscript")
# The emulator is slow, and both exports give it the same kernels.
CUDA_EXPORTS = EXPORTS if support.ON_HARDWARE else EXPORTS[:1]
CASES = [
    *(
        pytest.param(name, support.cpu(layout), registry.CPU, layout, id=f"{name}-cpu-{layout}")
        for name in EXPORTS
        for layout in (*support.LAYOUTS, "auto")
    ),
    *(pytest.param(name, "openvino", registry.OPENVINO, None, id=f"{name}-openvino") for name in EXPORTS),
    *(
        pytest.param(name, support.cuda(layout), registry.CUDA, layout, id=f"{name}-cuda-{layout}")
        for name in CUDA_EXPORTS
        for layout in support.LAYOUTS
    ),
]


def images(batch):
    return {"pixel_values": support.normal(batch, 3, 224, 224)}


@functools.cache
def expected_logits(name, batch):
    return support.run_ort(path_of(name), images(batch))[0]


@pytest.mark.parametrize(("name", "provider", "provider_name", "layout"), CASES)
def test_resnet50_matches_onnx_runtime_on_the_provider_asked_for(name, provider, provider_name, layout):
    session = support.session(path_of(name), provider)
    rows = session.explain()
    convolutions = [row for row in rows if row.op_type == "Conv"]
    assert {row.provider for row in rows} - {None} == {provider_name}
    assert [row.provider for row in convolutions] == [provider_name] * 53
    if layout in support.LAYOUTS:
        assert {row.layout for row in convolutions} == {layout}
    if layout == "NHWC":
        assert [row for row in rows if row.converts_input] in ([], convolutions[:1])
    for batch in (1, 3):
        (logits,) = session.run(None, images(batch))
        assert support.relative_error(logits, expected_logits(name, batch)) < 1e-4


@pytest.mark.parametrize("name", EXPORTS)
def test_resnet50_is_one_openvino_region(name):
    session = support.session(path_of(name), "openvino")
    assert [region.provider.name for region, _ in session._executor.compiled] == [registry.OPENVINO]
