"""The contract of the device seam. It runs on the emulated device, or on the GPU with TERCET_TEST_GPU=1."""

import contextlib
import gc

import numpy as np
import pytest
from support import ON_HARDWARE, normal

from gpu_ep.compiler import compile_launch, pack_arguments
from gpu_ep.descriptors import Convolution, Gemm, Image, Matrix
from gpu_ep.devices.base import Allocation, Gate, PinnedAllocation, Span
from gpu_ep.devices.discovery import open_device
from gpu_ep.devices.emulated import EmulatedDevice
from gpu_ep.emulator import OutOfBoundsError, RaceError
from gpu_ep.schedules import map as map_schedule
from gpu_ep.schedules.context import Context
from tercet import ProviderError, dtypes
from tercet.primitives import Window
from tercet.tensor import Tensor


@pytest.fixture
def device():
    return open_device(0, emulate=not ON_HARDWARE)


def put(device, array):
    memory = Allocation(device, array.nbytes)
    device.upload(memory.address, array)
    return memory


def get(device, memory, dtype=np.float32):
    array = np.empty(memory.nbytes // np.dtype(dtype).itemsize, dtype)
    device.download(array, memory.address)
    return array


def widening(device, source, target):
    """What launches a kernel that converts 300 int32 to float32."""
    x, y = Tensor.empty((300,), dtypes.INT32), Tensor.empty((300,), dtypes.FLOAT32)
    (launch,) = map_schedule.copy(x, y, Context(device.sm_count))
    arguments = pack_arguments(launch, {x: source.address, y: target.address}.get)
    spans = [Span(memory.address, memory.nbytes) for memory in (source, target)]
    return device.launcher(compile_launch(launch), launch.grid, launch.block, arguments, spans)


def test_copies_and_memsets_happen_in_order(device):
    array = np.arange(64, dtype=np.uint8)
    source, target = put(device, array), Allocation(device, 64)
    array[:] = 0
    device.memset(source.address + 4, 200, 3)
    device.copy(target.address, source.address, 64)
    device.memset(source.address, 0, 64)
    assert source.address % 256 == target.address % 256 == 0
    assert get(device, target, np.uint8).tolist() == [0, 1, 2, 3, 200, 200, 200, *range(7, 64)]


def test_a_kernel_runs_when_it_is_launched_and_can_be_timed(device):
    source, target = put(device, np.arange(300, dtype=np.int32)), put(device, np.zeros(300, np.float32))
    launch = widening(device, source, target)
    assert not get(device, target).any()
    assert device.time(launch) > 0
    assert get(device, target).tolist() == list(range(300))


def test_a_graph_runs_only_when_replayed_and_reads_what_is_there_then(device):
    source, target = put(device, np.zeros(300, np.int32)), put(device, np.ones(300, np.float32))
    replay = device.capture(widening(device, source, target))
    assert get(device, target).all()
    for value in (3, 5):
        device.upload(source.address, np.full(300, value, np.int32))
        replay()
        assert set(get(device, target)) == {value}


def call(device, descriptor, a, b, result_size):
    """The result of a routine, which must be the same when it is replayed from a graph."""
    routine = device.routine(descriptor)
    memories = [put(device, a), put(device, b), Allocation(device, 4 * result_size)]
    memories.append(Allocation(device, routine.workspace_bytes))
    addresses = [memory.address for memory in memories]
    routine.run(*addresses)
    result = get(device, memories[2])
    device.memset(addresses[2], 0xFF, result.nbytes)
    device.capture(lambda: routine.run(*addresses))()
    np.testing.assert_array_equal(get(device, memories[2]), result)
    return result


def test_gemm_is_column_major_and_does_not_round_to_tf32(device):
    a, b = normal(2, 64, 128), normal(32, 128)
    stored_a = Matrix(128, 64, 128, 64 * 128, 256, transposed=True)
    product = Gemm(
        a.dtype, 2, stored_a, Matrix(128, 32, 128, 0, 256), Matrix(64, 32, 64, 64 * 32, 256), False
    )
    y = call(device, product, a, b, 2 * 32 * 64).reshape(2, 32, 64)
    np.testing.assert_allclose(y, b.astype(float) @ a.transpose(0, 2, 1), atol=1e-4)


def test_convolution_follows_strides_and_does_not_round_to_tf32(device):
    x, w = normal(2, 16, 16, 128), normal(64, 128)
    convolution = Convolution(
        x.dtype,
        Image((2, 128, 16, 16), (32768, 1, 2048, 128)),
        Image((64, 128, 1, 1), (128, 1, 128, 128)),
        Image((2, 64, 16, 16), (16384, 1, 1024, 64)),
        Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0)),
        use_tf32=False,
        deterministic=True,
    )
    y = call(device, convolution, x, w, 2 * 16384).reshape(2, 16, 16, 64)
    np.testing.assert_allclose(y, x.astype(float) @ w.T, atol=1e-4)


