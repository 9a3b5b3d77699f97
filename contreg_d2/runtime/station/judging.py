"""From an image to a recorded verdict on its part. Whatever goes wrong on the way, the part does not pass.

Every duration is on the monotonic clock. The time of day only labels the record.
"""

import logging
import math
import shutil
import sqlite3
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from contreg_d2.errors import UserError
from contreg_d2.files import printable
from contreg_d2.runtime.acceptance import Verdict
from contreg_d2.runtime.detections import Detections
from contreg_d2.runtime.drawing import Preview

from .models import Loader, Model, brightness, stamp
from .record import Gallery, Record, kept_stem

logger = logging.getLogger(__name__)

Answer = dict[str, Any]

OUTCOMES = ("fail", "unreadable", "error", "waiting", "review", "pass")  # the worst first
_MOST_DOUBTS = 10  # a low review band holds dozens
_PICTURES_AHEAD = 8  # with more undrawn, judging waits


@dataclass(frozen=True)
class Settings:
    """The flags of the same names. Times are in seconds."""

    timeout: float = 10
    queue: int = 32
    max_megabytes: float = 256
    keep_megabytes: float = 2000
    part_seconds: float = 60
    settle: float = 0.5


class Unrecorded(UserError):
    """The output folder cannot be written, so there is no verdict."""


@dataclass
class Job:
    """An image on its way.

    Attributes:
        image: the station's own copy, so that the digest is of the very bytes that are judged.
        file: for a watched file, its path, its name in the folder and its stamp.
        answer: what was recorded, once it is.
    """

    image: Path
    part: str
    camera: str
    digest: str = ""
    file: tuple[Path, str, str] | None = None
    arrived: float = field(default_factory=time.monotonic)
    deadline: float = math.inf
    answer: Answer | None = None


class _View(NamedTuple):
    verdict: str
    reason: str
    file: tuple[Path, str, str] | None
    kept: Path | None = None


@dataclass(frozen=True)
class _Part:
    """The views that came under one name before `deadline`. `reused` is for a station with one camera."""

    name: str
    deadline: float
    missing: tuple[str, ...]
    views: Mapping[str, _View] = field(default_factory=dict)
    id: int | None = None
    fault: str = ""
    reused: bool = False

    def state(self) -> Answer:
        states = [
            (view.verdict, f"{camera}: {view.reason or view.verdict}" if camera else view.reason)
            for camera, view in self.views.items()
        ]
        states += [("error", self.fault)] * bool(self.fault)
        states += [("waiting", f"no view yet from {', '.join(self.missing)}")] * bool(self.missing)
        outcome, reason = min(states, key=lambda state: OUTCOMES.index(state[0]))
        return {"outcome": outcome, "part": self.name, "reason": reason * (outcome != "pass")}


class Shown(NamedTuple):
    """The latest event, for the page: when it was, its answer, and what gives its JPEG picture, if any."""

    at: float
    answer: Answer
    picture: Callable[[], bytes] = bytes


