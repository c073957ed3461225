"""Bias, residual and activation inside a library call, and what happens where the library falls short."""

import numpy as np
import pytest
import support
from fusion_support import TYPES, assert_matches_cpu, decline, graph, names_of, scheduled
from support import normal

from gpu_ep.descriptors import POINTWISE, Epilogue, NoSuchEngine
from gpu_ep.devices import numpy_library
from gpu_ep.devices.emulated import EmulatedDevice
from tercet import OptionError, ProviderError

# What follows `c = Conv(x, w, b)`. The last of these need an engine that cuDNN generates.
PRECOMPILED = {
    "bias": "y = Identity(c)",
    "relu": "y = Relu(c)",
    "residual": "y = Add(r, c)",
    "residual and relu": "s = Add(c, r) y = Relu(s)",
}
GENERATED = {
    "relu6": "y = Clip(c, zero, six)",
    "leaky": "y = LeakyRelu(c)",
    "hard swish": "y = HardSwish(c)",
    "silu": "s = Sigmoid(c) m = Mul(c, s) y = Transpose<perm=[0,2,3,1]>(m)",
    "gelu": "s = Add(c, r) y = Gelu(s)",
    "tanh": "y = Tanh(c)",
}
# Attributes, and the shapes of the input, the weights and the result.
GEOMETRIES = {
    "2-D": ("Conv<pads=[1,1,1,1]>", (2, 8, 5, 6), (8, 8, 3, 3), (2, 8, 5, 6)),
    "1-D": ("Conv<strides=[2]>", (2, 3, 9), (4, 3, 3), (2, 4, 4)),
    "3-D grouped": ("Conv<group=2>", (1, 4, 3, 4, 5), (6, 2, 2, 2, 2), (1, 6, 2, 3, 4)),
    "depthwise": ("Conv<group=4>", (1, 4, 5, 5), (4, 1, 3, 3), (1, 4, 3, 3)),
    "one pixel": ("Conv", (1, 8, 1, 1), (4, 8, 1, 1), (1, 4, 1, 1)),
    "one filter": ("Conv", (2, 3, 4, 4), (1, 3, 2, 2), (2, 1, 3, 3)),
}
TRANSPOSED = {
    "up 2-D": ("ConvTranspose<strides=[2,2], pads=[1,1,1,1]>", (2, 4, 3, 5), (4, 8, 4, 4), (2, 8, 6, 10)),
    "up 1-D": (
        "ConvTranspose<strides=[3], output_padding=[2], dilations=[2]>",
        (1, 3, 4),
        (3, 2, 2),
        (1, 2, 14),
    ),
    "up 3-D grouped": (
        "ConvTranspose<group=2, strides=[1,2,2]>",
        (1, 4, 2, 2, 3),
        (4, 3, 2, 2, 2),
        (1, 6, 3, 4, 6),
    ),
    "up depthwise": ("ConvTranspose<group=3, strides=[2,2]>", (2, 3, 2, 2), (3, 1, 3, 3), (2, 3, 5, 5)),
}


def convolution(epilogue, geometry="2-D", kind="float"):
    """The residual is a convolution too, so that it lies as the result does."""
    (node, x, w, y), dtype = (GEOMETRIES | TRANSPOSED)[geometry], TYPES[kind]
    feeds = {"x": normal(*x, dtype=dtype)}
    constants = {
        "w": normal(*w, dtype=dtype),
        "u": normal(*w, dtype=dtype, seed=1),
        "b": normal(y[1], dtype=dtype),
    }
    body = f"r = {node}(x, u) c = {node}(x, w, b) {(PRECOMPILED | GENERATED)[epilogue]}"
    return graph(body, feeds, zero=np.zeros((), dtype), six=np.array(6, dtype), **constants), feeds


def last_call(proto, feeds, layout="auto", **options):
    """The last library call, and how many launches that compute something follow it."""
    steps = scheduled(proto, feeds, layout, **options)
    position = max(i for i, step in enumerate(steps) if hasattr(step, "descriptor"))
    formulas = [dict(step.kernel.structure)["formula"] for step in steps[position + 1 :]]
    return steps[position].descriptor, sum(formula.steps[-1].op != "input" for formula in formulas)


@pytest.mark.parametrize(
    ("epilogue", "geometry", "kind", "layout"),
    [
        *((epilogue, "2-D", "float", "NCHW") for epilogue in PRECOMPILED),
        *(("residual and relu", geometry, "float", "NCHW") for geometry in list(GEOMETRIES)[1:]),
        *((epilogue, "2-D", "float16", "NHWC") for epilogue in GENERATED),
        *(("residual and relu", "2-D", kind, "NHWC") for kind in TYPES),
        *(("residual and relu", geometry, "float16", "NHWC") for geometry in TRANSPOSED),
    ],
)
def test_a_convolution_and_its_epilogue_are_one_call(epilogue, geometry, kind, layout):
    proto, feeds = convolution(epilogue, geometry, kind)
    descriptor, launches = last_call(proto, feeds, layout)
    assert descriptor.epilogue and descriptor.transposed == (geometry in TRANSPOSED) and not launches
    assert_matches_cpu(proto, feeds, layout)


@pytest.mark.parametrize(("epilogue", "geometry"), [("hard swish", "2-D"), ("relu", "up 2-D")])
def test_float32_gets_a_generated_engine_only_with_tf32(epilogue, geometry):
    proto, feeds = convolution(epilogue, geometry)
    assert last_call(proto, feeds, "NHWC")[1] == 1
    assert last_call(proto, feeds, "NHWC", use_tf32=True)[1] == 0
    assert_matches_cpu(proto, feeds, "NHWC")


