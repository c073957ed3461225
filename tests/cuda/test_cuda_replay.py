"""Repeated runs on CUDA: graphs, transfers, memory and threads."""

import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from cuda_runs import DEVICE, SHIFT, W, device_of, expecting, on_device, same
from support import cuda, model, normal, session

import tercet
from gpu_ep import replay
from gpu_ep.devices.emulated import EmulatedDevice
from gpu_ep.emulator import EmulatorError
from gpu_ep.memory import CudaMemory
from gpu_ep.residence import Residence

# A capture that keeps failing is a warning.
pytestmark = pytest.mark.filterwarnings("error::tercet.ProviderWarning")


def check(shift, rows, seed=0, place=np.asarray):
    x = normal(rows, 8, seed=seed)
    same(shift.run(None, {"x": place(x)})[0], x + W)


def test_a_repeated_run_is_one_graph_and_one_wait_for_each_shape():
    shift = session(SHIFT, cuda())
    with expecting(captures=0):
        check(shift, 4), check(shift, 2)
    with expecting(captures=2, replays=2):
        check(shift, 4, seed=1), check(shift, 2, seed=1)
    for rows in (4, 2):
        with expecting(captures=0, replays=1, launches=1, uploads=1, downloads=1, waits=1, allocations=0):
            check(shift, rows, seed=2)


def test_graphs_can_be_turned_off():
    shift = session(SHIFT, cuda(enable_cuda_graph="0"))
    with expecting(captures=0, launches=3):
        for seed in range(3):
            check(shift, 2, seed)


@pytest.mark.parametrize("rows", [2, 4096])
def test_outputs_outlive_later_runs_and_the_session(rows):
    with session(SHIFT, cuda()) as shift:
        outputs = [shift.run(None, {"x": normal(rows, 8, seed=seed)})[0] for seed in range(4)]
    same(outputs, [normal(rows, 8, seed=seed) + W for seed in range(4)])


def grow_and_return(shift):
    for seed, rows in enumerate((2, 2, 2, 64, 64, 2, 2, 2)):
        check(shift, rows, seed)


def test_graphs_are_made_again_when_the_arena_moves():
    with expecting(captures=3, replays=5):
        grow_and_return(session(SHIFT, cuda()))


def test_the_emulator_would_catch_a_graph_that_outlived_its_arena(monkeypatch):
    monkeypatch.setattr(Residence, "_forget_routes", lambda self: None)
    with pytest.raises(EmulatorError, match="freed"):
        grow_and_return(session(SHIFT, cuda(emulate=True)))


def test_the_emulator_would_catch_a_run_that_did_not_wait():
    shift = session(SHIFT, cuda(emulate=True))
    check(shift, 2)
    with mock.patch.object(EmulatedDevice, "synchronize"), pytest.raises(AssertionError, match="not equal"):
        check(shift, 2)


def test_a_failed_capture_falls_back_to_launches_and_is_given_up():
    shift = session(SHIFT, cuda())
    device, capture = device_of(shift), device_of(shift).capture
    with mock.patch.object(device, "capture") as spoilt, expecting(replays=0, launches=8):
        spoilt.side_effect = lambda work: capture(lambda: (work(), device.synchronize()))
        with pytest.warns(tercet.ProviderWarning, match="launched one by one"):
            for seed in range(8):
                check(shift, 2, seed)
    assert spoilt.call_count == replay.CAPTURE_ATTEMPTS


def test_graphs_are_bounded_and_only_an_idle_one_makes_way(monkeypatch):
    monkeypatch.setattr(replay, "MAX_GRAPHS", 2)
    monkeypatch.setattr(replay, "STALE_RUNS", 4)
    shift = session(SHIFT, cuda())
    with expecting(captures=2):
        for rows in (4, 3, 2) * 4:
            check(shift, rows)
    with expecting(captures=1):
        for seed in range(6):
            check(shift, 2, seed)
    assert len(shift._providers[0]._residence.captured) == 2


def test_inputs_at_ever_new_addresses_share_one_graph():
    shift, inputs = session(SHIFT, cuda()), [on_device(normal(2, 8, seed=seed)) for seed in range(24)]
    for captures in (1, replay.MAX_ROUTES - 1, 0):
        with expecting(captures=captures):
            for x in inputs:
                same(shift.run(None, {"x": x})[0], x.numpy() + W)


def test_values_too_large_to_pin_are_copied_around_the_graph(monkeypatch):
    monkeypatch.setattr(replay, "MAX_STAGING_BYTES", 1024)
    shift = session(SHIFT, cuda())
    with expecting(replays=4):
        for seed, rows in enumerate((64, 64, 64, 24, 24, 24)):
            check(shift, rows, seed)


def test_a_bad_index_is_reported_from_a_replay_which_then_works():
    lookup = session(model("g (int64[1] i) => (float[1] y) { y = Gather(w, i) }", w=W), cuda())
    for index in (1, 2, 3):
        same(lookup.run(None, {"i": [index]})[0], W[index])
        with pytest.raises(tercet.InputError, match=f"index {8 + index} is out of range"):
            lookup.run(None, {"i": [8 + index]})


