"""An exported .onnx file, run by onnxruntime."""

import importlib
import json
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from contreg_d2.errors import UserError
from contreg_d2.files import require_version

from .description import FORMAT_VERSION, Description
from .network import CandidateNetwork

Provider = str | tuple[str, dict[str, Any]]  # an execution provider's name, alone or with its options

_CPU = "CPUExecutionProvider"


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


def start_session(
    model: Path | bytes, providers: Sequence[Provider] = (), threads: int = 0, optional: bool = False
) -> Any:
    """An onnxruntime session.

    Args:
        model: the file, or its content.
        providers: in order of preference. One that cannot start is an error. The CPU's comes last in any
            case, for operators that the others lack.
        threads: for the CPU. With 0, OMP_NUM_THREADS if that is set, and otherwise one for each core.
        optional: whether a provider that cannot start is passed over instead.
    """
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


def checksum(graph: bytes | memoryview) -> str:
    """The metadata value that vouches for the start of a file: all of it before the metadata.

    onnxruntime loads a file with overwritten weights without a word, and the network then finds nothing.
    """
    return json.dumps({"bytes": len(graph), "crc32": zlib.crc32(graph)})


class OnnxNetwork(CandidateNetwork):
    """The graph in the file `path`. The other arguments are as for `start_session`.

    Attributes:
        description: what the file's metadata says of the model.
    """

    def __init__(
        self, path: Path, providers: Sequence[Provider] = (), threads: int = 0, optional: bool = False
    ) -> None:
        if not path.is_file():
            raise UserError(f"{path}: no such file")
        try:
            self._session = start_session(path, providers, threads, optional)
            texts = self._session.get_modelmeta().custom_metadata_map
        except UserError:
            raise
        except Exception as error:  # onnxruntime's errors have no common base
            raise UserError(f"{path}: cannot be read as ONNX: {error}") from error
        if "contreg_format_version" not in texts:
            raise UserError(f"{path}: not exported by contreg_d2")
        version = texts["contreg_format_version"]
        require_version(int(version) if version.isdecimal() else version, FORMAT_VERSION, path)
        try:
            self.description = Description.from_metadata(texts)
            suppression = json.loads(texts["postprocessing"])["suppression"] or {}
            super().__init__(self.description.pipeline.size, **suppression)
            stated = texts.get("checksum")
            start = memoryview(path.read_bytes())[: json.loads(stated)["bytes"]] if stated else b""
        except (LookupError, TypeError, ValueError, UserError) as error:
            raise UserError(f"{path}: damaged: its metadata cannot be read ({error!r})") from error
        if stated and checksum(start) != stated:
            raise UserError(
                f"{path}: damaged: its graph does not match its checksum; copy it again or, "
                "if you changed the graph on purpose, remove `checksum` from its metadata"
            )

    def candidates(self, images: np.ndarray, sizes: np.ndarray) -> Sequence[np.ndarray]:
        return self._session.run(["boxes", "scores"], {"images": images, "sizes": sizes})
