"""Real cuDNN graphs, built and validated as far as that goes without a GPU."""

import ctypes
import importlib.util
import itertools
import json
import math
import struct
from types import SimpleNamespace
from unittest import mock

import pytest
import test_cuda_epilogues as epilogues
from fusion_support import scheduled
from support import LAYOUTS
from test_cuda_attention import attention
from test_cuda_products import CONVOLUTIONS, TYPES, convolution

from gpu_ep.descriptors import NoSuchEngine
from gpu_ep.steps import LibraryCall
from tercet import ProviderError

if not all(map(importlib.util.find_spec, ("cupy", "nvmath", "cudnn"))):
    pytest.skip("the cuda extra is not installed", allow_module_level=True)

from gpu_ep.devices import cudnn_graphs

cudnn = cudnn_graphs.cudnn
STREAM, HANDLE = 77, 9


def last_call(proto, feeds, layout="auto", **options):
    return [step for step in scheduled(proto, feeds, layout, **options) if isinstance(step, LibraryCall)][-1]


def accepted(descriptor):
    graph = cudnn_graphs.Graph(descriptor, handle=0).frontend
    graph.validate()
    graph.build_operation_graph()
    return graph


def assert_numbered_as_called(graph, call):
    """`run` gives the addresses of the call's tensors to the numbers 1, 2 and so on."""
    stated = [graph.query_tensor_attributes_of_uid(uid) for uid in range(1, len(call.tensors) + 1)]
    assert [math.prod(tensor.get_dim()) for tensor in stated] == [tensor.size for tensor in call.tensors]
    assert (tuple(stated[-1].get_dim()), tuple(stated[-1].get_stride())) == call.descriptor.y


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("case", "kind"), list(itertools.product(CONVOLUTIONS, TYPES)))
def test_cudnn_accepts_the_graph(case, kind, layout):
    call = last_call(*convolution(case, kind)[:2], layout)
    assert_numbered_as_called(accepted(call.descriptor), call)


@pytest.mark.parametrize(
    ("epilogue", "geometry", "kind", "layout"),
    [
        *((epilogue, "2-D", "float16", "NHWC") for epilogue in epilogues.PRECOMPILED | epilogues.GENERATED),
        *(
            ("residual and relu", geometry, *form)
            for geometry in epilogues.GEOMETRIES | epilogues.TRANSPOSED
            for form in (("float", "NCHW"), ("float16", "NHWC"))
        ),
    ],
)
def test_cudnn_accepts_the_fused_or_transposed_graph(epilogue, geometry, kind, layout):
    call = last_call(*epilogues.convolution(epilogue, geometry, kind), layout)
    assert_numbered_as_called(accepted(call.descriptor), call)


@pytest.mark.parametrize("geometry", ["2-D", "up 2-D"])
def test_cudnn_rejects_a_wrong_graph(geometry):
    descriptor = last_call(*epilogues.convolution("relu", geometry)).descriptor
    with pytest.raises(RuntimeError, match="BAD_PARAM"):
        accepted(descriptor._replace(window=descriptor.window._replace(strides=(3, 3))))


def test_the_frontend_takes_the_attention_graph():
    """Validating this one asks the driver which GPU there is."""
    descriptor = last_call(*attention("BERT", "float16")).descriptor
    graph = json.loads(str(cudnn_graphs.Graph(descriptor, handle=0).frontend))
    (node,) = graph["nodes"]
    assert struct.unpack(">f", bytes.fromhex(node["attn_scale_value"])) == (0.25,)
    names = {
        "Q": descriptor.q,
        "K": descriptor.k,
        "V": descriptor.v,
        "Bias": descriptor.mask,
        "O": descriptor.y,
    }
    for uid, (name, image) in enumerate(names.items(), 1):
        tensor = graph["tensors"][str((node["inputs"] | node["outputs"])[name])]
        assert (tensor["uid"], tuple(tensor["dim"]), tuple(tensor["stride"])) == (uid, *image)


@pytest.fixture
def frontend(monkeypatch):
    """Stands in for a graph from the point where it needs a GPU."""
    results = {"get_workspace_size.return_value": 512, "get_execution_plan_count.return_value": 3}
    graph, describe = mock.Mock(spec=cudnn.pygraph, **results), cudnn_graphs.Graph
    graph.execute = lambda *arguments, **keywords: cudnn.pygraph.execute(graph, *arguments, **keywords)

    def stand_in(call, handle):
        return SimpleNamespace(frontend=graph, numbers=describe(call, 0).numbers)

    monkeypatch.setattr(cudnn_graphs, "Graph", stand_in)
    for name in ("create_handle", "set_stream", "destroy_handle"):
        monkeypatch.setattr(cudnn, name, mock.Mock(return_value=HANDLE))
    return graph


def routine_for(descriptor):
    return cudnn_graphs.Library(SimpleNamespace(ptr=STREAM)).routine(descriptor)


@pytest.mark.parametrize(
    ("kind", "use_tf32", "barred"), [("float", 0, 1), ("float", 1, 0), ("float16", 0, 0)]
)
def test_cudnn_bars_tensor_cores_from_float32_before_it_chooses(frontend, kind, use_tf32, barred):
    routine = routine_for(last_call(*convolution("plain", kind)[:2], use_tf32=use_tf32).descriptor)
    routine.run(1000, 2000, 3000, 4000)
    cudnn.set_stream.assert_called_once_with(HANDLE, STREAM)
    frontend._execute.assert_called_once_with({1: 1000, 2: 2000, 3: 3000}, 4000, HANDLE)
    order = [name for name, _, _ in frontend.method_calls]
    positions = [
        order.index(name) for name in ("create_execution_plans", "deselect_numeric_notes", "check_support")
    ]
    assert positions == sorted(positions) and routine.workspace_bytes == 512
    assert frontend.deselect_numeric_notes.call_args.args[0].count(cudnn.numerical_note.TENSOR_CORE) == barred


def test_an_activations_numbers_are_passed_from_the_host(frontend):
    routine = routine_for(last_call(*epilogues.convolution("leaky", kind="float16")).descriptor)
    routine.run(1000, 2000, 3000, 4000, 5000)
    addresses = frontend._execute.call_args.args[0]
    numbers = [ctypes.c_float.from_address(addresses[uid]).value for uid in sorted(addresses)[4:]]
    assert numbers == pytest.approx([0, 0.01])


@pytest.mark.parametrize(
    ("search", "modes"),
    [("HEURISTIC", ["A", "FALLBACK"]), ("EXHAUSTIVE", ["B", "FALLBACK"]), ("DEFAULT", ["FALLBACK"])],
)
def test_the_search_chooses_cudnns_lists(frontend, search, modes):
    routine_for(last_call(*convolution("plain")[:2], cudnn_conv_algo_search=search).descriptor)
    assert [mode.name for mode in frontend.create_execution_plans.call_args.args[0]] == modes


def test_an_engine_is_built_by_its_position_and_a_refusal_is_an_error(frontend):
    descriptor = last_call(*convolution("plain")[:2]).descriptor
    routine_for(descriptor._replace(engine=2))
    frontend.build_plan_at_index.assert_called_once_with(2)
    with pytest.raises(NoSuchEngine):
        routine_for(descriptor._replace(engine=3))
    frontend.check_support.side_effect = cudnn.cudnnGraphNotSupportedError("no engine")
    with pytest.raises(ProviderError, match="no engine"):
        routine_for(descriptor)
