import os
import subprocess
import sys

import pytest
from onnx import TensorProto, helper

from contreg_d2.errors import UserError
from contreg_d2.runtime.backends import Graph, import_extra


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
    assert started._session.get_providers() == providers[1:]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "need the extra_of_a_test package"),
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
