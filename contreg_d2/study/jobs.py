"""One training run of a study, and the folder that belongs to it."""

import itertools
import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from contreg_d2.config.defaults import default_config
from contreg_d2.config.stored import portable_config
from contreg_d2.config.upgrade import upgraded, version_of
from contreg_d2.errors import UserError
from contreg_d2.files import read_json, require_version, write_json
from contreg_d2.plugins import require_plugins
from contreg_d2.runs.folder import RunFolder, SavedData
from contreg_d2.schema.keys import CONFIG_VERSION
from contreg_d2.schema.values import flatten, with_values

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1

Request = dict[str, Any]  # every config key but OUTPUT_DIR, dotted, as JSON gives it back


def as_request(cfg: Mapping[str, Any]) -> Request:
    """A config in the form in which a study stores and compares it."""
    return json.loads(json.dumps({key: value for key, value in flatten(cfg) if key != "OUTPUT_DIR"}))


def as_config(request: Request) -> CfgNode:
    """The config that a request stands for, without an OUTPUT_DIR."""
    require_plugins(request.get("PLUGINS", ()))
    return with_values(default_config(), request)


def read_request(folder: Path) -> Request:
    """The request that is stored beside a run's `folder`."""
    path = folder.with_suffix(".json")
    return upgraded(_stored_request(path), path)


def stored_requests(study_folder: Path) -> list[Path]:
    """The file beside the folder of each run that a study has prepared."""
    return sorted(path for stage in ("search", "runs") for path in (study_folder / stage).rglob("seed*.json"))


def first_version(study_folder: Path) -> int:
    """The config version that a study began under."""
    versions = (version_of(_stored_request(path), path) for path in stored_requests(study_folder))
    return min(versions, default=CONFIG_VERSION)


def _stored_request(path: Path) -> Request:
    content = read_json(path)
    if not (isinstance(content, dict) and isinstance(content.get("config"), dict)):
        raise UserError(f"{path}: damaged: it holds no config")
    require_version(content.get("format_version"), FORMAT_VERSION, path)
    return content["config"]


@dataclass(frozen=True, eq=False)
class Job:
    """One run of a study. The trainer owns `folder`; the request, log and last failure lie beside it."""

    folder: Path
    request: Request

    @property
    def log(self) -> Path:
        """All that its workers printed."""
        return self.folder.with_suffix(".log")

    @property
    def finished(self) -> bool:
        """Whether it has been trained and scored."""
        return RunFolder(self.folder).finished

    @property
    def failure(self) -> str:
        """Why its last attempt failed, or ""."""
        note = self.folder.with_suffix(".error")
        return note.read_text(encoding="utf-8") if note.is_file() and not self.finished else ""

    @property
    def state(self) -> str:
        """One of "finished", "failed", "started" and "to do"."""
        if self.finished:
            return "finished"
        return "failed" if self.failure else "started" if RunFolder(self.folder).log.exists() else "to do"

    def prepare(self, data: SavedData | None = None) -> None:
        """Store for a worker the request, unless it is there already, and the splits. Forget any failure."""
        if not (record := self.folder.with_suffix(".json")).exists():
            write_json(record, {"format_version": FORMAT_VERSION, "config": self.request}, indent=1)
        RunFolder(self.folder).give_data(data)
        self.folder.with_suffix(".error").unlink(missing_ok=True)

    def record_failure(self, message: str) -> None:
        """Keep `message` for the report."""
        self.folder.with_suffix(".error").write_text(message, encoding="utf-8")


class Folders:
    """Gives a request the folder that already holds it, on today's data, or else one that holds nothing."""

    def __init__(self, data_changes: Callable[[RunFolder, Request], list[str]]) -> None:
        self._data_changes = data_changes
        self._defaults = as_request(portable_config(default_config()))
        self._given: set[Path] = set()
        self._warned = False

    def job(self, parent: Path, request: Request, seed: int) -> Job:
        """The job of `request` with `seed`, in a folder under `parent`."""
        request = request | {"SEED": seed}
        stem = f"seed{seed}"
        for record in sorted([*parent.glob(f"{stem}.json"), *parent.glob(f"{stem}-*.json")]):
            folder = record.with_suffix("")
            # A key that is newer than the run counts as having had its default.
            same = folder not in self._given and self._defaults | read_request(folder) == request
            if same and not self._is_stale(folder, request):
                break
        else:
            names = itertools.chain([stem], (f"{stem}-{count}" for count in itertools.count(2)))
            folder = next(parent / name for name in names if self._is_free(parent / name))
        self._given.add(folder)
        return Job(folder, request)

    def _is_free(self, folder: Path) -> bool:
        return not (folder in self._given or folder.exists() or folder.with_suffix(".json").exists())

    def _is_stale(self, folder: Path, request: Request) -> bool:
        changed = self._data_changes(RunFolder(folder), request)
        if changed and not self._warned:
            self._warned = True
            logger.warning(
                f"The data's {' and '.join(changed)} have changed since {folder} began. "
                "Such runs stay on disk, but the study leaves them out and trains anew."
            )
        return bool(changed)
