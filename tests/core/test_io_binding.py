"""OrtValue and IOBinding on the host. Each snippet runs on ONNX Runtime too."""

import gc
import weakref

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from support import model, normal, ort_session, session

import tercet
from tercet import InputError, OrtValue

PAIR = "g (float[N,3] x, float[N,3] z) => (float[N,3] s, float[N,3] d) { s = Add(x, z) d = Sub(x, z) }"
X, Z = normal(2, 3), normal(2, 3, seed=1)
same = np.testing.assert_array_equal


@pytest.fixture(params=[onnxruntime, tercet], ids=["ort", "tercet"])
def runtime(request):
    return request.param


@pytest.fixture
def pair(runtime):
    return (session if runtime is tercet else ort_session)(model(PAIR))


def test_a_host_value_describes_and_shares_its_array(runtime):
    array = X.copy()
    value = runtime.OrtValue.ortvalue_from_numpy(array)
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(float)", 1)
    assert (value.device_name(), value.data_ptr(), value.tensor_size_in_bytes()) == (
        "cpu",
        array.ctypes.data,
        24,
    )
    assert value.is_tensor() and value.has_value() and not value.is_tensor_sequence()
    value.update_inplace(Z)
    same(array, Z)
    same(np.asarray(value), Z)


@pytest.mark.parametrize(
    ("given", "name"), [(np.int64, "int64"), (np.float64, "double"), (onnx.TensorProto.BFLOAT16, "bfloat16")]
)
def test_a_value_is_made_from_a_shape_and_either_kind_of_type(runtime, given, name):
    value = runtime.OrtValue.ortvalue_from_shape_and_type([4, 0, 2], given)
    assert (value.shape(), value.data_type()) == ([4, 0, 2], f"tensor({name})")


def test_dlpack_shares_memory_both_ways(runtime):
    array = X.copy()
    value = runtime.OrtValue.from_dlpack(array)
    view = np.from_dlpack(value)
    assert value.__dlpack_device__() == (1, 0) and value.data_ptr() == view.ctypes.data == array.ctypes.data
    same(view, X)


def test_outputs_come_in_the_order_in_which_they_were_bound(pair):
    binding, z = pair.io_binding(), Z.copy()
    binding.bind_cpu_input("x", X)
    binding.bind_input("z", "cpu", 0, np.float32, z.shape, z.ctypes.data)
    binding.bind_output("d")
    binding.bind_output("s", "cpu")
    binding.synchronize_inputs()
    pair.run_with_iobinding(binding)
    binding.synchronize_outputs()
    same(binding.copy_outputs_to_cpu(), [X - Z, X + Z])
    same([value.numpy() for value in binding.get_outputs()], [X - Z, X + Z])


def test_bound_buffers_are_read_and_written_on_each_run(runtime, pair):
    binding, x = pair.io_binding(), runtime.OrtValue.ortvalue_from_numpy(X.copy())
    s, d = runtime.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32), np.empty_like(X)
    binding.bind_ortvalue_input("x", x)
    binding.bind_cpu_input("z", Z)
    binding.bind_ortvalue_output("s", s)
    binding.bind_output("d", "cpu", 0, np.float32, d.shape, d.ctypes.data)
    for factor in (1, 2):
        x.update_inplace(factor * X)
        pair.run_with_iobinding(binding)
        same([s.numpy(), d], [factor * X + Z, factor * X - Z])
    assert binding.get_outputs()[0].data_ptr() == s.data_ptr()
    binding.clear_binding_outputs()
    assert binding.get_outputs() == []
    binding.bind_output("s")
    binding.clear_binding_inputs()
    with pytest.raises(Exception, match=r"Missing Input|no value was given"):
        pair.run_with_iobinding(binding)


def test_run_takes_and_gives_values(runtime, pair):
    feeds = {"x": runtime.OrtValue.ortvalue_from_numpy(X), "z": runtime.OrtValue.ortvalue_from_numpy(Z)}
    same([value.numpy() for value in pair.run_with_ort_values(["d"], feeds)], [X - Z])
    same(pair.run(None, feeds), [X + Z, X - Z])


def bound(proto, **inputs):
    running = session(proto)
    binding = running.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    return running, binding


def test_a_later_run_leaves_outputs_alone_and_may_change_their_shape():
    pair, binding = bound(model(PAIR), x=X, z=Z)
    binding.bind_output("s")
    pair.run_with_iobinding(binding)
    (first,) = binding.get_outputs()
    binding.bind_cpu_input("x", X[:1])
    binding.bind_cpu_input("z", X[:1])
    pair.run_with_iobinding(binding)
    same(first.numpy(), X + Z)
    same(binding.get_outputs()[0].numpy(), 2 * X[:1])