def test_regions_around_a_cpu_node_replay_and_keep_their_values_on_the_device():
    proto = model("""g (int32[4,4] x) => (int32[] y) {
        a = Neg(x)
        b = Abs(x)
        c = MatMul(b, b)
        y = Add(a, c)
    }""")
    mixed = tercet.InferenceSession(proto, providers=[cuda(), "cpu"])
    inputs = [np.arange(-8, 8, dtype=np.int32).reshape(4, 4) + shift for shift in range(4)]
    for x in inputs[:3]:
        same(mixed.run(None, {"x": x})[0], abs(x) @ abs(x) - x)
    with expecting(replays=2, uploads=2, downloads=2, device_copies=0, waits=2, allocations=0):
        same(mixed.run(None, {"x": inputs[3]})[0], abs(inputs[3]) @ abs(inputs[3]) - inputs[3])


LOOP = """g (float[2,8] x, int64 n, bool c) => (float[2,8] y) {
    step = Add(x, w)
    total = Loop(n, , step) <body = b (int64 i, bool go, float[2,8] s) => (bool go, float[2,8] t) {
        t = Add(s, step)
    }>
    chosen = If(c) <then_branch = a () => (float[2,8] p) { p = Add(total, step) },
                    else_branch = e () => (float[2,8] q) { q = Add(total, w) }>
    y = Add(chosen, w)
}"""


def test_bodies_replay_and_their_values_stay_on_the_device():
    proto = model(LOOP, w=W)
    looping, expected = session(proto, cuda()), session(proto)

    def check_loop(trips, choice):
        feeds = {"x": normal(2, 8, seed=trips), "n": np.array(trips), "c": np.array(choice)}
        same(looping.run(None, feeds), expected.run(None, feeds))

    for trips, choice in [(0, False), (1, False), *[(6, True)] * 6]:
        check_loop(trips, choice)
    with expecting(replays=9, waits=1, uploads=1, downloads=1, device_copies=0, allocations=0):
        check_loop(6, True)


COUNTING = """g (int64[2] x, int64 n) => (int64[2] y) {
    y = Loop(n, , x) <body = b (int64 i, bool go, int64[2] s) => (bool go, int64[2] t) { t = Add(s, i) }>
}"""


def test_a_region_waits_before_it_stages_over_the_inputs_of_the_one_before(monkeypatch):
    feeds = {"x": np.array([1, 2]), "n": np.array(6)}
    same(session(model(COUNTING), cuda()).run(None, feeds)[0], [16, 17])
    monkeypatch.setattr(CudaMemory, "finish", lambda self: None)
    with pytest.raises(EmulatorError, match="changed before its copy"):
        session(model(COUNTING), cuda(emulate=True)).run(None, feeds)


def test_a_loop_can_stack_and_return_values_that_are_on_the_device():
    proto = model(
        """g (float[2,8] x, int64 n) => (float[2,8] y, float[N,2,8] all) {
            y, all = Loop(n, , x) <body = b (int64 i, bool go, float[2,8] s) => (bool go, float[2,8] t, float[2,8] s) {
                t = Add(s, w)
            }>
        }""",
        w=W,
    )
    x = normal(2, 8)
    y, stacked = session(proto, cuda()).run(None, {"x": on_device(x), "n": np.array(2)})
    same(y, x + W + W, strict=True), same(stacked, [x, x + W])


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_plans_share_their_memory_and_give_it_back_except_for_live_outputs(ending):
    shift = session(SHIFT, cuda())
    device, binding = device_of(shift), shift.io_binding()
    for rows in (8, 64, 16, 8, 8):
        check(shift, rows)
    assert sorted(device.allocations.values()) == [W.nbytes, 2 * 64 * W.nbytes]
    binding.bind_cpu_input("x", normal(2, 8))
    binding.bind_output("y", DEVICE)
    shift.run_with_iobinding(binding)
    (y,) = binding.get_outputs()
    shift.run_with_iobinding(binding)
    gc.disable()
    try:
        del binding
        shift = shift.close() or shift if ending == "close" else None
        assert len(device.allocations) == 1 and not getattr(device, "pinned", None)
        same(y.numpy(), normal(2, 8) + W)
        del y
        assert not device.allocations
    finally:
        gc.enable()


def test_the_session_works_after_running_out_of_memory():
    shift = session(SHIFT, cuda(emulate=True))
    device_of(shift).memory_bytes = 4096
    check(shift, 2), check(shift, 2)
    with pytest.raises(tercet.ProviderError, match="out of memory"):
        check(shift, 1000)
    check(shift, 2), check(shift, 2)


def test_gpu_mem_limit_is_kept_and_a_large_arena_makes_way_for_an_output():
    shift = session(SHIFT, cuda(gpu_mem_limit="4200"))
    with pytest.raises(tercet.ProviderError, match="out of memory: gpu_mem_limit is 4200 bytes"):
        check(shift, 65)
    check(shift, 56), check(shift, 64)
    binding = shift.io_binding()
    binding.bind_cpu_input("x", normal(32, 8))
    binding.bind_output("y", DEVICE)
    shift.run_with_iobinding(binding)
    same(binding.copy_outputs_to_cpu()[0], normal(32, 8) + W)
    assert sum(device_of(shift).allocations.values()) <= 4200


def test_concurrent_runs_of_different_shapes_places_and_sessions():
    sessions = [session(SHIFT, cuda()) for _ in range(2)]

    def run(turn):
        check(sessions[turn % 2], 2 + turn % 5 * 40, turn, on_device if turn % 3 else np.asarray)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(120)))
