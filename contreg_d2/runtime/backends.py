"""Running ONNX graphs, with onnxruntime or OpenVINO, in the precision that they were checked in."""

import importlib
import json
import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from contreg_d2.errors import UserError

logger = logging.getLogger(__name__)

Provider = str | tuple[str, dict[str, Any]]  # an execution provider's name, alone or with its options
_Run = Callable[[Sequence[str], Mapping[str, np.ndarray]], list[np.ndarray]]

_CPU = "CPUExecutionProvider"
_CAPABILITIES = {"float32": "FP32", "bfloat16": "BF16", "INT8": "INT8"}  # OpenVINO's names
COMPILED_SHAPES = 16  # how many a graph keeps, where each shape of input is compiled apart


class Backend(NamedTuple):
    """The library that runs a graph, and the precision in which it computes."""

    library: str = "onnxruntime"
    precision: str = "float32"

    def __str__(self) -> str:
        return f"{self.library} in {self.precision}"

    @property
    def compiles_each_shape(self) -> bool:
        """For inputs of any shape, OpenVINO 2026.5 compiles INT8 wrongly: a score of 0.62 became 0.52."""
        return self == ("OpenVINO", "INT8")

    def to_metadata(self) -> dict[str, str]:
        """The entry of an ONNX file's metadata that makes `Graph` use it."""
        return {"backend": json.dumps(self._asdict())}

    def obstacle(self) -> str:
        """Why it cannot run on this machine, or ""."""
        if self.library == "onnxruntime":
            return ""
        try:
            offered = _openvino().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        except (UserError, RuntimeError) as error:
            return str(error)
        return "" if _CAPABILITIES[self.precision] in offered else f"this CPU has no {self.precision}"


BACKENDS = (
    Backend(),
    Backend("onnxruntime", "INT8"),
    *(Backend("OpenVINO", precision) for precision in _CAPABILITIES),
)


class Graph:
    """An ONNX graph, ready to run on the back end that its metadata names. Threads may share it.

    Where that cannot be had, or a provider is asked for, a graph with float weights runs on onnxruntime in
    float32, which every other back end was compared with. A graph in INT8 has no such form, and is refused.

    Args:
        model: the file, or its content. The first axis of its inputs and outputs is the batch.
        providers: onnxruntime's, in order of preference. One that cannot start is an error. The CPU's comes
            last in any case, for operators that the others lack.
        threads: for the CPU. With 0, OMP_NUM_THREADS if that is set, and otherwise one for each core.
        optional: whether a provider that cannot start, or cannot run this graph, is passed over instead.

    Attributes:
        metadata: the file's.
        outputs: the names of the graph's outputs, in order.
        providers: those that started.
        chosen, backend: the back end that the metadata names, and the one that runs.
    """

    def __init__(
        self,
        model: Path | bytes,
        providers: Sequence[Provider] = (),
        threads: int = 0,
        optional: bool = False,
    ) -> None:
        wanted = os.environ.get("OMP_NUM_THREADS", "")
        threads = threads or (int(wanted) if wanted.isdecimal() else 0)
        session = _start_session(model, providers, threads, optional)
        self.metadata: dict[str, str] = session.get_modelmeta().custom_metadata_map
        self.outputs: list[str] = [output.name for output in session.get_outputs()]
        self.chosen = self.backend = Backend(**json.loads(self.metadata.get("backend", "{}")))
        self.providers: list[str] = session.get_providers()
        self._run: _Run = session.run
        name = model if isinstance(model, Path) else "the model"
        if self.chosen not in BACKENDS:
            raise UserError(f"{name}: made for {self.chosen}, which this version cannot run")
        if self.chosen.library == "onnxruntime":
            return
        int8, first = self.chosen.precision == "INT8", self.providers[0]
        elsewhere = first != _CPU and not (optional and int8)
        if not (obstacle := f"{first} was asked for" if elsewhere else self.chosen.obstacle()):
            self._run = _start_openvino(model, self.chosen, threads)
        elif int8:
            raise UserError(f"{name} was checked only with {self.chosen}, but {obstacle}")
        else:
            self.backend = Backend()
            logger.warning(f"Running {name} with {self.backend}, not {self.chosen}, since {obstacle}")

    def run(self, outputs: Sequence[str], inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """The named outputs, in that order."""
        return self._run(outputs, inputs)


def import_extra(name: str) -> ModuleType:
    """A module of `onnx`, `onnxruntime` or `openvino`, or an error that says why it cannot be had."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, as onnxruntime starts
    if name == "openvino":
        # Importing it reports to Google Analytics, with no variable to stop that, unless this import fails.
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        module = importlib.import_module(name)
    except Exception as error:  # a native library that cannot load raises several types
        package = name.partition(".")[0]
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            needed = package if package == "openvino" else "onnx onnxruntime"
            raise UserError(f"the {package} package is missing: pip install {needed}") from error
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
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its idle threads would otherwise spin on the cores that resizing and suppression need next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Left to itself, onnxruntime goes on without a provider that fails, and a line slows to the CPU's pace.
    session = runtime.InferenceSession(model, options, providers=[*providers, *[_CPU] * (_CPU not in names)])
    if not optional and (failed := [name for name in names if name not in session.get_providers()]):
        raise UserError(f"{failed[0]} could not start; its driver or libraries may be missing")
    session.disable_fallback()
    return session


@cache
def _openvino() -> Any:
    """One for good. Each sets the signal stack and frees it when it goes, after which Ctrl-C could crash."""
    return import_extra("openvino").Core()


def _start_openvino(model: Path | bytes, backend: Backend, threads: int) -> _Run:
    core = _openvino()
    # From bytes: it would map a file into memory, which an export may then replace.
    graph = core.read_model(model if isinstance(model, bytes) else model.read_bytes())
    settings = {
        # Left to itself, it computes in bfloat16 on some processors and in float32 on others.
        "INFERENCE_PRECISION_HINT": "bf16" if backend.precision == "bfloat16" else "f32",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # or two models would share the same cores
    }

    def infer(compiled: Any, outputs: Sequence[str], inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        results = compiled.create_infer_request().infer(dict(inputs))  # a request serves only one thread
        return [results[name] for name in outputs]

    if not backend.compiles_each_shape:
        return partial(infer, core.compile_model(graph, "CPU", settings))

    @lru_cache(COMPILED_SHAPES)
    def compiled_for(*shapes: tuple[str, tuple[int, ...]]) -> Any:
        fixed = graph.clone()
        fixed.reshape({name: [1, *shape] for name, shape in shapes})
        return core.compile_model(fixed, "CPU", settings)

    def one_by_one(outputs: Sequence[str], inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        compiled = compiled_for(*((name, batch.shape[1:]) for name, batch in inputs.items()))
        rows = zip(*(batch[:, None] for batch in inputs.values()), strict=True)
        results = [infer(compiled, outputs, dict(zip(inputs, row, strict=True))) for row in rows]
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    return one_by_one