PRODUCTS = {
    "bias": ("p = MatMul(x, w) y = Add(b, p)", Epilogue()),
    "relu alone": ("p = MatMul(x, w) y = Relu(p)", "relu"),
    "residual": ("p = MatMul(x, w) s = Add(p, b) y = Add(r, s)", Epilogue(residual=True)),
    "batched": ("p = MatMul(x, ws) s = Add(p, r) t = Add(s, b) y = Relu(t)", "relu"),
    "Gemm between reshapes": (
        "f = Flatten<axis=2>(x) g = Gemm(f, w, b) shape = Shape(r) s = Reshape(g, shape) y = Add(s, r)",
        Epilogue(residual=True),
    ),
}


def product(body, kind="float"):
    dtype = TYPES[kind]
    feeds = {"x": normal(2, 5, 7, dtype=dtype), "r": normal(2, 5, 4, dtype=dtype)}
    shapes = {"w": (7, 4), "ws": (2, 7, 4), "b": (4,), "rows": (5, 1)}
    return graph(body, feeds, **{name: normal(*shape, dtype=dtype) for name, shape in shapes.items()}), feeds


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("case", PRODUCTS)
def test_a_product_and_its_epilogue_are_one_call(case, kind):
    body, expected = PRODUCTS[case]
    (call,) = scheduled(*product(body, kind))
    assert call.descriptor.epilogue.activation if expected == "relu" else call.descriptor.epilogue == expected
    assert_matches_cpu(*product(body, kind))


@pytest.mark.parametrize(
    "rest", ["y = Gelu(p)", "y = Add(p, rows)", "y = Add(p, p)", "y = Sub(p, r)", "s = Relu(p) y = Add(s, r)"]
)
def test_what_cublaslt_cannot_add_is_a_launch_of_ours(rest):
    proto, feeds = product(f"p = MatMul(x, w) {rest}")
    assert names_of(scheduled(proto, feeds)) == ["Gemm", "map_strided"]
    assert_matches_cpu(proto, feeds)


def with_nan(model):
    proto, feeds = model
    feeds["x"].flat[0] = np.nan
    return proto, feeds


ACTIVATED = {
    "Conv": lambda: with_nan(convolution("residual and relu")),
    "MatMul": lambda: with_nan(product(PRODUCTS["batched"][0])),
}


@pytest.mark.parametrize("model", ACTIVATED)
def test_a_nan_gets_through_a_fused_relu(model):
    (y,) = assert_matches_cpu(*ACTIVATED[model]())
    assert np.isnan(y).any()


@pytest.mark.parametrize("model", ACTIVATED)
def test_a_declined_epilogue_runs_unfused(monkeypatch, model):
    decline(monkeypatch, lambda descriptor: descriptor.epilogue)
    assert last_call(*ACTIVATED[model]())[1] == 1
    assert_matches_cpu(*ACTIVATED[model](), emulate=True)


@pytest.mark.parametrize("relu", [np.fmax, lambda x, low: np.clip(x, low, np.finfo(np.float32).max)])
@pytest.mark.parametrize("model", ACTIVATED)
def test_a_library_relu_that_drops_nan_or_infinity_is_not_used(monkeypatch, model, relu):
    run = numpy_library.run

    def faulty(*arguments):
        with monkeypatch.context() as patch:
            patch.setitem(POINTWISE, "maximum", relu)
            run(*arguments)

    monkeypatch.setattr(numpy_library, "run", faulty)
    assert last_call(*ACTIVATED[model]())[0].epilogue is None
    assert_matches_cpu(*ACTIVATED[model](), emulate=True)


@pytest.mark.parametrize("geometry", ["up 2-D", "up 3-D grouped"])
def test_a_declined_gradient_runs_as_plain_convolutions(monkeypatch, geometry):
    decline(monkeypatch, lambda descriptor: descriptor.transposed)
    assert_matches_cpu(*convolution("relu", geometry, "float16"), emulate=True)


def test_a_call_with_no_other_form_is_an_error_if_declined(monkeypatch):
    decline(monkeypatch, lambda descriptor: True)
    with pytest.raises(ProviderError, match="no engine"):
        scheduled(*convolution("relu"))


@pytest.mark.parametrize(("search", "chosen"), [(None, None), ("DEFAULT", None), ("exhaustive", 2)])
def test_only_an_exhaustive_search_times_engines(monkeypatch, search, chosen):
    offer, ran, milliseconds = EmulatedDevice.routine, [], {0: 5.0, 2: 1.0, 3: 2.0}

    def routine(device, descriptor):
        assert descriptor.search == (search or "HEURISTIC").upper()
        if descriptor.engine not in (None, *milliseconds):
            raise (ProviderError if descriptor.engine == 1 else NoSuchEngine)("not this one")
        offered = offer(device, descriptor._replace(engine=None))
        return offered._replace(
            run=lambda *addresses: (ran.append(descriptor.engine), offered.run(*addresses))
        )

    monkeypatch.setattr(EmulatedDevice, "routine", routine)
    monkeypatch.setattr(EmulatedDevice, "time", lambda device, work: (work(), milliseconds[ran[-1]])[1])
    options = {"cudnn_conv_algo_search": search} if search else {}
    assert_matches_cpu(*convolution("relu"), emulate=True, **options)
    assert ran[-1] == chosen and set(ran) == (set(milliseconds) if chosen else {None})


def test_an_unknown_search_is_an_error():
    with pytest.raises(OptionError, match="HEURISTIC, EXHAUSTIVE, DEFAULT"):
        support.session(convolution("relu")[0], support.cuda(cudnn_conv_algo_search="quick"))
