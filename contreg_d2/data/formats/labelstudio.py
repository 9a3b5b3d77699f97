"""Label Studio's own JSON and JSON-MIN: a list of tasks, with coordinates in per cent of the image."""

import math
import posixpath
import re
from collections import defaultdict
from typing import Any
from urllib.parse import unquote

import numpy as np

from contreg_d2.data.findings import Findings, Malformed
from contreg_d2.data.formats import parsing, shapes
from contreg_d2.data.formats.labels import Box, Entry, Labels, around_centre, categories_by_name
from contreg_d2.data.formats.names import says_good, split_named, split_of_folder, stem
from contreg_d2.data.formats.regions import find_regions
from contreg_d2.data.formats.registry import register_format
from contreg_d2.data.formats.tree import Tree
from contreg_d2.runtime.images import IMAGE_SUFFIXES

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_EXPORT_NAME = re.compile(r"project-\d+-at-.*")


def recognise(tree: Tree) -> list[str]:
    """The JSON files that hold tasks."""

    def holds_tasks(text: bytes) -> bool:
        keys = set(re.findall(rb'"(data|annotations|completions|original_width|annotation_id)"\s*:', text))
        is_list = bool(re.match(rb"[^{]*\[", text))
        if b"data" in keys and keys & {b"annotations", b"completions"}:
            return is_list or b'"result"' in text
        return is_list and bool(keys & {b"original_width", b"annotation_id"})

    return [file for file in tree.ending(".json") if holds_tasks(parsing.glimpse(tree.root / file))]


# After COCO and the like, since people keep the tool's own export beside the one that they train on.
@register_format("labelstudio", recognise, title="Label Studio JSON", priority=-1)
def read(tree: Tree, recognised: list[str], findings: Findings) -> Labels:
    """The shapes of one annotation of each task. Predictions and drafts are not labels."""
    entries: list[Entry] = []
    files = {*recognised, *(file for file in tree.ending(".json") if _EXPORT_NAME.fullmatch(stem(file)))}
    for file in sorted(files):
        tasks: dict[str, list[tuple[int, dict[str, Any]]]] = defaultdict(list)
        split = split_named(stem(file)) or split_of_folder(file, strict=True)
        with findings.reading(file):
            content = tree.read_json(file)
            for index, task in enumerate(content if isinstance(content, list) else [content]):
                with findings.reading(file, part=f"task [{index}]"):
                    task = parsing.mapping(task, "a task")
                    tasks[_image(task, file, split, tree)].append((index, task))
        for image, own in tasks.items():
            with findings.reading(file, part=f"task [{own[0][0]}]"):
                entry = Entry(image, file, split=split)
                _fill(entry, [each for _, task in own for each in _annotations(task)], tree, findings)
                entries.append(entry)
    return Labels(entries, categories_by_name(entries), lists_every_image=True, other_files=recognised)


def _image(task: dict[str, Any], file: str, split: str | None, tree: Tree) -> str:
    """The field that holds the image's address has whatever name the project gave it."""
    data = parsing.mapping(task.get("data", task), '"data"')
    texts = [value for value in (data.get("image"), *data.values()) if isinstance(value, str)]
    addresses = [unquote(text).rpartition("?d=")[2].partition("?")[0] for text in texts]
    for text, address in zip(texts, addresses, strict=True):
        if address.lower().endswith(IMAGE_SUFFIXES):
            uploaded = _UPLOAD_PREFIX.sub("", posixpath.basename(address))
            # An upload's spaces become underscores.
            for spelling in (text, uploaded, uploaded.replace("_", " ")):
                if image := tree.image_named(spelling, file, split):
                    return image
            raise Malformed(
                f"the image {posixpath.basename(address)} is missing; this export holds no images"
            )
    raise Malformed("names no image")


def _annotations(task: dict[str, Any]) -> list[dict[str, Any]]:
    """Those that were submitted. A row of JSON-MIN is one annotation, with its fields spread out."""
    if "data" in task:
        listed = parsing.listed(task.get("annotations", task.get("completions")) or [], '"annotations"')
        annotations = [parsing.mapping(each, "an annotation") for each in listed]
        return [each for each in annotations if not each.get("was_cancelled") and not each.get("skipped")]
    results = [
        {**value, "value": value}
        for field in task.values()
        for value in (field if isinstance(field, list) else ())
        if isinstance(value, dict)
    ]
    if "choice" in task:
        results.append({"value": {"choices": task["choice"]}})
    return [{**task, "result": results}] if results or task.get("annotation_id") else []


