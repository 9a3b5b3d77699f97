"""Judging a folder of images: the command line that `contreg predict` and a bundle's predict.py share."""

import argparse
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from contreg_d2.errors import UserError, exit_status
from contreg_d2.files import csv_table

from .acceptance import AcceptanceRule, Verdict
from .detections import Detections, with_category
from .drawing import Preview
from .folders import (
    LABELS,
    MANIFEST,
    PREDICTIONS,
    TO_LABEL,
    VERDICT_COLUMNS,
    VERDICTS,
    OutputFolder,
    is_verdict_table,
    list_inputs,
)
from .inspector import Inspector
from .limits import Limits
from .pipeline import Frame
from .prelabels import SUFFIXES, LabelWriter, doubt, has_label
from .surface import UNKNOWN

logger = logging.getLogger(__name__)

Progress = Callable[[Iterable[Any]], Iterable[Any]]  # wraps the inputs, to show a progress bar

FORMAT_VERSION = 1
_SOME_UNREADABLE, _SOME_STOPPED = 3, 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add every flag but those that choose the model and its device."""
    add = parser.add_argument
    add("--input", type=Path, required=True, metavar="PATH", help="an image or a folder")
    add("--output", type=Path, required=True, metavar="DIR", help="a folder for the results")
    add(
        "--threshold",
        type=lambda text: text if text in ("f1", "recall") else _score(text, "f1, recall or "),
        help="the score that fails an image: f1 or recall, as chosen on validation, or a number "
        "(default: the model's stored rule). It replaces the review band too",
    )
    add("--review", type=_score, metavar="SCORE", help="from this score up to the threshold, it is review")
    add("--min-size", type=float, metavar="PIXELS", help="ignore detections whose longer side is shorter")
    add("--limits", type=Path, metavar="FILE", help="a scale, least sizes in millimetres and zones, in JSON")
    add("--one-per-place", action="store_true", help="count a place found under several classes once")
    add("--no-frame-check", action="store_true", help="judge blank, blurred or otherwise unusual images too")
    add("--pictures", choices=("all", "failed", "none"), default="all", help="which to draw (default: all)")
    add("--labels", choices=SUFFIXES, help="also write the defects as label files, for a person to correct")
    add("--require-pass", action="store_true", help="exit with status 4 if any image fails or needs review")


def discard_results(argv: Sequence[str] | None) -> None:
    """Clear the output folder before the other flags are read, so that no error leaves an old `pass`."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("-h", "--help", action="store_true")
    for flag in ("--input", "--output"):
        parser.add_argument(flag, type=Path, nargs="?")
    args, _ = parser.parse_known_args(argv)
    output = None if args.help else args.output
    if output and ((output / MANIFEST).exists() or is_verdict_table(output / VERDICTS)):
        with OutputFolder(output).cleared([args.input] if args.input else []):
            pass


def run(args: argparse.Namespace, load: Callable[[], Inspector], progress: Progress = iter) -> int:
    """Judge `args.input` with the model that `load` gives, and return the exit status."""
    inputs, folder = list_inputs(args.input), OutputFolder(args.output)
    inspector = load()
    inspector.check_frames = not args.no_frame_check
    rule = _chosen_rule(inspector, args)
    with folder.cleared(inputs.values()):
        counts = predict_files(inspector, inputs, folder, rule, args.pictures, args.labels, progress)
    banded = rule.review_threshold is not None or rule.review_suspicion is not None
    review = f", {counts['review']} to review" * banded
    levels = ["each class's own confidence" if rule.class_thresholds else f"confidence {rule.threshold:.3g}"]
    if inspector.surface and rule.joined:
        levels[not inspector.surface.alone :] = [f"suspicion {rule.passes_below:.3g}"]
    level = " and ".join(levels)
    print(
        f"{counts['pass']} passed, {counts['fail']} failed{review} and {counts['unreadable']} unreadable, "
        f"at {level}. Written to {args.output}."
    )
    if counts["unreadable"]:
        return _SOME_UNREADABLE
    return _SOME_STOPPED if args.require_pass and counts["pass"] < counts.total() else 0


def bundle_main(bundle: Path, argv: Sequence[str] | None = None) -> int:
    """The predict.py of the bundle in the folder `bundle`."""
    parser = argparse.ArgumentParser(
        description="Judge an image or a folder tree. Writes verdicts.csv, predictions.json and pictures. "
        "The exit status is 3 if any image was unreadable."
    )
    add_arguments(parser)
    add = parser.add_argument
    add("--provider", action="append", default=[], help="onnxruntime's execution provider; may be repeated")
    add("--threads", type=int, default=0, metavar="N", help="for the CPU (default: all cores)")
    logging.basicConfig(format="%(message)s", level=logging.INFO)

    def command() -> int:
        discard_results(argv)
        args = parser.parse_args(argv)
        return run(args, lambda: Inspector(bundle, providers=args.provider, threads=args.threads))

    return exit_status(command)


