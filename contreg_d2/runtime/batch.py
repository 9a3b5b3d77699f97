"""Judging a folder of images, into verdicts.csv, predictions.json, pictures and labels."""

import json
import logging
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

from contreg_d2.errors import UserError
from contreg_d2.files import PARTIAL, replacing, write_csv

from .acceptance import AcceptanceRule, Verdict
from .detections import Detections
from .drawing import Preview
from .images import ANY_IMAGE_SUFFIXES
from .inspector import Inspector
from .listing import (
    LABELS,
    MANIFEST,
    PICTURES,
    PREDICTIONS,
    TO_LABEL,
    VERDICT_COLUMNS,
    VERDICTS,
    is_verdict_table,
    list_files,
    manifest_line,
    written_by_predict,
)
from .pipeline import Frame
from .prelabels import LabelWriter, doubt, has_label

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_LOCK = ".contreg_lock"


class _Image(NamedTuple):
    number: int
    name: str
    path: Path | None  # None for a page after the first
    shape: tuple[int, ...]
    preview: Preview | None


class OutputFolder:
    """The folder of one call's results, in which only unchanged results of a call are ever removed."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def cleared(self, inputs: Iterable[Path]) -> Iterator[None]:
        """Keep other calls out, and remove earlier results, so that none can be taken for this call's.

        Labels stay, since someone may have corrected them. `inputs` are the files or folders to be judged.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / _LOCK).open("ab") as stream:
            try:
                _lock(stream.fileno())
            except (BlockingIOError, PermissionError):
                raise UserError(f"{self.path} is in use by another prediction") from None
            except OSError as error:
                logger.warning(f"{self.path} cannot be locked against other calls: {error.strerror}")
            self._clear(inputs)
            yield

    def _clear(self, inputs: Iterable[Path]) -> None:
        earlier, verdicts = written_by_predict(self.path), self.path / VERDICTS
        if VERDICTS not in earlier and is_verdict_table(verdicts):
            # It is someone's work now, but a program would go on reading its passes.
            kept = self.path / self._free_name("earlier_verdicts", ".csv")
            logger.warning(f"{verdicts} may have been edited, and is kept as {verdicts.rename(kept).name}.")
        for name in {VERDICTS, PREDICTIONS, TO_LABEL}.intersection(earlier):
            (self.path / name).unlink()
        # The manifest is only text: it must not lead to a file elsewhere.
        gallery = (self.path / PICTURES).resolve()
        pictures = {(self.path / name).resolve() for name in earlier if name.endswith(".jpg")}
        pictures = {picture for picture in pictures if gallery in picture.parents}
        folders = {folder for picture in pictures for folder in picture.parents if gallery in folder.parents}
        folders.update([gallery] * bool(pictures))
        for source in inputs if pictures else ():
            if (real := Path(os.path.realpath(source))) in pictures or real in folders:
                raise UserError(f"{source} is a result that this call would replace; choose another --output")
        for file in (*pictures, *self.path.glob(PARTIAL.format(f"*-{PREDICTIONS}"))):
            file.unlink()
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # it holds files of the user's
                folder.rmdir()
        with replacing(self.path / MANIFEST) as stream:
            stream.writelines(manifest_line(name) for name in earlier if name.startswith(f"{LABELS}/"))

    def require_free(self, name: str) -> None:
        """Refuse a relative POSIX name that a file has."""
        if os.path.lexists(path := self.path / name):
            raise UserError(
                f"{path} is not from an earlier prediction, or was changed; choose another --output"
            )

    def claim(self, name: str) -> Path:
        """The path for a new file. It is recorded before it is written, in case the call is killed."""
        self.require_free(name)
        self._record(manifest_line(name))
        return self.path / name

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """`claim`, and then record the file's content too, by which the next call knows it as a result."""
        yield (path := self.claim(name))
        self._record(manifest_line(name, path))

    def picture_name(self, image: str) -> str:
        """pictures/IMAGE.jpg, or a numbered name if that is taken."""
        return self._free_name(f"{PICTURES}/{image}", ".jpg")

    def _free_name(self, stem: str, suffix: str) -> str:
        names = (f"{stem}{suffix}" if number == 1 else f"{stem}.{number}{suffix}" for number in count(1))
        return next(name for name in names if not os.path.lexists(self.path / name))

    def _record(self, line: bytes) -> None:
        with (self.path / MANIFEST).open("ab") as stream:
            stream.write(line)