def _fill(entry: Entry, annotations: list[dict[str, Any]], tree: Tree, findings: Findings) -> None:
    if not annotations:
        entry.doubt = "their task was skipped, or not yet labelled"
        return
    if len(annotations) > 1:
        findings.note(
            "images with several annotations, of which the ground truth or newest is read", entry.image
        )
    chosen = max(
        annotations[::-1], key=lambda each: (bool(each.get("ground_truth")), str(each.get("updated_at")))
    )
    # A shape, its class and its attributes may be separate results with one id.
    regions: dict[str, dict[str, Any]] = defaultdict(dict)
    for index, result in enumerate(parsing.listed(chosen.get("result"), '"result"')):
        result = parsing.mapping(result, "a result")
        if result.get("type") != "relation":
            regions[str(result.get("id", f"[{index}]"))].update(
                parsing.mapping(result.get("value"), '"value"')
            )
            size = parsing.stated_size(result.get("original_width"), result.get("original_height"))
            entry.stated_size = size or entry.stated_size
    for value in regions.values():
        if (boxes := read_shape(value, entry.stated_size, tree)) is not None:
            entry.boxes += boxes
            entry.normalised = entry.stated_size is None
            continue
        choices = value["choices"] if isinstance(value.get("choices"), list) else [value.get("choices")]
        if not all(isinstance(each, str) and says_good(each) for each in choices):
            findings.note("choices, points and texts dropped because they outline no area", entry.image)
            entry.doubt = "none of their labels outlines an area"


def read_shape(value: dict[str, Any], size: tuple[int, int] | None, tree: Tree) -> list[Box] | None:
    """A box for each of the shape's classes, or None if it is no shape with an area.

    Args:
        size: the image's width and height. Without them the boxes are in shares of it, not in pixels.
    """
    if not value.keys() & {"height", "radiusX", "points", "rle"}:
        return None
    names = [
        parsing.class_name(name, "a label")
        for key, listed in value.items()
        if key.endswith("labels")
        for name in parsing.listed(listed, key)
    ]
    if not names:
        raise Malformed("a shape has no label")
    return [box for name in names for box in _boxes(value, name, size, tree)]


def _boxes(value: dict[str, Any], name: str, size: tuple[int, int] | None, tree: Tree) -> list[Box]:
    scale = size or (1, 1)
    turn = math.radians(parsing.number(value.get("rotation") or 0, "rotation"))
    if not size and (turn or "rle" in value):
        raise Malformed("a turned or painted shape needs original_width and original_height")

    def pair(across: str, down: str) -> list[float]:
        return [
            parsing.number(value.get(key), key) * side / 100
            for key, side in zip((across, down), scale, strict=True)
        ]

    if "rle" in value:
        marked = _brushed(parsing.listed(value["rle"], "rle"), *scale, tree.max_pixels)
        regions = find_regions(marked, tree.options.mask_max_gap)
        return [Box(region.corners, name, outline=region.outline) for region in regions]
    if "points" in value:
        return [
            shapes.polygon(
                [each * scale[i % 2] / 100 for i, each in enumerate(parsing.points(value["points"]))], name
            )
        ]
    x, y = pair("x", "y")
    if "radiusX" in value:
        radius_x, radius_y = pair("radiusX", "radiusY")
        return [shapes.ellipse(x, y, radius_x, radius_y, name, turn)]
    # A rectangle is turned about its first corner.
    (width, height), cos, sin = pair("width", "height"), math.cos(turn), math.sin(turn)
    centre_x, centre_y = x + (width * cos - height * sin) / 2, y + (width * sin + height * cos) / 2
    return [shapes.rectangle(around_centre(centre_x, centre_y, width, height), name, turn)]


def _brushed(rle: list[Any], width: int, height: int, max_pixels: int) -> np.ndarray:
    """H×W bools from a brush's layer: RGBA samples, packed into bits as runs and as literal stretches."""
    if width * height > max_pixels:
        raise Malformed(f"a mask of {width:,} × {height:,} pixels is over the limit of {max_pixels:,}")
    position = 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise Malformed("a brush's rle is cut short")
        return int(bits[position - count : position], 2)

    try:
        bits = "".join(f"{byte:08b}" for byte in bytes(rle))
    except (TypeError, ValueError) as error:
        raise parsing.wrong("rle", "a list of bytes", rle) from error
    samples, sample_bits = take(32), take(5) + 1
    length_bits = [take(4) + 1 for _ in range(4)]
    if samples != 4 * width * height:
        raise Malformed(f"a brush's rle is not that of a {width} × {height} image")
    marked, done = np.zeros(width * height, bool), 0
    while done < samples:
        is_run, length = take(1), take(length_bits[take(2)]) + 1
        for span in [length] if is_run else [1] * length:
            # Alpha is every fourth sample.
            marked[done // 4 : (done + span) // 4] = take(sample_bits) > 127
            done += span
    return marked.reshape(height, width)
