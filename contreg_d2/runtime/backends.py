"""Running ONNX graphs."""

import importlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from contreg_d2.errors import UserError

Provider = str | tuple[str, dict[str, Any]]  # an execution provider's name, alone or with its options

_CPU = "CPUExecutionProvider"


class Graph:
    """An ONNX graph, ready to run.

    Args:
        model: the file, or its content.
        providers: onnxruntime's, in order of preference. One that cannot start is an error. The CPU's comes
            last in any case, for operators that the others lack.
        threads: for the CPU. With 0, OMP_NUM_THREADS if that is set, and otherwise one for each core.
        optional: whether a provider that cannot start is passed over instead.

    Attributes:
        metadata: the file's.
        outputs: the names of the graph's outputs, in order.
    """

    def __init__(
        self,
        model: Path | bytes,
        providers: Sequence[Provider] = (),
        threads: int = 0,
        optional: bool = False,
    ) -> None:
        self._session = _start_session(model, providers, threads, optional)
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self.outputs: list[str] = [output.name for output in self._session.get_outputs()]

    def run(self, outputs: Sequence[str], inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """The named outputs, in that order."""
        return self._session.run(outputs, inputs)


def import_extra(name: str) -> ModuleType:
    """A module of `onnx` or `onnxruntime`, or an error that says why it cannot be had."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, as onnxruntime starts
    try:
        module = importlib.import_module(name)
    except Exception as error:  # a native library that cannot load raises several types
        package = name.partition(".")[0]
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            raise UserError(f"ONNX files need the {package} package: pip install onnx onnxruntime") from error
        hint = "; on Windows it needs Microsoft's Visual C++ Redistributable" if "DLL" in str(error) else ""
        raise UserError(f"{package} is installed, but cannot be loaded: {error}{hint}") from error
    if name == "onnxruntime":
        module.disable_telemetry_events()  # some Windows builds do not read the variable
    return module


def _start_session(model: Path | bytes, providers: Sequence[Provider], threads: int, optional: bool) -> Any:
    runtime = import_extra("onnxruntime")
    names = [provider if isinstance(provider, str) else provider[0] for provider in providers]
    if missing := sorted(set(names) - set(available := runtime.get_available_providers())):
        raise UserError(f"this onnxruntime has no {missing[0]}, only {', '.join(available)}")
    options, wanted = runtime.SessionOptions(), os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = threads or (int(wanted) if wanted.isdecimal() else 0)
    # Its idle threads would otherwise spin on the cores that resizing and suppression need next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Left to itself, onnxruntime goes on without a provider that fails, and a line slows to the CPU's pace.
    session = runtime.InferenceSession(model, options, providers=[*providers, *[_CPU] * (_CPU not in names)])
    if not optional and (failed := [name for name in names if name not in session.get_providers()]):
        raise UserError(f"{failed[0]} could not start; its driver or libraries may be missing")
    session.disable_fallback()
    return session