class Station:
    """Judges one image at a time.

    Args:
        weights: each camera's model. A lone camera without a name is "".

    Attributes:
        faults: by topic, what keeps it from working.
        warnings: by topic, what else the operator should know.
        on_answer: called with each answer, once it is on record.
    """

    def __init__(self, weights: Mapping[str, Path], load: Loader, output: Path, settings: Settings) -> None:
        self.cameras, self.output, self.settings = tuple(weights), output, settings
        self.faults: dict[str, str] = {}
        self.warnings: dict[str, str] = {}
        self.on_answer: Callable[[Answer], None] = lambda answer: None
        self.models: dict[str, Model] = {}
        self.shown: Shown | None = None
        self.stopping = threading.Event()
        self._weights, self._load, self._busy_since = weights, load, math.inf
        self._parts: OrderedDict[str, _Part] = OrderedDict()  # by deadline
        self._lock, self._loading, self._drawing = threading.Lock(), threading.Lock(), threading.Lock()
        self._judge, self._painter = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._undrawn = threading.Semaphore(_PICTURES_AHEAD)
        self._threads: list[threading.Thread] = []
        self._incoming, self._numbers = output / ".contreg_incoming", count()
        self.record = Record(output, writing=True)
        try:
            self.reload()
            with self._writing():
                self.record.end_waiting("the station stopped before all views had come")
            shutil.rmtree(self._incoming, ignore_errors=True)
            self._incoming.mkdir(exist_ok=True)
            self._gallery = Gallery(output, settings.keep_megabytes * 1e6)
        except BaseException:
            self.record.close()
            raise
        self.repeat("upkeep", self._keep_up, 1)

    def close(self) -> None:
        """Finish the image in hand, and stop."""
        self.stopping.set()
        for thread in self._threads:
            thread.join()
        self._judge.shutdown(cancel_futures=True)
        self._painter.shutdown()
        self.record.close()

    def repeat(self, topic: str, step: Callable[[], float | None], pause: float) -> None:
        """Call `step` in a thread, every `pause` seconds or as many as it returns. An error is a fault."""

        def run() -> None:
            wait = 0.0
            while not self.stopping.wait(wait):
                try:
                    wait = step() or pause
                    self.report(self.faults, topic, "")
                except Exception as error:
                    self.report(self.faults, topic, str(error) or repr(error))
                    wait = max(pause, 1)

        self._threads.append(threading.Thread(target=run, name=topic, daemon=True))
        self._threads[-1].start()

    def report(self, notices: dict[str, str], topic: str, message: str) -> None:
        """Set one of `faults` or `warnings`, or clear it with "". The log tells when it starts."""
        if not message:
            notices.pop(topic, None)
            return
        if topic not in notices:
            logger.warning(printable(message))
        notices[topic] = printable(message)

    def troubles(self) -> list[str]:
        """Why the station is not ready, if it is not."""
        stuck = time.monotonic() - self._busy_since > self.settings.timeout
        slow = [f"One image has taken more than {self.settings.timeout:g} s."] * stuck
        return [*dict.fromkeys(self.faults.copy().values()), *slow]

    def reload(self) -> None:
        """Load every camera's model, and swap all of them in between two images, or none."""
        with self._loading:
            earlier = {model.path: model for model in self.models.values()}
            paths = dict.fromkeys(self._weights.values())
            loaded = {path: Model(path, self._load, earlier.get(path)) for path in paths}
            with self._writing():
                for model in loaded.values():
                    model.number = self.record.add_model(model.digest, model.rule.to_json())
            self.models = {camera: loaded[path] for camera, path in self._weights.items()}
        for path, model in loaded.items():
            basis = model.rule.basis or "No escape rate is known for its rule."
            logger.info(f"Judging with {path}, SHA-256 {model.digest[:12]}. {basis}")

    def scratch(self) -> Path:
        """A new path for a file that lasts no longer than its job."""
        return self._incoming / str(next(self._numbers))

    @contextmanager
    def storing(self) -> Iterator[None]:
        """Turn a failure to write to the output folder into a fault, and raise `Unrecorded`."""
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            message = f"{self.output} cannot be written: {getattr(error, 'strerror', None) or error}"
            self.report(self.faults, "disk", message)
            self.show_error(message)
            raise Unrecorded(message) from error

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._lock, self.storing():
            yield

    def show_error(self, reason: str, part: str = "") -> None:
        """Take the last verdict off the page, where it would be read as that on an image that got none."""
        self.shown = Shown(time.monotonic(), {"outcome": "error", "part": part, "reason": printable(reason)})

    def submit(self, job: Job, provisional: bool = False) -> "Future[Answer | None]":
        """Queue an image. If it is `provisional` and unreadable, nothing is recorded and it gives None."""
        return self._judge.submit(self._run, job, provisional)

    def _run(self, job: Job, provisional: bool) -> Answer | None:
        def go_on() -> None:
            if time.monotonic() > job.deadline:
                raise UserError(self.too_late)

        model, self._busy_since = self.models[job.camera], time.monotonic()
        try:
            verdict, pixels = model.judge(job.image, go_on)
            found = _findings(verdict, pixels)
        except Exception as error:  # back ends raise many types
            return self.refuse(job, str(error) if isinstance(error, UserError) else repr(error))
        finally:
            self._busy_since = math.inf
        if provisional and verdict.outcome == "unreadable":
            return None
        picture = cache(lambda: self._draw(pixels, verdict, model))
        answer = self._conclude(job, found, model, picture)
        if answer["verdict"] not in ("pass", "error"):
            with suppress(OSError):
                image = job.image.replace(self.scratch())
                self._undrawn.acquire()
                self._painter.submit(self._keep, image, picture, answer)
        return answer

    @property
    def too_late(self) -> str:
        """The reason of a time-out."""
        return f"no verdict within {self.settings.timeout:g} s"

    def refuse(self, job: Job, reason: str, verdict: str = "error") -> Answer:
        """Record that an image could not be judged, unless it has a verdict already."""
        return self._conclude(job, {"verdict": verdict, "reason": reason}, None, bytes)

    def _conclude(self, job: Job, found: Answer, model: Model | None, picture: Callable[[], bytes]) -> Answer:
        with self._writing():
            if job.answer:
                return job.answer
            self._expire()
            now = time.monotonic()
            if now > job.deadline:
                found, picture = found | {"verdict": "error", "reason": self.too_late}, bytes
            part = self._joined(job, _View(found["verdict"], printable(found["reason"]), job.file))
            state = part.state()
            row: Answer = (
                dict.fromkeys(("top_score", "suspicion", "brightness", "page"))
                | {"defects": [], "doubts": []}
                | found
            )
            row |= {
                "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
                "camera": job.camera,
                "file": printable(job.file[1]) if job.file else "",
                "outcome": state["outcome"],
                "reason": printable(found["reason"]),
                "image_sha256": job.digest,
                "latency_ms": round(1000 * (now - job.arrived), 2),
            }
            number, part_id = self.record.add(
                row | {"model_id": model and model.number},
                state | {"id": part.id, "time": row["time"], "name": part.name},
                job.file and job.file[1:],
            )
            views = dict(part.views)
            if job.camera in views and not views[job.camera].kept:
                views[job.camera] = views[job.camera]._replace(
                    kept=kept_stem(self.output, number, job.digest)
                )
            if part.name:
                self._parts[part.name] = replace(part, id=part_id, views=views)
                if part.id is None or part.fault:
                    self._parts.move_to_end(part.name)
            job.answer = answer = state | row | state
            answer |= {"id": number, "model_sha256": model and model.digest}
            worst = min(views.values(), key=lambda view: OUTCOMES.index(view.verdict))
            if worst.kept and worst.verdict != row["verdict"]:  # show the view that stopped the part
                picture = worst.kept.with_suffix(Gallery.PICTURE).read_bytes
            self.shown = Shown(now, answer, picture)
        self.on_answer(answer)
        return answer

    def _joined(self, job: Job, view: _View) -> _Part:
        """The job's part with this view. Under a name that is used twice, views cannot be told apart."""
        part, deadline = self._parts.get(job.part), time.monotonic() + self.settings.part_seconds
        if part is None or len(self.cameras) == 1:
            part = _Part(job.part, deadline, self.cameras, reused=part is not None)
        if earlier := part.views.get(job.camera):
            view = min(earlier, view, key=lambda view: OUTCOMES.index(view.verdict))
            part = replace(part, deadline=deadline, fault=f"the view from {job.camera} came twice")
        missing = tuple(camera for camera in part.missing if camera != job.camera)
        return replace(part, views={**part.views, job.camera: view}, missing=missing)

    def _expire(self) -> None:
        while (part := next(iter(self._parts.values()), None)) and part.deadline < time.monotonic():
            if part.state()["outcome"] == "waiting":
                reason = f"no view from {', '.join(part.missing)} within {self.settings.part_seconds:g} s"
                self.record.end_waiting(reason, part.id)
                self.show_error(reason, part.name)
            del self._parts[part.name]

    def lookup(self, name: str) -> Answer:
        """The outcome of the part that goes by this name now. An older one's must not be taken for it."""
        part = self._parts.get(name)
        if part is None or part.deadline < time.monotonic():
            reason = f"no image under this name in the last {self.settings.part_seconds:g} s"
            return {"outcome": "waiting", "part": name, "reason": reason}
        files = (view.file for view in part.views.values() if view.file)
        if part.reused or any(stamp(path) not in ("", then) for path, _, then in files):
            part = replace(part, fault="this name was used for more than one image")
        return part.state()

    def note_file(self, name: str, then: str, digest: str) -> None:
        """`Record.note_file`, in turn with the other writers."""
        with self._writing():
            self.record.note_file(name, then, digest)

    def _draw(self, pixels: np.ndarray, verdict: Verdict, model: Model) -> bytes:
        stream = BytesIO()
        if pixels.size:
            with self._drawing:  # fonts are shared
                Preview(pixels).draw(verdict, model.rule.limits).save(stream, "JPEG", quality=90)
        return stream.getvalue()

    def _keep(self, image: Path, picture: Callable[[], bytes], answer: Answer) -> None:
        stem, drawn, trouble = (
            kept_stem(self.output, answer["id"], answer["image_sha256"]),
            self.scratch(),
            "",
        )
        try:
            self._gallery.keep(image, stem)
            if content := picture():
                drawn.write_bytes(content)
                self._gallery.keep(drawn, stem, Gallery.PICTURE)
        except Exception as error:
            trouble = f"Pictures of stopped parts cannot be kept: {error}"
        finally:
            self._undrawn.release()
        self.report(self.warnings, "pictures", trouble)
        for path in (image, drawn):
            path.unlink(missing_ok=True)

    def _keep_up(self) -> None:
        if "disk" in self.faults:
            self._painter.submit(self._gallery.trim).result()
        with self._writing():
            if "disk" in self.faults:
                self._incoming.mkdir(exist_ok=True)
                self.record.probe()
                del self.faults["disk"]
            self._expire()
        models = self.models
        changed = [str(model.path) for model in models.values() if model.changed]
        message = changed and f"{changed[0]} has changed. The old model judges until POST /reload."
        self.report(self.warnings, "model", message or "")
        for camera, model in models.items():
            drift = " ".join(model.drift(self.record, camera))
            self.report(self.warnings, f"drift {camera}", f"{camera}: {drift}" if camera and drift else drift)


def _findings(verdict: Verdict, pixels: np.ndarray) -> Answer:
    return {
        "verdict": verdict.outcome.value,
        "reason": verdict.reason,
        "top_score": None if verdict.reason else round(verdict.top_score, 4),
        "suspicion": verdict.suspicion and round(verdict.suspicion, 4),
        "brightness": brightness(pixels) if pixels.size else None,
        "page": verdict.page + 1,
        "defects": _described(verdict.defects),
        "doubts": _described(verdict.doubts[np.argsort(-verdict.doubts.scores)[:_MOST_DOUBTS]]),
    }


def _described(found: Detections) -> list[dict[str, Any]]:
    """As in `predict`'s predictions.json, with the class's name."""
    return [
        {"name": name} | {k: v for k, v in result.items() if k != "image_id"} | sizes
        for name, result, sizes in zip(found.names, found.to_coco(0), found.size_entries(), strict=True)
    ]