def test_outputs_may_be_bound_to_inputs_but_not_to_each_other():
    x, z = X.copy(), Z.copy()
    swap, binding = bound(
        model("g (float[2,3] x, float[2,3] z) => (float[2,3] x, float[2,3] z) {}"), x=x, z=z
    )
    binding.bind_ortvalue_output("x", z)
    binding.bind_ortvalue_output("z", x)
    swap.run_with_iobinding(binding)
    same([x, z], [Z, X])
    binding.bind_ortvalue_output("z", z[::-1])
    with pytest.raises(InputError, match="'x' and 'z' are bound to memory that overlaps"):
        swap.run_with_iobinding(binding)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b: b.bind_cpu_input("w", X), "no input 'w'"),
        (lambda b: b.bind_output("w"), r"cannot return \['w'\]"),
        (lambda b: b.bind_output("s", "tpu"), "unknown device type 'tpu'"),
        (lambda b: b.bind_output("s", buffer_ptr=X.ctypes.data), "needs an element_type and a shape"),
        (lambda b: b.bind_input("x", "cpu", 0, np.float32, [2, 3], 0), "not an address"),
        (lambda b: b.bind_input("x", "cpu", 0, str, [2, 3], 8), "not a numeric type"),
        (lambda b: b.bind_input("x", "cpu", 0, np.float32, [-1, 3], 8), "not a shape"),
        (lambda b: b.bind_ortvalue_input("x", [1.0]), "no DLPack array"),
        (lambda b: b.bind_ortvalue_output("s", np.broadcast_to(X[0], (2, 3))), "read-only"),
        (
            lambda b: b.bind_ortvalue_output("s", X.T.copy()),
            r"is float32\[2, 3\], and is bound to float32\[3",
        ),
        (lambda b: b.bind_ortvalue_output("s", np.empty((2, 3))), "is bound to float64"),
        (lambda b: b.bind_output("s") or b.get_outputs(), "no value until"),
        (lambda b: None, "no output is bound"),
        (lambda b: session(model(PAIR)).run_with_iobinding(b), "this session's io_binding"),
        (lambda b: OrtValue.ortvalue_from_numpy(X.copy()).update_inplace(X[0]), "cannot be updated from"),
    ],
)
def test_a_mistake_is_named_and_the_binding_still_works(mistake, message):
    pair, binding = bound(model(PAIR), x=X, z=Z)
    with pytest.raises(tercet.Error, match=message):
        mistake(binding)
        pair.run_with_iobinding(binding)
    binding.bind_output("s")
    pair.run_with_iobinding(binding)
    same(binding.copy_outputs_to_cpu(), [X + Z])


def test_a_sequence_passes_from_one_run_to_the_next():
    grow = session(
        model("g (seq(float[2,3]) q, float[2,3] x) => (seq(float[2,3]) r) { r = SequenceInsert(q, x) }")
    )
    (once,) = grow.run_with_ort_values(None, {"q": [], "x": OrtValue.ortvalue_from_numpy(X)})
    assert once.is_tensor_sequence() and once.data_type() == "seq(tensor(float))"
    same(grow.run(None, {"q": once, "x": Z})[0], [X, Z])


@pytest.mark.parametrize("dtype", [np.bool_, np.uint16, ml_dtypes.bfloat16, np.complex128])
@pytest.mark.parametrize("view", [np.s_[...], np.s_[::-1, ::2], np.s_[:0], np.s_[1, 1, ...]])
def test_dlpack_keeps_types_and_strides(dtype, view):
    array = np.arange(12).reshape(3, 4).astype(dtype)[view]
    back = OrtValue.from_dlpack(OrtValue.ortvalue_from_numpy(array)).numpy()
    same(back, array, strict=True)
    assert np.shares_memory(back, array) == bool(array.size)


def test_dlpack_keeps_the_source_alive_for_just_as_long_as_it_is_needed():
    array = X.copy()
    source, capsule = weakref.ref(array), array.__dlpack__()
    view = np.from_dlpack(OrtValue.from_dlpack(capsule))
    with pytest.raises(InputError, match="has been used"):
        OrtValue.from_dlpack(capsule)
    del array
    same(source(), X)
    del view
    assert source() is None


def test_pytorch_tensors_are_inputs_and_outputs():
    torch = pytest.importorskip("torch")
    negate = session(model("g (bfloat16[3,2] x) => (bfloat16[3,2] y) { y = Neg(x) }"))
    x = torch.from_numpy(X).bfloat16().T
    assert torch.equal(torch.from_dlpack(negate.run_with_ort_values(None, {"x": x})[0]), -x)
    with pytest.raises(InputError, match=r"input 'x'.*detach"):
        negate.run(None, {"x": x.requires_grad_()})


def test_a_closed_session_lets_go_of_its_plans_and_says_that_it_is_closed():
    with session(model(PAIR)) as pair:
        pair.run(None, {"x": X, "z": Z})
        plan = weakref.ref(pair._latest[1])
    gc.collect(0)
    assert plan() is None and len(pair.get_inputs()) == 2
    with pytest.raises(tercet.Error, match="has been closed"):
        pair.run(None, {"x": X, "z": Z})


def test_a_binding_runs_on_openvino():
    pytest.importorskip("openvino")
    pair, s = session(model(PAIR), "openvino"), np.empty_like(X)
    binding = pair.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_input("z", OrtValue.ortvalue_from_numpy(Z))
    binding.bind_ortvalue_output("s", s)
    binding.bind_output("d")
    pair.run_with_iobinding(binding)
    same([s, binding.get_outputs()[1].numpy()], [X + Z, X - Z])