def _chosen_rule(inspector: Inspector, args: argparse.Namespace) -> AcceptanceRule:
    stored = {"f1": inspector.threshold, "recall": inspector.recall_threshold}
    threshold = stored.get(args.threshold, args.threshold)
    if args.threshold in stored and threshold is None:
        raise UserError(
            f"validation gave {inspector.path} no {args.threshold} threshold: give --threshold a number"
        )
    given = {
        "review_threshold": args.review,
        "min_size": args.min_size,
        "one_per_place": args.one_per_place or None,
    }
    stored_rule = inspector.rule_at(threshold)
    if args.limits:
        scale = stored_rule.limits.mm_per_pixel or inspector.pipeline.mm_per_pixel
        given["limits"] = Limits.read(args.limits, [each.name for each in inspector.categories], scale)
    inspector.rule = replace(stored_rule, **{key: value for key, value in given.items() if value is not None})
    rule = inspector.rule_at(None)
    if rule.review_threshold == 0:
        logger.warning(rule.basis or "No part can pass, since the review band starts at 0.")
    elif not rule.claims:
        logger.warning(
            "No escape rate is known for this rule, so any share of defective parts may pass. "
            "`contreg calibrate` chooses a rule on labelled parts."
        )
    return rule


def _score(text: str, others: str = "") -> float:
    try:
        return AcceptanceRule(float(text)).threshold
    except (ValueError, UserError):
        raise argparse.ArgumentTypeError(f"expected {others}a number from 0 to 1, not {text!r}") from None


class _Image(NamedTuple):
    name: str
    path: Path | None  # None for a page after the first
    shape: tuple[int, ...]
    preview: Preview | None


def predict_files(
    inspector: Inspector,
    inputs: dict[str, Path],
    folder: OutputFolder,
    rule: AcceptanceRule,
    pictures: str,
    labels: str | None = None,
    progress: Progress = iter,
) -> Counter[str]:
    """Judge image files, write the results, and return the count of each verdict.

    Args:
        inputs: as `list_inputs` gives them.
        folder: for the results. It must be `cleared`.
        pictures: "all", "none", or "failed" for all that do not pass.
        labels: "yolo", "voc" or "labelme", to write the defects as label files too.
    """
    for name in (VERDICTS, TO_LABEL) if labels else (VERDICTS,):
        folder.require_free(name)
    writer = LabelWriter(folder, labels, inspector.categories) if labels else None
    rows, images, doubts = [], [], []

    def record(image: _Image, verdict: Verdict) -> None:
        source = inputs[image.name] if image.path else image.name
        error = verdict.reason and f"{source}: {verdict.reason}"
        if error:
            logger.error(f"Unreadable: {error}")
        figures = (None, None) if error else (len(verdict.defects), f"{verdict.top_score:.4f}")
        classes = "; ".join(dict.fromkeys((verdict.defects or verdict.doubts).names))
        rows.append((image.name, verdict.outcome.value, *figures, classes, error))
        if image.preview and (pictures == "all" or not verdict.passed):
            with folder.writing(folder.picture_name(image.name)) as stream:
                image.preview.draw(verdict, rule.limits).save(stream, "JPEG", quality=90)

    def frames() -> Iterator[tuple[_Image, Frame]]:
        for name, path in progress(inputs.items()):
            for page, frame in enumerate(inspector.pages(path)):
                preview = Preview(frame.pixels) if pictures != "none" and frame.pixels.size else None
                own, file = (f"{name}#{page + 1}", None) if page else (name, path)
                yield _Image(own, file, frame.pixels.shape, preview), frame

    # Detections go to the file as they come, so memory does not grow with their number.
    with folder.writing(PREDICTIONS) as stream:
        stream.write(b'{"annotations": [')
        written = 0
        for number, (image, seen) in enumerate(inspector.observe_frames(frames(), rule), 1):
            record(image, verdict := rule.judge(seen))
            if verdict.reason:
                continue
            found, places = rule.limits.scaled(seen.found), verdict.regions
            written = _write_annotations(stream, found + places, number, written)
            height, width, _ = image.shape
            images.append({"id": number, "file_name": image.name, "width": width, "height": height})
            if rule.joined:
                images[-1]["suspicion"] = verdict.suspicion
            if writer and image.path:
                writer.write(image.name, image.path, image.shape, verdict.defects.among(inspector.categories))
                if not has_label(image.path):
                    doubts.append((image.name, round(doubt(seen, verdict, rule), 3)))
        categories = with_category(inspector.categories, UNKNOWN) if rule.joined else inspector.categories
        rest = {
            "images": images,
            "categories": [asdict(category) for category in categories],
            "info": {"format_version": FORMAT_VERSION, "threshold": rule.threshold, "rule": rule.to_json()},
        }
        stream.write(b"],\n" + json.dumps(rest).encode().removeprefix(b"{") + b"\n")
    if writer:
        folder.write(TO_LABEL, csv_table(("image", "doubt"), sorted(doubts, key=lambda row: -row[1])))
        logger.info(
            f"Wrote {writer.written} model-labelled files to {folder.path / LABELS}; {writer.kept} images "
            f"already had a label of their name. {TO_LABEL} lists the images to check first."
        )
    folder.write(VERDICTS, csv_table(VERDICT_COLUMNS, rows))
    return Counter(row[1] for row in rows)


def _write_annotations(stream: BinaryIO, found: Detections, image_id: int, written: int) -> int:
    for index, (result, sizes) in enumerate(zip(found.to_coco(image_id), found.size_entries(), strict=True)):
        number, area = written + index + 1, found.masks and found.masks[index].area
        area = area or result["bbox"][2] * result["bbox"][3]
        annotation = {"id": number, **result, "area": area, "iscrowd": 0, **sizes}
        stream.write((b",\n" if number > 1 else b"\n") + json.dumps(annotation).encode())
    return written + len(found)
