"""Label Studio's own JSON and JSON-MIN: a list of tasks, with coordinates in per cent of the image."""

import base64
import io
import math
import posixpath
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL.PngImagePlugin import PngImageFile

from contreg_d2.data.findings import Findings, Malformed
from contreg_d2.data.formats import parsing, shapes
from contreg_d2.data.formats.names import folded, split_of_file, stem
from contreg_d2.data.formats.registry import Entry, Labels, categories_by_name, register_format
from contreg_d2.data.formats.shapes import Box, above_half, around_centre, find_regions
from contreg_d2.data.formats.tree import Tree
from contreg_d2.runtime.imaging.images import IMAGE_SUFFIXES

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_EXPORT_NAME = re.compile(r"project-\d+-at-.*")
# Besides labels, the fields of a result's value that do not say where it lies.
_SIZE = ("original_width", "original_height")
_ATTRIBUTES = {"choices", "taxonomy", "text", "number", "rating", "datetime", *_SIZE}
_BOOKKEEPING = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "file_upload"}
_CURVE_STEPS = 16


@dataclass
class _View:
    """An image of a task.

    Attributes:
        index: the task's place in its file.
        field: the name of the image's address in the task's data.
        address: where Label Studio found the image.
        annotations: those that were submitted, each with only the results that concern this image.
        alone: whether the task has no other image.
    """

    index: int
    field: str
    address: str
    annotations: list[dict[str, Any]]
    alone: bool


def recognise(tree: Tree) -> list[str]:
    """The JSON files that hold tasks."""

    def holds_tasks(text: bytes) -> bool:
        keys = set(re.findall(rb'"(data|annotations|completions|original_width|annotation_id)"\s*:', text))
        is_list = bool(re.match(rb"[^{]*\[", text))
        if b"data" in keys and keys & {b"annotations", b"completions"}:
            return is_list or b'"result"' in text
        return is_list and bool(keys & {b"original_width", b"annotation_id"})

    return [file for file in tree.ending(".json") if holds_tasks(tree.glimpse(file))]


# After COCO and the like, since people keep the tool's own export beside the one that they train on.
@register_format("labelstudio", recognise, title="Label Studio JSON", priority=-1)
def read(tree: Tree, recognised: list[str], findings: Findings) -> Labels:
    """The shapes of one annotation of each task. Predictions and drafts are not labels."""
    entries: list[Entry] = []
    files = {*recognised, *(file for file in tree.ending(".json") if _EXPORT_NAME.fullmatch(stem(file)))}
    for file in sorted(files):
        with findings.reading(file):
            entries += _read_file(file, tree, findings)
    return Labels(entries, categories_by_name(entries), lists_every_image=True, other_files=recognised)


def _read_file(file: str, tree: Tree, findings: Findings) -> list[Entry]:
    content, views = tree.read_json(file), []
    for index, task in enumerate(content if isinstance(content, list) else [content]):
        with findings.reading(file, part=f"task [{index}]"):
            views += _views(index, parsing.mapping(task, "a task"))
    # An image that nobody ever drew on may be there only for reference, and is not known to be good.
    drawn_on = {v.field for v in views for each in v.annotations for r in each["result"] if _place(r)}
    uploads: dict[str, set[str]] = defaultdict(set)
    for image in tree.images:
        uploads[_as_uploaded(image)].add(posixpath.basename(image))
    split = split_of_file(file)
    by_image: dict[str, list[_View]] = defaultdict(list)
    for view in views:
        if view.alone or view.field in drawn_on:
            with findings.reading(file, part=f"task [{view.index}]"):
                by_image[_image(view.address, uploads, file, split, tree)].append(view)
    entries = [Entry(image, file, split=split) for image in by_image]
    for entry, own in zip(entries, by_image.values(), strict=True):
        if len(addresses := sorted({view.address for view in own})) > 1:
            findings.note("files of Label Studio that have one name here", " and ".join(addresses))
            entry.doubt = "several files of Label Studio have their name; use the files that it stored"
            continue
        with findings.reading(file, part=f"task [{own[0].index}]"):
            _fill(entry, [each for view in own for each in view.annotations], tree, findings)
    return entries


