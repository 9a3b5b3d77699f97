"""Judging a folder of images, into verdicts.csv, predictions.json, pictures and labels."""

import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

from contreg_d2.errors import UserError
from contreg_d2.files import replacing, write_csv

from .acceptance import AcceptanceRule, Verdict
from .detections import Detections
from .images import IMAGE_SUFFIXES
from .inspector import Inspector
from .listing import VERDICT_COLUMNS, list_files
from .outputs import LABELS, PREDICTIONS, TO_LABEL, VERDICTS, OutputFolder
from .pictures import Preview
from .pipeline import Frame
from .prelabels import LabelWriter, doubt, has_label

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
# Images that cannot be decoded. They get a row, so that their parts do not go missing.
_OTHER_IMAGES = (
    ".arw .avif .cr2 .cr3 .dcm .dib .dng .exr .fits .hdr .heic .heif .j2c .j2k .jp2 .jpe .jpf .jpx"
)
_OTHER_IMAGES += " .jxl .nef .pam .pcx .pfm .psd .raw .tga"


class _Image(NamedTuple):
    number: int
    name: str
    path: Path | None  # None for a page after the first
    shape: tuple[int, ...]
    preview: Preview | None


def list_inputs(source: Path, output: Path) -> dict[str, Path]:
    """The images in the file or folder `source`, by their names in the results.

    What an earlier prediction wrote, to `output` or elsewhere, is left out. The log counts other files.
    """
    if source.is_file() or (source.is_symlink() and not os.path.exists(source)):
        return {source.name: source}
    if not source.is_dir():
        raise UserError(f"{source}: no such file or folder")
    names, suffixes = list_files(source), (*IMAGE_SUFFIXES, *_OTHER_IMAGES.split())
    inputs = {name: source / name for name in names if name.lower().endswith(suffixes)}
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
    output: Path,
    threshold: float | AcceptanceRule,
    pictures: str,
    *,
    labels: str | None = None,
    progress: Callable[[Iterable[Any]], Iterable[Any]] = iter,
) -> Counter[str]:
    """Judge image files, write the results, and return the count of each verdict.

    Args:
        predictor: the model.
        inputs: as `list_inputs` gives them.
        output: the folder for the results.
        threshold: the rule to apply, or a threshold to put in the model's own.
        pictures: "all", "none", or "failed" for all that do not pass.
        labels: "yolo", "voc" or "labelme", to write the defects as label files too.
        progress: wraps the inputs, to show a progress bar.
    """
    rule = threshold if isinstance(threshold, AcceptanceRule) else predictor.rule_at(threshold)
    folder = OutputFolder(output, list(inputs.values()))
    writer = LabelWriter(folder, labels, predictor.categories) if labels else None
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
            image.preview.draw(verdict).save(folder.claim_picture(image.name), quality=90)

    def frames() -> Iterator[tuple[_Image, Frame]]:
        numbers = count(1)
        for name, path in progress(inputs.items()):
            for page, frame in enumerate(predictor.pages(path)):
                preview = Preview(frame.pixels) if pictures != "none" and frame.pixels.size else None
                own, file = (f"{name}#{page + 1}", None) if page else (name, path)
                yield _Image(next(numbers), own, file, frame.pixels.shape, preview), frame

    # Detections go to the file as they come, so memory does not grow with their number.
    with replacing(folder.claim(PREDICTIONS)) as stream:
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
    if writer:
        write_csv(folder.claim(TO_LABEL), ("image", "doubt"), sorted(doubts, key=lambda row: -row[1]))
        logger.info(
            f"Wrote {writer.written} model-labelled files to {output / LABELS}; {writer.kept} images "
            f"already had a label of their name. {TO_LABEL} lists the images to check first."
        )
    write_csv(folder.claim(VERDICTS), VERDICT_COLUMNS, [rows[number] for number in sorted(rows)])
    return Counter(row[1] for row in rows.values())


def _write_annotations(stream: BinaryIO, found: Detections, image_id: int, written: int) -> int:
    for number, result in enumerate(found.to_coco(image_id), written + 1):
        annotation = {"id": number, **result, "area": result["bbox"][2] * result["bbox"][3], "iscrowd": 0}
        stream.write((b",\n" if number > 1 else b"\n") + json.dumps(annotation).encode())
    return written + len(found)
