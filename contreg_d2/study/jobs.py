"""One training run of a study, and the folder that belongs to it."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from contreg_d2.config.defaults import default_config
from contreg_d2.config.stored import portable_config
from contreg_d2.config.values import flatten
from contreg_d2.files import require_version, write_json
from contreg_d2.runs.folder import RunFolder, read_json

FORMAT_VERSION = 1

Request = dict[str, Any]  # every config key but OUTPUT_DIR, dotted, as JSON gives it back


def as_request(cfg: Mapping[str, Any]) -> Request:
    return json.loads(json.dumps({key: value for key, value in flatten(cfg) if key != "OUTPUT_DIR"}))


def read_request(folder: Path) -> Request:
    path = folder.with_suffix(".json")
    content = read_json(path)
    require_version(content.get("format_version"), FORMAT_VERSION, path)
    return content["config"]


@dataclass(frozen=True, eq=False)
class Job:
    """The trainer owns `folder`. The request, the log and the last failure lie beside it."""

    folder: Path
    request: Request

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")

    @property
    def finished(self) -> bool:
        return RunFolder(self.folder).finished

    @property
    def failure(self) -> str:
        note = self.folder.with_suffix(".error")
        return note.read_text(encoding="utf-8") if note.is_file() and not self.finished else ""

    @property
    def state(self) -> str:
        if self.finished:
            return "finished"
        return "failed" if self.failure else "started" if self.folder.exists() else "to do"

    def prepare(self) -> None:
        content = {"format_version": FORMAT_VERSION, "config": self.request}
        write_json(self.folder.with_suffix(".json"), content, indent=1)
        self.folder.with_suffix(".error").unlink(missing_ok=True)

    def record_failure(self, message: str) -> None:
        self.folder.with_suffix(".error").write_text(message, encoding="utf-8")


class Folders:
    """Gives a request the folder that already holds it, or else one that holds nothing."""

    def __init__(self) -> None:
        self._defaults = as_request(portable_config(default_config()))
        self._given: set[Path] = set()

    def job(self, parent: Path, request: Request, seed: int) -> Job:
        request = request | {"SEED": seed}
        stem = f"seed{seed}"
        for record in sorted([*parent.glob(f"{stem}.json"), *parent.glob(f"{stem}-*.json")]):
            folder = record.with_suffix("")
            # A key that is newer than the run counts as having had its default.
            if folder not in self._given and self._defaults | read_request(folder) == request:
                break
        else:
            names = itertools.chain([stem], (f"{stem}-{count}" for count in itertools.count(2)))
            folder = next(parent / name for name in names if self._is_free(parent / name))
        self._given.add(folder)
        return Job(folder, request)

    def _is_free(self, folder: Path) -> bool:
        return not (folder in self._given or folder.exists() or folder.with_suffix(".json").exists())