def _views(index: int, task: dict[str, Any]) -> list[_View]:
    """Each image of a task. The fields that hold their addresses have whatever names the project chose."""
    data, annotations = _split_task(task) if "data" in task else _split_row(task)
    addresses = {
        (field, item): address
        for field, value in data.items()
        for item, text in enumerate(value if isinstance(value, list) else [value])
        if isinstance(text, str) and (address := _address(text)).lower().endswith(IMAGE_SUFFIXES)
    }
    # A bare name that repeats an address is the user's note of it, and no second image.
    located = {_as_uploaded(_original(address)) for address in addresses.values() if "/" in address}
    addresses = {
        key: text
        for key, text in addresses.items()
        if "/" in text or _as_uploaded(_original(text)) not in located
    }
    if not addresses:
        raise Malformed("names no image")
    alone, fields = len(addresses) == 1, {field for field, _ in addresses}

    def owner(result: dict[str, Any]) -> tuple[Any, Any] | None:
        """None for all of the task's images."""
        if alone or not _place(result):
            return None
        field = min(fields) if len(fields) == 1 else str(result.get("to_name"))
        key = field, result.get("item_index") if isinstance(data.get(field), list) else 0
        if key not in list(addresses):
            raise Malformed(
                "has several images, and a region does not say on which it lies; export as JSON, not "
                "JSON-MIN, and call each Image tag like its field of the data"
            )
        return key

    def concerning(key: tuple[str, int]) -> list[dict[str, Any]]:
        return [{**a, "result": [r for r in a["result"] if owner(r) in (None, key)]} for a in annotations]

    return [_View(index, key[0], address, concerning(key), alone) for key, address in addresses.items()]


