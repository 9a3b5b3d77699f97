import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from contreg_d2.errors import UserError
from contreg_d2.runtime import backends
from contreg_d2.runtime.backends import BACKENDS, Backend, Graph, import_extra

BFLOAT16, INT8 = Backend("OpenVINO", "bfloat16"), Backend("OpenVINO", "INT8")


def convolution(backend):
    """A graph for any batch and size, with the outputs `y` and `minus`."""
    weights = numpy_helper.from_array(np.random.default_rng(0).normal(size=(8, 8, 3, 3)).astype("f"), "w")
    x, *ends = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 8, "height", "width"])
        for name in ("x", "y", "minus")
    )
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4),
        helper.make_node("Neg", ["y"], ["minus"]),
    ]
    graph = helper.make_graph(nodes, "convolution", [x], ends, [weights])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    helper.set_model_props(model, backend.to_metadata())
    return model.SerializeToString()


def noise(count=2, side=16):
    return {"x": np.random.default_rng(side).normal(size=(count, 8, side, side)).astype("f")}


def error_of(graph, inputs):
    [exact], [minus, y] = Graph(convolution(Backend())).run(["y"], inputs), graph.run(["minus", "y"], inputs)
    assert y.shape == exact.shape and np.allclose(minus, -y, rtol=0.01)
    return np.abs(y - exact).max()


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_only_a_graph_that_names_bfloat16_computes_in_it(backend, tmp_path):
    if backend == BFLOAT16 and backend.obstacle():
        pytest.skip(backend.obstacle())
    (tmp_path / "é.onnx").write_bytes(convolution(backend))
    graph = Graph(tmp_path / "é.onnx")
    assert graph.backend == backend and graph.outputs == ["y", "minus"]
    for inputs in (noise(), noise(3, 24)):
        assert 1e-3 < error_of(graph, inputs) < 0.5 if backend == BFLOAT16 else error_of(graph, inputs) < 1e-4


@pytest.mark.parametrize("backend", [Backend("OpenVINO"), INT8], ids=str)
def test_threads_that_share_a_graph_get_their_own_results(backend):
    graph, batches = Graph(convolution(backend)), [noise(1, side) for side in (16, 17, 18)] * 20
    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(lambda inputs: error_of(graph, inputs), batches)) < 1e-4


@pytest.mark.parametrize("cause", ["pip install openvino", "this CPU has no"])
def test_where_its_back_end_is_lacking_float_falls_back_and_int8_is_refused(monkeypatch, caplog, cause):
    if "pip" in cause:
        monkeypatch.setitem(sys.modules, "openvino", None)
        monkeypatch.setattr(backends, "_openvino", backends._openvino.__wrapped__)  # as in a new process
    else:
        monkeypatch.setattr(backends, "_CAPABILITIES", {"bfloat16": "NONE", "INT8": "NONE"})
    monkeypatch.setattr(backends.logger, "handlers", [caplog.handler])
    graph = Graph(convolution(BFLOAT16))
    assert (graph.chosen, graph.backend) == (BFLOAT16, Backend()) and error_of(graph, noise()) == 0
    assert "with onnxruntime in float32, not OpenVINO in bfloat16" in caplog.text and cause in caplog.text
    with pytest.raises(UserError, match=f"checked only with OpenVINO in INT8, but .*{cause}"):
        Graph(convolution(INT8))


def test_an_unknown_back_end_is_refused():
    with pytest.raises(UserError, match="made for OpenVINO in INT4"):
        Graph(convolution(Backend("OpenVINO", "INT4")))


def test_openvino_never_loads_its_telemetry(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("import os; os._exit(7)")
    guarded = "from contreg_d2.runtime.backends import import_extra; import_extra('openvino')"
    statuses = [
        subprocess.call([sys.executable, "-c", f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {code}"])
        for code in (guarded, "import openvino")
    ]
    assert statuses == [0, 7]


def test_a_provider_that_is_listed_but_cannot_start_is_refused_unless_optional(monkeypatch):
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1])] for name in "xy"]
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", *ends)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    providers = ["ROCMExecutionProvider", "CPUExecutionProvider"]  # as a GPU build lists them on any PC
    monkeypatch.setattr(import_extra("onnxruntime"), "get_available_providers", lambda: providers)
    with pytest.warns(UserWarning, match="not in available"):
        with pytest.raises(UserError, match="ROCMExecutionProvider could not start"):
            Graph(model.SerializeToString(), providers[:1])
        started = Graph(model.SerializeToString(), providers[:1], optional=True)
    assert started.providers == providers[1:]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "the extra_of_a_test package is missing"),
        ("import absent_dependency", "installed, but cannot be loaded: No module named 'absent_dependency'"),
        ("raise ImportError('DLL load failed')", "DLL load failed.*Visual C"),
        ("import ctypes; ctypes.CDLL('libabsent.so')", "installed, but cannot be loaded: .*libabsent"),
    ],
)
def test_a_package_that_cannot_load_is_not_called_missing(tmp_path, monkeypatch, source, message):
    if source:
        (tmp_path / "extra_of_a_test.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=message):
        import_extra("extra_of_a_test")


def test_telemetry_is_off_before_onnxruntime_starts():
    code = """
import os, sys
def watch(event, arguments):
    if event == "import" and arguments[0].startswith("onnxruntime.capi"):
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)
sys.addaudithook(watch)
from contreg_d2.runtime.backends import import_extra
import_extra("onnxruntime")
"""
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip() == "1"


def test_ctrl_c_still_works_after_two_openvino_graphs_are_dropped(tmp_path):
    (tmp_path / "graph.onnx").write_bytes(convolution(Backend("OpenVINO")))
    code = f"""
import ctypes, pathlib, signal
from contreg_d2.runtime.backends import Graph
first, second = (Graph(pathlib.Path({str(tmp_path / "graph.onnx")!r})) for _ in range(2))
stacks = [ctypes.create_string_buffer(24) for _ in range(2)]
ctypes.CDLL(None).sigaltstack(None, stacks[0])
del first, second
ctypes.CDLL(None).sigaltstack(None, stacks[1])
assert stacks[0].raw == stacks[1].raw, "the signal stack is now one that was freed"
signal.signal(signal.SIGINT, lambda *_: print("handled"))
signal.raise_signal(signal.SIGINT)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "handled\n"
