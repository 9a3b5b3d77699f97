"""A model as a station holds it: loaded whole, tried out, and watched for drift."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from contreg_d2.errors import UserError
from contreg_d2.files import file_digest
from contreg_d2.runtime.acceptance import Verdict
from contreg_d2.runtime.inspector import BUNDLE_RULE, Inspector, graph_file
from contreg_d2.runtime.pipeline import Frame

from .record import Record

Loader = Callable[[Path], Inspector]

_RECENT, _FIRST = 100, 200  # images: those that may have drifted, and those that stand in for training's
_BRIGHTNESS_FACTOR, _SCORE_MARGIN = 1.25, 0.01
_LEVEL_NOISE = 4
_FROZEN = 5  # identical images in a row


def stamp(path: Path) -> str:
    """A text that changes when the file does, or "" if there is none."""
    try:
        status = os.stat(path, follow_symlinks=os.path.exists(path))
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class Model:
    """The model in `path`, or a `UserError` if it is not whole and sound.

    Args:
        earlier: the model that it is to replace.

    Attributes:
        digest: the SHA-256 of its .onnx or .pth file.
        number: its id in the record, once it has one.
    """

    def __init__(self, path: Path, load: Loader, earlier: "Model | None" = None) -> None:
        self.path, self.number = path, 0
        self._stamps = self._current_stamps()
        self.inspector = load(path)
        self.rule, self.digest = self.inspector.rule_at(None), file_digest(graph_file(path))
        if self.changed:
            raise UserError(f"{path} changed while it was read")
        if earlier and path.is_dir() and self.digest != earlier.digest:
            own = Inspector.around(self.inspector.model, self.inspector.model.description).rule_at(None)
            if self.rule.decides_like(earlier.rule) and not self.rule.decides_like(own):
                raise UserError(f"{path / BUNDLE_RULE} is still that of the earlier model")
        # Weights that give no numbers show only when they run. The first run is also the slowest.
        noise = np.random.default_rng(0).integers(0, 256, (*[self.inspector.pipeline.size] * 2, 3), np.uint8)
        [(_, seen)] = self.inspector.observe_frames([(0, Frame(noise, ""))], self.rule)
        self.rule.judge(seen)

    def _current_stamps(self) -> list[str]:
        return [stamp(graph_file(self.path)), stamp(self.path / BUNDLE_RULE)]

    @property
    def changed(self) -> bool:
        """Whether its files are no longer those that were loaded."""
        return self._current_stamps() != self._stamps

    def judge(self, image: Path, go_on: Callable[[], None]) -> tuple[Verdict, np.ndarray]:
        """The verdict on a file, and the pixels of the page that decided it.

        `go_on` is called before each page, and may raise an error.
        """

        def pages() -> Iterator[tuple[tuple[int, np.ndarray], Frame]]:
            for page, frame in enumerate(self.inspector.pages(image)):
                go_on()
                yield (page, frame.pixels), frame

        observed = self.inspector.observe_frames(pages(), self.rule)
        (page, pixels), worst = next(observed)
        for key, seen in observed:
            if self.rule.judge(replace(worst, later_pages=(seen,))).page:
                (page, pixels), worst = key, seen
        return replace(self.rule.judge(worst), page=page), pixels

    def drift(self, record: Record, camera: str) -> Iterator[str]:
        """How a camera's latest images differ from training's or, if that is unknown, from its first."""
        query = (
            "SELECT brightness, top_score, coalesce(suspicion, 0), image_sha256 FROM verdicts "
            "WHERE model_id = ? AND camera = ? AND top_score NOT NULL ORDER BY id {} LIMIT ?"
        )
        recent = record.rows(query.format("DESC"), self.number, camera, _RECENT)
        if len(recent) >= _FROZEN and len({row["image_sha256"] for row in recent[:_FROZEN]}) == 1:
            yield f"The last {_FROZEN} images are identical. The camera may be frozen."
        if len(recent) < _RECENT:
            return
        level, *scores = np.median([row[:3] for row in recent], 0)
        first = np.array([row[:3] for row in record.rows(query.format("ASC"), self.number, camera, _FIRST)])
        frames = self.inspector.frames
        stored = frames and frames.level
        usual, source = (stored, "in training") if stored else (np.median(first[:, 0]), "at first")
        if max(level, usual) > _BRIGHTNESS_FACTOR * min(level, usual) + _LEVEL_NOISE:
            yield f"Brightness has drifted: {level:.0f} of 255 now, {usual:.0f} {source}."
        kinds = {"Scores have": frames.good_scores if frames else (), "Suspicion has": ()}
        for (kind, known), score, own in zip(kinds.items(), scores, first.T[1:], strict=True):
            low, high = known or np.percentile(own, (10, 90))
            # Near 0, scores differ many times over without any meaning.
            if not low - _SCORE_MARGIN <= score <= high + _SCORE_MARGIN:
                source = "for good parts in training" if known else "at first"
                yield f"{kind} drifted: {score:.2f} now, {low:.2f} to {high:.2f} {source}."


def brightness(pixels: np.ndarray) -> float:
    """The upper quartile of an H×W×C image's levels, as in `FrameSummary.level`, from a coarse grid."""
    down, across = ((side // 32) | 1 for side in pixels.shape[:2])
    sums = np.sort(pixels[::down, ::across].sum(2), None)
    return round(float(sums[len(sums) * 3 // 4]) / pixels.shape[2], 1)
