"""Whole models on the CUDA provider: the CPU provider's results, from few launches and no trip to the host."""

import functools

import onnx
import pytest
import support
from benchmarks.model_counts import steps_of
from benchmarks.whole_models import MODELS
from real_models import path_of

from gpu_ep.compiler import compile_launch
from gpu_ep.descriptors import FlashAttention
from gpu_ep.devices.emulated import counting
from gpu_ep.steps import Launch
from tercet import registry

pytestmark = pytest.mark.models

# The batch and the size that the emulator runs, and the most launches.
CASES = {
    "resnet50": (1, 224, 60),
    "mobilenet-v3": (2, 64, 104),
    "minilm": (2, 12, 70),
    "vit": (1, 224, 15),
    "distilgpt2": (2, 5, 81),
    "detector-head": (2, 3, 17),
}


@functools.lru_cache(maxsize=1)
def model_of(name):
    """ViT keeps one of its layers, because the emulator is slow at attention over 197 tokens."""
    if name != "vit":
        return path_of(name)
    proto = onnx.load(path_of(name))
    norms = [node for node in proto.graph.node if node.op_type == "LayerNormalization"]
    norms[-1].input[0] = norms[2].input[0]
    return proto


def assert_close(actual, expected, tolerance):
    for have, want in zip(actual, expected, strict=True):
        assert support.relative_error(have, want) < tolerance


@pytest.mark.parametrize("name", CASES)
def test_a_model_runs_wholly_on_cuda_and_matches_the_cpu(name):
    batch, size, most_launches = CASES[name]
    session, feeds = support.session(model_of(name), support.cuda()), MODELS[name].feeds(batch, size)
    assert {row.provider for row in session.explain()} - {None} == {registry.CUDA}
    # This insists on one region, inside which nothing goes to the host.
    steps = steps_of(session, feeds)
    with counting() as counts:
        outputs = session.run(None, feeds)
    assert_close(outputs, support.run(model_of(name), feeds), 1e-4)
    if not support.ON_HARDWARE:
        assert counts.launches + counts.memsets == len(steps) <= most_launches
        # The one more is the flag for bad indices.
        assert counts.downloads <= len(outputs) + 1


def test_minilm_in_float16_goes_through_cudnn_attention():
    session = support.session(path_of("minilm"), support.cuda(precision="fp16", emulate=True))
    feeds = MODELS["minilm"].feeds(2, 12)
    steps = steps_of(session, feeds)
    assert [type(getattr(step, "descriptor", None)) for step in steps].count(FlashAttention) == 6
    assert len(steps) <= CASES["minilm"][2]
    assert_close(session.run(None, feeds), support.run(path_of("minilm"), feeds), 1e-2)


@pytest.mark.parametrize(
    ("name", "first", "later"),
    [
        ("minilm", [(2, 12)], [(2, 13), (1, 57), (32, 128), (3, 2)]),
        ("vit", [(2, 224)], [(3, 224)]),
        ("mobilenet-v3", [(2, 64)], [(1, 64), (5, 64)]),
        # The mask's length decides how wide its packs are, so the first few steps each bring a kernel.
        ("distilgpt2", [(2, past) for past in range(4, 8)], [(2, 8), (2, 9), (3, 130), (4, 1023)]),
    ],
)
def test_another_length_or_batch_compiles_no_kernel(name, first, later):
    session = support.session(model_of(name), support.cuda())

    def kernels(sizes):
        steps = [step for size in sizes for step in steps_of(session, MODELS[name].feeds(*size))]
        return {compile_launch(step) for step in steps if isinstance(step, Launch)}

    assert [each.kernel.entry for each in kernels(later) - kernels(first)] == []
