"""Inputs and outputs on the device: OrtValue, IOBinding and other libraries' arrays."""

import gc

import numpy as np
import pytest
from cuda_runs import DEVICE, SHIFT, Foreign, W, expecting, on_device, same
from support import ON_HARDWARE, cuda, model, normal, session

import tercet
from gpu_ep.devices.base import DEFAULT_STREAM
from gpu_ep.memory import CudaMemory
from tercet import InputError, OrtValue

X, Z = normal(4, 8), normal(4, 8, seed=1)


@pytest.fixture(autouse=True)
def no_collection():
    """Freeing memory waits for every stream, and would hide a missing wait."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def shift():
    """Its memory is in place, so that no later run frees any."""
    shift = session(SHIFT, cuda())
    shift.run(None, {"x": normal(16, 8)})
    return shift


def bound(running, outputs, **inputs):
    binding = running.io_binding()
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for name, value in outputs.items():
        (binding.bind_output if isinstance(value, str) else binding.bind_ortvalue_output)(name, value)
    running.run_with_iobinding(binding)
    return binding


def test_a_device_value_is_described_updated_and_shared_in_place():
    value = OrtValue.ortvalue_from_shape_and_type([4, 8], np.float32, DEVICE, 0)
    view, address = OrtValue.from_dlpack(value), value.data_ptr()
    assert (value.device_name(), value.shape(), value.data_type()) == (DEVICE, [4, 8], "tensor(float)")
    for source in (X, on_device(Z), value):
        value.update_inplace(source)
        same(view.numpy(), np.asarray(source))
    assert view.data_ptr() == value.data_ptr() == address
    del value
    same(np.from_dlpack(view, device="cpu"), Z)


def test_bound_buffers_are_used_where_they_are(shift):
    x, y = on_device(X), on_device(Z)
    binding = bound(shift, {"y": y}, x=x)
    for array in (Z, X):
        x.update_inplace(array)
        with expecting(
            replays=1, launches=1, waits=1, uploads=0, downloads=0, device_copies=0, allocations=0
        ):
            shift.run_with_iobinding(binding)
        same([x.numpy(), y.numpy()], [array, array + W])


def test_outputs_without_a_buffer_are_new_and_their_memory_is_used_again(shift):
    x = on_device(X)
    binding = bound(shift, {"y": DEVICE}, x=x)
    (first,) = binding.get_outputs()
    x.update_inplace(Z)
    shift.run_with_iobinding(binding)
    with expecting(allocations=0, replays=3, downloads=0):
        for _ in range(3):
            shift.run_with_iobinding(binding)
    assert first.device_name() == DEVICE
    same([first.numpy(), *binding.copy_outputs_to_cpu()], [X + W, Z + W])


@pytest.mark.parametrize("provider", [cuda(), "cpu"], ids=["cuda", "cpu"])
@pytest.mark.parametrize("x_on", ["cpu", DEVICE])
@pytest.mark.parametrize("y_on", ["cpu", DEVICE])
def test_any_provider_takes_and_gives_values_anywhere(provider, x_on, y_on):
    running, x = session(SHIFT, provider), OrtValue.ortvalue_from_numpy(X, x_on)
    for target in (y_on, OrtValue.ortvalue_from_numpy(Z.copy(), y_on)):
        (y,) = bound(running, {"y": target}, x=x).get_outputs()
        assert y.device_name() == y_on
        same(y.numpy(), X + W)
    same(target.numpy(), X + W)
    same(running.run_with_ort_values(None, {"x": x})[0].numpy(), X + W)


@pytest.mark.parametrize(
    ("view", "offset"),
    [(np.s_[:4, :], 0), (np.s_[1:5, :], 0), (np.s_[:4, :], 1), (np.s_[::-2, :], 0), (np.s_[:0, :], 0)],
    ids=["aligned", "sliced", "odd address", "strided", "empty"],
)
def test_views_of_another_librarys_arrays_are_read_and_written_after_its_work(shift, view, offset):
    source, target = normal(8, 8), normal(8, 8, seed=1)
    x, y = Foreign(source, view, offset), Foreign(target, view, offset)
    same(shift.run(None, {"x": x})[0], source[view] + W)
    binding = bound(shift, {"y": y}, x=x)
    for factor in (2, 3):
        x.whole(), y.whole()
        x.queue_fill(factor * source), y.queue_fill(factor * target)
        shift.run_with_iobinding(binding)
        expected = factor * target
        expected[view] = factor * source[view] + W
        same([x.whole(), y.whole()], [factor * source, expected])


def test_a_broadcast_view_is_an_input_but_not_an_output(shift):
    x = Foreign(X)
    x._view.strides = (0, 1)
    same(shift.run(None, {"x": x})[0], np.tile(X[0] + W, (4, 1)))
    with pytest.raises(InputError, match="broadcast view"):
        shift.io_binding().bind_ortvalue_output("y", x)


def test_the_emulator_would_catch_a_run_that_did_not_wait_for_a_producer(monkeypatch):
    if ON_HARDWARE:
        pytest.skip("on a GPU the producer may win the race")
    shift = session(SHIFT, cuda())
    shift.run(None, {"x": X})
    monkeypatch.setattr(CudaMemory, "follow_users", lambda self, arrays: None)
    same(shift.run(None, {"x": Foreign(X)})[0], 0 * X + W)


@pytest.mark.parametrize("way", ["default stream", "user_compute_stream", "synchronize_inputs"])
@pytest.mark.parametrize("reader", ["cuda", "cpu"])
def test_a_buffer_given_by_address_is_read_after_the_users_work(way, reader):
    x = Foreign(X)
    options = {way: str(x.device.stream)} if way == "user_compute_stream" else {}
    providers = [cuda(**options), "cpu"]
    running = tercet.InferenceSession(SHIFT, providers=providers if reader == "cuda" else providers[::-1])
    running.run(None, {"x": X})
    binding = running.io_binding()
    binding.bind_input("x", DEVICE, 0, np.float32, X.shape, x.address)
    binding.bind_output("y")
    x.whole(), x.queue_fill(Z)
    if way == "default stream":
        x.device.order(x.device.stream, DEFAULT_STREAM)
    elif way == "synchronize_inputs":
        binding.synchronize_inputs()
    running.run_with_iobinding(binding)
    same(binding.copy_outputs_to_cpu(), [Z + W])


def test_an_output_is_not_reused_while_another_library_still_has_work_queued_on_it(shift):
    x, reader = on_device(X), Foreign(Z)
    binding = bound(shift, {"y": DEVICE}, x=x)
    x.update_inplace(Z)
    reader.device.copy(reader.address, binding.get_outputs()[0].data_ptr(), X.nbytes)
    with expecting(allocations=0):
        shift.run_with_iobinding(binding)
    same(reader.whole(), X + W)


def test_an_output_may_be_bound_to_an_input_that_a_later_region_reads():
    proto = model("""g (int32[4,4] x) => (int32[4,4] a, int32[4,4] y) {
        a = Neg(x)
        b = MatMul(a, a)
        y = Add(b, x)
    }""")
    array = np.arange(16, dtype=np.int32).reshape(4, 4)
    x = on_device(array)
    binding = bound(tercet.InferenceSession(proto, providers=[cuda(), "cpu"]), {"a": x, "y": "cpu"}, x=x)
    same([x.numpy(), binding.copy_outputs_to_cpu()[1]], [-array, array @ array + array])


def test_a_binding_that_has_run_follows_each_change_to_it(shift):
    state, other = on_device(X), on_device(Z)
    binding = bound(shift, {"y": other}, x=state)
    binding.bind_ortvalue_output("y", state)
    for _ in range(3):
        shift.run_with_iobinding(binding)
    binding.bind_ortvalue_input("x", other)
    same([state.numpy(), other.numpy()], [X + W + W + W, X + W])
    shift.run_with_iobinding(binding)
    same(state.numpy(), X + W + W)
    shift.close()
    with pytest.raises(tercet.Error, match="has been closed"):
        shift.run_with_iobinding(binding)


def test_an_input_that_is_an_output_is_copied():
    x, echo = on_device(X), session(model("g (float[4,8] x) => (float[4,8] x) {}"), cuda())
    (y,), (host,) = bound(echo, {"x": DEVICE}, x=x).get_outputs(), echo.run(None, {"x": x})
    x.update_inplace(Z)
    same([y.numpy(), host], [X, X])


def test_a_value_that_decides_a_shape_may_be_on_the_device():
    reshape = session(model("g (float[4,8] x, int64[2] s) => (float[] y) { y = Reshape(x, s) }"), cuda())
    same(reshape.run(None, {"x": on_device(X), "s": on_device(np.array([2, 16]))})[0], X.reshape(2, 16))


def test_mistakes_with_device_values_are_named_and_write_nothing(shift):
    small = on_device(Z[:2])
    with pytest.raises(InputError, match=r"'y' is float32\[4, 8\], and is bound to float32\[2, 8\]"):
        bound(shift, {"y": small}, x=X)
    same(small.numpy(), Z[:2])
    with pytest.raises(InputError, match="'x' must be float32, and is float64"):
        shift.run(None, {"x": on_device(X.astype(float))})
    with pytest.raises(InputError, match="must have shape"):
        shift.run(None, {"x": on_device(X[0])})
    same(shift.run(None, {"x": small})[0], Z[:2] + W)


@pytest.mark.skipif(not ON_HARDWARE, reason="needs a GPU")
@pytest.mark.parametrize("name", ["cupy", "torch"])
def test_real_libraries_on_a_busy_stream(shift, name):
    library = pytest.importorskip(name)
    stream = library.cuda.Stream()
    with library.cuda.stream(stream) if name == "torch" else stream:
        large = library.from_dlpack(on_device(np.zeros((1 << 22, 8), np.float32)))
        for view in (np.s_[:4], np.s_[1:5], np.s_[:8:2]) * 3:
            for _ in range(50):
                large += 1
            y = library.from_dlpack(bound(shift, {"y": DEVICE}, x=large[view]).get_outputs()[0])
            same(shift.run(None, {"x": large[view]})[0], y.tolist())
            same(np.float32(y.tolist()), np.float32(large[view].tolist()) + W)