def _split_task(task: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """A task's data, and the annotations that were submitted."""
    annotations = []
    for each in parsing.listed(task.get("annotations", task.get("completions")) or [], '"annotations"'):
        each = parsing.mapping(each, "an annotation")
        if not each.get("was_cancelled") and not each.get("skipped"):
            results = [parsing.mapping(r, "a result") for r in parsing.listed(each.get("result"), '"result"')]
            annotations.append({**each, "result": [r for r in results if r.get("type") != "relation"]})
    return parsing.mapping(task["data"], '"data"'), annotations


def _split_row(row: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The same for a row of JSON-MIN, which is one annotation with a field for each tag, beside the data."""
    fields = list(row)
    # Label Studio writes the data, `id`, the tags and `annotator`. In another order, any field may be a tag.
    if [field for field in fields if field in ("id", "annotator")] == ["id", "annotator"]:
        fields = fields[fields.index("id") : fields.index("annotator")]
    results = []
    for field in (field for field in fields if field not in _BOOKKEEPING):
        for value in row[field] if isinstance(row[field], list) else [row[field]]:
            if isinstance(value, dict):
                results.append({**value, "value": value})
            elif isinstance(value, str) and value and not _address(value).lower().endswith(IMAGE_SUFFIXES):
                results.append({"value": {"choices": [value]}})
    submitted = row.get("annotation_id") or any(map(_place, results))
    return row, [{**row, "result": results}] if submitted else []


def _address(text: str) -> str:
    """The path in an address such as /data/local-files/?d=line%201/a.png, or in one with a signature."""
    inner = re.search(r"\?(?:d|filepath)=([^?]*)", text)
    return (inner[1] if inner else text.partition("?")[0]).strip().replace("\\", "/")


def _original(address: str) -> str:
    return _UPLOAD_PREFIX.sub("", posixpath.basename(unquote(address)))


def _as_uploaded(path: str) -> str:
    """What an upload leaves of a file's name: `Lot a (1).png` gives lot_a_1.png."""
    name = unicodedata.normalize("NFD", posixpath.basename(path)).strip().replace(" ", "_")
    return re.sub(r"[^-\w.]", "", name).casefold()


def _image(address: str, uploads: dict[str, set[str]], file: str, split: str | None, tree: Tree) -> str:
    if image := tree.image_named(address, file, split):
        return image
    names = uploads.get(_as_uploaded(_original(address)), set())
    if len(set(map(folded, names))) > 1:
        raise Malformed(f"{address} could be an upload of {' or '.join(sorted(names))}; rename or remove one")
    if image := tree.image_named(min(names, default=_original(address)), file, split):
        return image
    raise Malformed(
        f"the image {posixpath.basename(unquote(address))} is missing; this export holds no images"
    )


def _place(result: dict[str, Any]) -> dict[str, Any]:
    """The fields that say where a result lies. One about the whole image has none."""
    value = parsing.mapping(result.get("value"), '"value"')
    return {key: value[key] for key in sorted(value.keys() - _ATTRIBUTES) if not key.endswith("labels")}


def _fill(entry: Entry, annotations: list[dict[str, Any]], tree: Tree, findings: Findings) -> None:
    if not annotations:
        entry.doubt = "their task was skipped, or not yet labelled"
        return
    if len(annotations) > 1:
        findings.note(
            "images with several annotations, of which the ground truth or newest is read", entry.image
        )
    results = max(
        annotations[::-1],
        key=lambda each: (bool(each.get("ground_truth")), str(each.get("updated_at") or "")),
    )["result"]
    regions: dict[str, tuple[dict[str, Any], list[str]]] = {}
    for result in results:
        size = parsing.stated_size(*map(result.get, _SIZE))
        entry.stated_size = size or entry.stated_size
        place, value = _place(result), result["value"]
        names = [name for key in value if key.endswith("labels") for name in parsing.listed(value[key], key)]
        if place or names:
            # A shape and its class may be two results of one id. JSON-MIN has no ids, but repeats the shape.
            known = regions.setdefault(str(result.get("id", place)), ({}, []))
            if any(known[0].get(key, own) != own for key, own in place.items()):
                known = regions.setdefault(str(place), ({}, []))
            known[0].update(place)
            known[1].extend(parsing.class_name(name, "a label") for name in names)
        entry.add_tags(value["choices"] if isinstance(value.get("choices"), list) else [value.get("choices")])
    entry.normalised = entry.stated_size is None
    unread: list[tuple[float, float] | None] = []
    for place, names in regions.values():
        if place.keys() & {"height", "radiusX", "points", "vertices", "rle", "imageDataURL"}:
            if not names:
                raise Malformed("a shape has no label")
            boxes = _boxes(place, entry.stated_size, tree)
            entry.boxes += [replace(box, name=name) for name in dict.fromkeys(names) for box in boxes]
        else:
            unread.append(_pair(place, "x", "y", entry.stated_size) if {"x", "y"} <= place.keys() else None)
    entry.leave_out_unless_covered(unread)


def _pair(value: Any, across: str, down: str, size: tuple[int, int] | None) -> tuple[float, float]:
    value, (width, height) = parsing.mapping(value, "a point"), size or (1, 1)
    x, y = (parsing.number(value.get(key), key) for key in (across, down))
    return x * width / 100, y * height / 100


def _boxes(value: dict[str, Any], size: tuple[int, int] | None, tree: Tree) -> list[Box]:
    """A shape's boxes, without a class. Without the image's `size` they are in shares of it, not pixels."""
    turn = math.radians(parsing.number(value.get("rotation") or 0, "rotation"))
    if not size and (turn or value.keys() & {"vertices", "rle", "imageDataURL"}):
        raise Malformed("a turned, vector or painted shape needs original_width and original_height")
    width, height = size or (1, 1)
    if value.keys() & {"rle", "imageDataURL"}:
        if width * height > tree.max_pixels:
            raise Malformed(
                f"a mask of {width:,} × {height:,} pixels is over the limit of {tree.max_pixels:,}"
            )
        if "rle" in value:
            alpha = _brushed(parsing.listed(value["rle"], "rle"), width, height)
        else:
            alpha = _bitmask(value["imageDataURL"], width, height)
        regions = find_regions(above_half(alpha), tree.options.mask_max_gap)
        return [Box(region.corners, "", outline=region.outline) for region in regions]
    if "vertices" in value:
        return [_vector(value, (width, height))]
    if "points" in value:
        points = np.reshape(parsing.points(value["points"]), (-1, 2)) * (width, height) / 100
        return [shapes.polygon(points.ravel().tolist(), "")]
    x, y = _pair(value, "x", "y", size)
    if "radiusX" in value:
        return [shapes.ellipse(x, y, *_pair(value, "radiusX", "radiusY", size), "", turn)]
    # A rectangle is turned about its first corner.
    (across, down), cos, sin = _pair(value, "width", "height", size), math.cos(turn), math.sin(turn)
    centre_x, centre_y = x + (across * cos - down * sin) / 2, y + (across * sin + down * cos) / 2
    return [shapes.rectangle(around_centre(centre_x, centre_y, across, down), "", turn)]


def _vector(value: dict[str, Any], size: tuple[int, int]) -> Box:
    """A path of straight and cubic segments. An open one may branch: each vertex names the one before it."""
    vertices = [parsing.mapping(each, "a vertex") for each in parsing.listed(value["vertices"], "vertices")]
    if len(vertices) < 2:
        raise Malformed("a vector needs two vertices or more")
    by_id = {str(vertex["id"]): vertex for vertex in vertices if "id" in vertex}

    def segment(start: dict[str, Any], end: dict[str, Any]) -> np.ndarray:
        first, last = (np.array(_pair(vertex, "x", "y", size)) for vertex in (start, end))
        if not start.get("isBezier") and not end.get("isBezier"):
            return np.array([first, last])
        # Label Studio puts the handle that a corner lacks three tenths along the chord.
        leaving, arriving = first + 0.3 * (last - first), last - 0.3 * (last - first)
        if start.get("isBezier"):
            leaving = np.array(_pair(start.get("controlPoint2"), "x", "y", size))
        if end.get("isBezier"):
            arriving = np.array(_pair(end.get("controlPoint1"), "x", "y", size))
        t = np.linspace(0, 1, _CURVE_STEPS + 1)[:, None]
        return (1 - t) ** 3 * first + 3 * t * (1 - t) * ((1 - t) * leaving + t * arriving) + t**3 * last

    if value.get("closed") and len(vertices) > 2:
        sides = [segment(start, end)[:-1] for start, end in pairwise([*vertices, vertices[0]])]
        return shapes.polygon(np.concatenate(sides).ravel().tolist(), "")
    pairs = [
        (by_id[str(end["prevPointId"])], end) for end in vertices if str(end.get("prevPointId")) in by_id
    ]
    pairs = pairs if len(pairs) >= len(vertices) - 1 else list(pairwise(vertices))
    return shapes.join_groups((shapes.line(segment(*pair).ravel().tolist(), ""), 0) for pair in pairs)[0]


def _bitmask(address: Any, width: int, height: int) -> np.ndarray:
    """The H×W alpha of a PNG in a data address, which is drawn on a transparent ground."""
    try:
        image = PngImageFile(io.BytesIO(base64.b64decode(str(address).rpartition(",")[2])))
        if image.size == (width, height) and image.has_transparency_data:
            return np.asarray(image.convert("RGBA").getchannel("A"))
    except (OSError, SyntaxError, ValueError) as error:
        raise Malformed(f"a bitmask's imageDataURL is no whole PNG: {error}") from error
    raise Malformed(f"a bitmask must be a PNG of {width} × {height} pixels with a transparent ground")


def _brushed(rle: list[Any], width: int, height: int) -> np.ndarray:
    """The H×W alpha of a brush's layer, whose RGBA samples are packed as runs and as literal stretches."""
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
    alpha, done = np.zeros(width * height, np.uint8), 0
    while done < samples:
        is_run, length = take(1), take(length_bits[take(2)]) + 1
        for span in [length] if is_run else [1] * length:
            # Alpha is every fourth sample.
            alpha[done // 4 : (done + span) // 4] = min(take(sample_bits), 255)
            done += span
    return alpha.reshape(height, width)
