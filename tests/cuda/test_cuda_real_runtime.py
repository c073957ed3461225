"""The real device's calls for pinned memory and for ordering streams, against CuPy's installed signatures."""

from types import SimpleNamespace
from unittest import mock

import pytest
from test_cuda_real_device import STREAM, cupy, gpu, like, real  # noqa: F401

from gpu_ep.devices.base import DEFAULT_STREAM, OutOfMemoryError


@pytest.fixture
def calls(gpu, monkeypatch):  # noqa: F811
    for name in ("hostAlloc", "freeHost", "eventRecord", "streamWaitEvent", "deviceSynchronize"):
        monkeypatch.setattr(gpu.runtime, name, like(getattr(gpu.runtime, name), return_value=8192))
    monkeypatch.setattr(
        real.cuda, "Event", like(cupy.cuda.Event.__init__, return_value=SimpleNamespace(ptr=5))
    )
    return gpu


def test_pinned_memory_is_freed_only_once_a_capture_has_ended(calls):
    device, runtime = calls.device, calls.runtime
    address = device.allocate_pinned(64)

    def work():
        device.free_pinned(address)
        device.free(4096)
        assert runtime.freeHost.calls() == runtime.free.calls() == []

    device.capture(work)
    assert runtime.hostAlloc.calls() == [{"size": 64, "flags": runtime.hostAllocDefault}]
    assert (runtime.freeHost.calls(), runtime.free.calls()) == ([{"ptr": 8192}], [{"ptr": 4096}])


def test_streams_are_ordered_by_an_event(calls):
    device, runtime, producer = calls.device, calls.runtime, mock.Mock(__dlpack__=mock.Mock())
    device.order(DEFAULT_STREAM, device.stream)
    device.follow(producer)
    device.synchronize_all()
    assert runtime.eventRecord.calls() == [{"event": 5, "stream": runtime.streamLegacy}]
    assert runtime.streamWaitEvent.calls() == [{"stream": STREAM, "event": 5}]
    assert runtime.deviceSynchronize.calls() == [{}]
    producer.__dlpack__.assert_called_once_with(stream=STREAM)


def test_a_full_gpu_is_told_from_other_failures(calls, monkeypatch):
    monkeypatch.setattr(calls.runtime, "malloc", mock.Mock(side_effect=calls.runtime.CUDARuntimeError(2)))
    with pytest.raises(OutOfMemoryError):
        calls.device.allocate(64)
