"""Shared by the tests of fusion: what a model is scheduled as, and libraries that fall short."""

import numpy as np
import support

from gpu_ep.devices.emulated import EmulatedDevice
from gpu_ep.steps import Launch, LibraryCall
from gpu_ep.timing import ResidentRun
from tercet import ProviderError, dtypes

TYPES = {"float": dtypes.FLOAT32, "float16": dtypes.FLOAT16, "bfloat16": dtypes.BFLOAT16}
# Against the CPU provider, which rounds to 16 bits after each node, where a fused call rounds once.
TOLERANCES = {dtypes.FLOAT32: 3e-6, dtypes.FLOAT16: 2**-9, dtypes.BFLOAT16: 2**-6}
_ONNX_NAMES = {"float32": "float", "float64": "double"}


def graph(body, feeds, outputs="y", opset=22, **constants):
    """A model whose inputs are those of `feeds`, with any extents."""
    inputs = ", ".join(
        f"{_ONNX_NAMES.get(x.dtype.name, x.dtype.name)}[{','.join('?' * x.ndim)}] {name}"
        for name, x in feeds.items()
    )
    proto = support.model(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, **constants)
    proto.opset_import.add(domain="com.microsoft", version=1)
    return proto


def scheduled(proto, feeds, layout="auto", **options):
    """The steps on the emulated device. A GPU's libraries may decline some of them."""
    return ResidentRun(support.session(proto, support.cuda(layout, emulate=True, **options)), feeds).steps


def names_of(steps):
    def name(step):
        if isinstance(step, LibraryCall):
            return type(step.descriptor).__name__
        return step.kernel.entry if isinstance(step, Launch) else "memset"

    return list(map(name, steps))


def assert_matches_cpu(proto, feeds, layout="auto", session_options=None, **options):
    """NaN and infinities must be in the same places."""
    actual = support.run(proto, feeds, support.cuda(layout, **options), **session_options or {})
    coarsest = max(TOLERANCES.get(array.dtype, 0) for array in (*feeds.values(), *actual))
    for have, want in zip(actual, support.run(proto, feeds), strict=True):
        assert (have.shape, have.dtype) == (want.shape, want.dtype)
        have, want = have.astype(float), want.astype(float)
        is_finite = np.isfinite(want)
        np.testing.assert_array_equal(have[~is_finite], want[~is_finite])
        assert support.relative_error(have[is_finite], want[is_finite]) <= coarsest
    return actual


def decline(monkeypatch, is_declined):
    """Makes emulated devices refuse these descriptors."""
    offer = EmulatedDevice.routine

    def routine(device, descriptor):
        if is_declined(descriptor):
            raise ProviderError(f"there is no engine for {descriptor}")
        return offer(device, descriptor)

    monkeypatch.setattr(EmulatedDevice, "routine", routine)