def test_out_of_memory_is_an_error_after_which_the_device_works(device):
    with pytest.raises(ProviderError, match="out of memory"):
        device.allocate(1 << 44)
    assert get(device, put(device, np.ones(3, np.float32))).tolist() == [1, 1, 1]


def test_a_graph_copies_what_pinned_memory_holds_when_it_is_replayed(device):
    memory, (given, taken) = Allocation(device, 8), PinnedAllocation(device, 16).array.reshape(2, 8)

    def round_trip():
        device.upload_pinned(memory.address, given)
        device.download_pinned(taken, memory.address)

    replay = device.capture(round_trip)
    for value in (3, 5):
        given[:] = value
        replay()
        device.synchronize()
        assert set(taken) == {value}


def test_a_stream_can_be_put_behind_another(device):
    other, memory = open_device(0, emulate=not ON_HARDWARE), put(device, np.zeros(64, np.uint8))
    other.memset(memory.address, 7, 64)
    device.order(other.stream, device.stream)
    assert set(get(device, memory, np.uint8)) == {7}


def test_memory_may_be_dropped_during_a_capture(device):
    kept, dropped = Allocation(device, 8), [Allocation(device, 8), PinnedAllocation(device, 8)]
    device.capture(lambda: (dropped.clear(), device.memset(kept.address, 9, 8)))()
    assert set(get(device, kept, np.uint8)) == {9} and list(device.allocations) == [kept.address]


def test_work_left_at_a_gate_runs_when_its_holder_leaves():
    gate, done = Gate(), []
    with gate:
        gate.soon(lambda: done.append("freed"))
        done.append("captured")
    assert done == ["captured", "freed"]


@pytest.fixture
def strict():
    """An emulated device. Collection is off, because freeing memory would supply a wait that was left out."""
    gc.disable()
    yield EmulatedDevice()
    gc.enable()


@pytest.mark.parametrize(
    "action",
    ["allocate", "allocate_pinned", "synchronize", "synchronize_all", "upload", "download", "upload_pinned"],
)
def test_the_emulated_device_loses_a_capture_as_a_gpu_would(strict, action):
    pageable = np.ones(4, np.float32)
    memory = put(strict, pageable)
    arguments = {
        "allocate": [4],
        "upload": [memory.address, pageable],
        "download": [pageable, memory.address],
    }

    def work():
        with contextlib.suppress(ProviderError):
            getattr(strict, action)(*arguments.get(action.removesuffix("_pinned"), []))

    with pytest.raises(ProviderError, match="while a graph is being captured"):
        strict.capture(work)


@pytest.mark.parametrize("freed", [0, 1], ids=["device", "pinned"])
def test_the_emulated_device_catches_a_replay_over_freed_memory(strict, freed):
    held = [Allocation(strict, 8), PinnedAllocation(strict, 8)]
    replay = strict.capture(lambda: strict.upload_pinned(held[0].address, held[1].array))
    del held[freed]
    replay()
    with pytest.raises(OutOfBoundsError, match="has been freed"):
        strict.synchronize()


@pytest.mark.parametrize("in_graph", [False, True])
def test_the_emulated_device_catches_staging_that_is_used_too_soon(strict, in_graph):
    memory, (given, taken) = (
        put(strict, np.ones(8, np.uint8)),
        PinnedAllocation(strict, 16).array.reshape(2, 8),
    )

    def queue(work):
        (strict.capture(work) if in_graph else work)()

    taken[:] = 1
    queue(lambda: strict.download_pinned(taken, memory.address))
    assert 1 not in taken
    queue(lambda: strict.upload_pinned(memory.address, given))
    given[:] = 2
    with pytest.raises(RaceError, match="changed before its copy"):
        strict.synchronize()
    assert set(taken) == {1}


def test_the_emulated_device_runs_only_the_work_that_is_waited_for(strict):
    other, memory = EmulatedDevice(), put(strict, np.zeros(8, np.uint8))
    other.memset(memory.address, 1, 8)
    assert set(get(strict, memory, np.uint8)) == {0}
    strict.order(other.stream, strict.stream)
    other.memset(memory.address, 2, 8)
    assert set(get(strict, memory, np.uint8)) == {1}
    strict.synchronize_all()
    assert set(get(strict, memory, np.uint8)) == {2}