def _lock(descriptor: int) -> None:
    """The system frees this lock when the file is closed, however its process ends."""
    if sys.platform == "win32":
        import msvcrt

        os.lseek(descriptor, 0, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def list_inputs(source: Path) -> dict[str, Path]:
    """The images in the file or folder `source`, by their names in the results.

    What an earlier prediction wrote is left out, and the log counts other files. An image of a kind that
    cannot be decoded is listed, so that its part does not go missing.
    """
    if source.is_file() or (source.is_symlink() and not os.path.exists(source)):
        return {source.name: source}
    if not source.is_dir():
        raise UserError(f"{source}: no such file or folder")
    names = list_files(source, everything=True)
    inputs = {name: source / name for name in names if name.lower().endswith(ANY_IMAGE_SUFFIXES)}
    if others := Counter(PurePosixPath(name).suffix.lower() for name in names if name not in inputs):
        kinds = ", ".join(
            f"{files} {suffix or 'without an extension'}" for suffix, files in others.most_common()
        )
        logger.warning(f"Files that are not named as images, and so not judged: {kinds}.")
    if not inputs:
        raise UserError(f"{source}: holds no images")
    return inputs


def predict_files(
    predictor: Inspector,
    inputs: dict[str, Path],
    folder: OutputFolder,
    rule: AcceptanceRule,
    pictures: str,
    *,
    labels: str | None = None,
    progress: Callable[[Iterable[Any]], Iterable[Any]] = iter,
) -> Counter[str]:
    """Judge image files, write the results, and return the count of each verdict.

    Args:
        predictor: the model.
        inputs: as `list_inputs` gives them.
        folder: for the results. It must be `cleared`.
        rule: the rule to apply.
        pictures: "all", "none", or "failed" for all that do not pass.
        labels: "yolo", "voc" or "labelme", to write the defects as label files too.
        progress: wraps the inputs, to show a progress bar.
    """
    for name in (VERDICTS, TO_LABEL) if labels else (VERDICTS,):
        folder.require_free(name)
    writer = LabelWriter(folder.path, folder.claim, labels, predictor.categories) if labels else None
    rows: dict[int, Sequence[Any]] = {}
    images, doubts = [], []

    def record(image: _Image, verdict: Verdict) -> None:
        error = (
            f"{inputs[image.name] if image.path else image.name}: {verdict.reason}" if verdict.reason else ""
        )
        if error:
            logger.error(f"Unreadable: {error}")
        figures = (None, None) if error else (len(verdict.defects), f"{verdict.top_score:.4f}")
        classes = "; ".join(dict.fromkeys((verdict.defects or verdict.doubts).names))
        rows[image.number] = (image.name, verdict.outcome.value, *figures, classes, error)
        if image.preview and (pictures == "all" or not verdict.passed):
            with folder.writing(folder.picture_name(image.name)) as path, replacing(path) as stream:
                image.preview.draw(verdict).save(stream, "JPEG", quality=90)

    def frames() -> Iterator[tuple[_Image, Frame]]:
        numbers = count(1)
        for name, path in progress(inputs.items()):
            for page, frame in enumerate(predictor.pages(path)):
                preview = Preview(frame.pixels) if pictures != "none" and frame.pixels.size else None
                own, file = (f"{name}#{page + 1}", None) if page else (name, path)
                yield _Image(next(numbers), own, file, frame.pixels.shape, preview), frame

    # Detections go to the file as they come, so memory does not grow with their number.
    with folder.writing(PREDICTIONS) as path, replacing(path) as stream:
        stream.write(b'{"annotations": [')
        written = 0
        for image, seen in predictor.observe_frames(frames(), rule):
            record(image, verdict := rule.judge(seen))
            if seen.fault:
                continue
            found = seen.found
            written = _write_annotations(stream, found, image.number, written)
            height, width, _ = image.shape
            images.append({"id": image.number, "file_name": image.name, "width": width, "height": height})
            if writer and image.path:
                writer.write(image.name, image.path, image.shape, verdict.defects)
                if not has_label(image.path):
                    doubts.append((image.name, round(doubt(rule.large_enough(found), rule), 3)))
        rest = {
            "images": images,
            "categories": [asdict(category) for category in predictor.categories],
            "info": {"format_version": FORMAT_VERSION, "threshold": rule.threshold, "rule": rule.to_json()},
        }
        stream.write(b"],\n" + json.dumps(rest).encode().removeprefix(b"{") + b"\n")
        folder.require_free(PREDICTIONS)  # it may have been taken since
    if writer:
        with folder.writing(TO_LABEL) as path:
            write_csv(path, ("image", "doubt"), sorted(doubts, key=lambda row: -row[1]))
        logger.info(
            f"Wrote {writer.written} model-labelled files to {folder.path / LABELS}; {writer.kept} images "
            f"already had a label of their name. {TO_LABEL} lists the images to check first."
        )
    with folder.writing(VERDICTS) as path:
        write_csv(path, VERDICT_COLUMNS, [rows[number] for number in sorted(rows)])
    return Counter(row[1] for row in rows.values())


def _write_annotations(stream: BinaryIO, found: Detections, image_id: int, written: int) -> int:
    for number, result in enumerate(found.to_coco(image_id), written + 1):
        annotation = {"id": number, **result, "area": result["bbox"][2] * result["bbox"][3], "iscrowd": 0}
        stream.write((b",\n" if number > 1 else b"\n") + json.dumps(annotation).encode())
    return written + len(found)
