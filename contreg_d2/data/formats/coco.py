"""COCO JSON: one file, or one for each split. A box is its `bbox`, unless its polygon shows that wrong."""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from contreg_d2.data.findings import Findings, Malformed
from contreg_d2.data.formats import parsing, shapes
from contreg_d2.data.formats.names import split_of_file, split_of_folder, stem
from contreg_d2.data.formats.registry import Entry, Labels, register_format
from contreg_d2.data.formats.shapes import Box, Corners, extent, look_like_corners
from contreg_d2.data.formats.tree import Tree
from contreg_d2.data.records import SPLITS, Category

_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "labels_", "image_info_")
_USUAL_NAME = re.compile(r"instances_.*|_?annotations(\.coco)?|result|train|val|valid|test", re.IGNORECASE)
_LEAST_AGREEMENT = 0.5  # IoU


def recognise(tree: Tree) -> list[str]:
    """The JSON files that have COCO's keys."""
    files = tree.showing(".json", rb'"(file_name|image_id)"\s*:|"images"\s*:\s*\[')
    return [file for file in files if not re.match(rb"[^{]*\[", tree.glimpse(file))]  # a list is predictions


@register_format("coco", recognise, title="COCO JSON")
def read(tree: Tree, recognised: list[str], findings: Findings) -> Labels:
    """The images and boxes of all files, with their classes matched by name."""
    # A file that is damaged beyond recognition must not make a whole split vanish.
    files = {*recognised, *(file for file in tree.ending(".json") if _USUAL_NAME.fullmatch(stem(file)))}
    owned = sorted(files)
    if any(stem(file).startswith("instances_") for file in files):
        files = {file for file in files if not stem(file).startswith(_OTHER_TASKS)}
    entries: list[Entry] = []
    declared: list[Category] = []
    for file in sorted(files, key=lambda file: ((*SPLITS, None).index(split_of_file(file)), file)):
        with findings.reading(file):
            content = parsing.mapping(tree.read_json(file), "a COCO file")
            file_entries, categories = _read_file(content, file, tree, findings)
            trained = {entry.image for entry in entries if entry.split == "train"}
            if trained and not split_of_file(file) and trained <= {entry.image for entry in file_entries}:
                findings.note("files ignored because the per-split files hold the same images", file)
                continue
            entries += file_entries
            declared += categories
    _refuse_borrowed_images(entries, findings)
    return Labels(entries, _merge_by_name(declared, findings), lists_every_image=True, other_files=owned)


def _refuse_borrowed_images(entries: list[Entry], findings: Findings) -> None:
    """When train/1.png is missing, val/1.png is all that matches its name, and must not stand in for it."""
    at_home = {entry.image: entry.split for entry in entries if entry.split == split_of_folder(entry.image)}
    with_a_folder = set(at_home.values()) - {None}
    for entry in entries:
        if entry.split in with_a_folder and at_home.get(entry.image) not in (None, entry.split):
            name = posixpath.basename(entry.image)
            findings.problem(entry.source, f"the image {name} is missing from the {entry.split} folder")


def _read_file(
    content: dict[str, Any], file: str, tree: Tree, findings: Findings
) -> tuple[list[Entry], list[Category]]:
    images = parsing.listed(content.get("images"), '"images"')
    annotations = parsing.listed(content.get("annotations") or [], '"annotations"')
    names, parents = _read_categories(content.get("categories") or [])
    if "annotations" not in content:
        if split_of_file(file) != "test":
            raise Malformed('"annotations" is missing')
        findings.note("test files ignored because their labels are withheld", file)
        return [], []
    by_id = _read_images(images, file, tree, findings)
    used = _read_annotations(annotations, by_id, names, file, tree.max_pixels, findings)
    categories = []
    next_id = max((id for id in names if isinstance(id, int)), default=0) + 1
    for id, name in names.items():
        if id in parents and id not in used:
            continue
        if isinstance(id, str):
            findings.note("classes given a number because their id is text", f"{id} → {next_id}")
            id, next_id = next_id, next_id + 1
        categories.append(Category(id, name))
    return [entry for entry in by_id.values() if entry.image], categories


def _read_annotations(
    annotations: list[Any],
    by_id: dict[int | str, Entry],
    names: dict[int | str, str],
    file: str,
    max_pixels: int,
    findings: Findings,
) -> set[int | str]:
    """Add the boxes to their entries, and return the ids of the categories in use."""
    owners, geometries = [], []
    for index, annotation in enumerate(annotations):
        with findings.reading(file, part=f"annotations[{index}]"):
            annotation = parsing.mapping(annotation, "an annotation")
            entry = by_id[_known_id(annotation.get("image_id"), by_id, "image_id")]
            category = _known_id(annotation.get("category_id"), names, "category_id")
            geometries.append(read_geometry(annotation, max_pixels))
            owners.append((entry, category, annotation))
    for (entry, category, annotation), geometry, corners in zip(
        owners, geometries, _best_corners(geometries), strict=True
    ):
        if corners != geometry.bbox:
            findings.note("boxes taken from their polygon because their bbox lies elsewhere", entry.image)
        crowd = annotation.get("iscrowd") in (1, "1")
        outline = geometry.outline_of(corners)
        entry.boxes.append(Box(corners, names[category], crowd, outline, stated_area(annotation)))
    scores = {each["score"] for _, _, each in owners if isinstance(each.get("score"), float)}
    if min(scores, default=1) < 1:
        findings.note("files whose boxes have scores, as a model's do, but are read as the truth", file)
    if _hold_corners([each for _, _, each in owners], [entry.stated_size for entry, _, _ in owners]):
        kind = "files whose bbox looks like corners, but is read as [x, y, width, height]; convert it if so"
        findings.note(kind, file)
    return {category for _, category, _ in owners}


def _read_images(images: list[Any], file: str, tree: Tree, findings: Findings) -> dict[int | str, Entry]:
    """An image that has a problem gets an entry with no path, so that its boxes cause no further ones."""
    by_id: dict[int | str, Entry] = {}
    stated_names: dict[int | str, Any] = {}
    split = split_of_file(file)
    for index, image in enumerate(images):
        with findings.reading(file, part=f"images[{index}]"):
            image = parsing.mapping(image, "an image")
            id, name = _identifier(image.get("id"), "id"), image.get("file_name")
            if id in by_id:
                raise Malformed(f"{stated_names[id]} and {name} have the same id, {id!r}")
            entry = by_id[id] = Entry("", file, id=id, split=split)
            stated_names[id] = name
            if not isinstance(name, str) or not name.strip():
                raise parsing.wrong("file_name", "a file's name", name)
            entry.stated_size = parsing.stated_size(image.get("width"), image.get("height"))
            entry.image = tree.image_named(name.strip(), file, split) or ""
            if not entry.image:
                findings.problem(posixpath.normpath(name), f"this image is missing; {file} lists it")
    return by_id


def _read_categories(categories: Any) -> tuple[dict[int | str, str], set[int | str]]:
    """Names by id, and the ids of classes that only group others, such as Roboflow's category 0."""
    names: dict[int | str, str] = {}
    supercategories = {}
    for index, category in enumerate(parsing.listed(categories, '"categories"')):
        category = parsing.mapping(category, f"categories[{index}]")
        id = _as_number(_identifier(category.get("id"), f"the id of categories[{index}]"))
        name = parsing.class_name(category.get("name"), f"the name of categories[{index}]")
        if names.setdefault(id, name) != name:
            raise Malformed(f"the categories {names[id]!r} and {name!r} have the same id, {id!r}")
        if isinstance(above := category.get("supercategory"), str) and above.strip():
            supercategories[id] = parsing.class_name(above, "supercategory")
    above_others = set(supercategories.values())
    return names, {
        id for id, name in names.items() if name in above_others and supercategories.get(id) != name
    }


def _identifier(value: Any, what: str) -> int | str:
    """`value` as an id: a whole number or text."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise parsing.wrong(what, "a whole number or text", value)
    return value


def _as_number(id: int | str) -> int | str:
    return int(id) if isinstance(id, str) and re.fullmatch(r"-?[0-9]{1,18}", id) else id


def _known_id(value: Any, table: dict[int | str, Any], what: str) -> int | str:
    """The key that a reference means. Converters often write 7 in one place and "7" in another."""
    id = _identifier(value, what)
    for spelling in (id, str(id), _as_number(id)):
        if spelling in table:
            return spelling
    raise Malformed(
        f"{what} {id!r} is not among the file's {'images' if what == 'image_id' else 'categories'}"
    )


def _merge_by_name(declared: list[Category], findings: Findings) -> list[Category]:
    """One class for each name, under the first id that was given to it: the training file's, if any."""
    ids_of: dict[str, list[int]] = defaultdict(list)
    for category in declared:
        ids_of[category.name].append(category.id)
    merged: dict[int, str] = {}
    next_id = max((category.id for category in declared), default=0) + 1
    for name, ids in ids_of.items():
        id = ids[0]
        if id in merged:
            id, next_id = next_id, next_id + 1
        merged[id] = name
        if set(ids) != {id}:
            findings.note("classes matched by name because their ids differ", f"{name} is {id}")
    return [Category(id, name) for id, name in sorted(merged.items())]


@dataclass(frozen=True)
class Geometry:
    """An annotation's `bbox` as corners, the box around its polygons, and its outline in K×2 points."""

    bbox: Corners
    around_polygon: Corners | None
    outline: Sequence[np.ndarray] = field(default=(), compare=False)

    def outline_of(self, corners: Corners) -> Sequence[np.ndarray]:
        """The outline, unless it lies elsewhere than the box that was chosen."""
        if not self.outline:
            return ()
        around = extent(np.concatenate(self.outline).ravel().tolist())
        return self.outline if _overlap(around, corners) >= _LEAST_AGREEMENT else ()


def read_geometry(annotation: dict[str, Any], max_pixels: int) -> Geometry:
    """The shapes of one item of "annotations". A run-length mask of over `max_pixels` is not decoded."""
    segmentation = annotation.get("segmentation")
    drawn = _polygons(segmentation)
    around_polygon = drawn.corners if drawn else None
    drawn = drawn or _mask(segmentation, max_pixels)
    outline = drawn.outline if drawn else ()
    if not annotation.get("bbox") and drawn:
        return Geometry(drawn.corners, None, outline)
    bbox = parsing.numbers(annotation.get("bbox"), "bbox")
    if len(bbox) != 4:
        raise parsing.wrong("bbox", "[x, y, width, height]", bbox)
    x, y, width, height = bbox
    if annotation.get("bbox_mode") == 0:  # Detectron2's mark for corners
        return Geometry((x, y, width, height), around_polygon, outline)
    # CVAT stores a turned box unturned, with the angle beside it.
    attributes = annotation.get("attributes")
    degrees = attributes.get("rotation") if isinstance(attributes, dict) and not around_polygon else 0
    turn = math.radians(degrees) if isinstance(degrees, int | float) and abs(degrees) <= 360 else 0
    box = shapes.rectangle((x, y, x + width, y + height), "", turn)
    return Geometry(box.corners, around_polygon, outline or box.outline)


def stated_area(annotation: dict[str, Any]) -> float:
    """An annotation's `area`, or 0 if that is missing or no area."""
    area = annotation.get("area")
    return float(area) if isinstance(area, int | float) and 0 < area < 2**63 else 0.0


def _best_corners(geometries: list[Geometry]) -> list[Corners]:
    """The box of each annotation of a file.

    A `bbox` is computed from its polygon, sometimes wrongly, so the polygon wins a disagreement.
    Not so a polygon that comes with many different boxes: that is a converter's placeholder.
    """
    boxes_of = defaultdict(set)
    for geometry in geometries:
        boxes_of[geometry.around_polygon].add(geometry.bbox)
    return [
        drawn
        if (drawn := geometry.around_polygon)
        and len(boxes_of[drawn]) == 1
        and _overlap(drawn, geometry.bbox) < _LEAST_AGREEMENT
        else geometry.bbox
        for geometry in geometries
    ]


def _hold_corners(annotations: list[dict[str, Any]], sizes: list[tuple[int, int] | None]) -> bool:
    """Whether a file's `bbox`es look like x0, y0, x1, y1, by their `area` or their images' `sizes`."""
    rows, telling = [], []
    for annotation, size in zip(annotations, sizes, strict=True):
        if annotation.get("bbox") and annotation.get("bbox_mode") != 0:
            x, y, right, bottom = parsing.numbers(annotation["bbox"], "bbox")
            area, between = annotation.get("area"), (right - x) * (bottom - y)
            fits_area = bool(x or y) and type(area) in (int, float) and area in (between, round(between))
            rows.append([x, y, right, bottom])
            overruns = (
                size is not None
                and right <= size[0] + 1
                and bottom <= size[1] + 1
                and (x + right > size[0] + 1 or y + bottom > size[1] + 1)
            )
            telling.append(fits_area or overruns)
    return look_like_corners(np.array(rows).reshape(-1, 4), np.array(telling))


def _polygons(segmentation: Any) -> Box | None:
    """None for run-length masks, and for polygons that are empty, broken or within a pixel."""
    if not isinstance(segmentation, list) or not segmentation:
        return None
    try:
        lists = segmentation if isinstance(segmentation[0], list) else [segmentation]
        outline = [np.array(values, np.float64).reshape(-1, 2) for values in lists if len(values) >= 6]
        points = np.concatenate(outline)
    except (TypeError, ValueError, OverflowError):
        return None
    x0, y0, x1, y1 = extent(points.ravel().tolist())
    has_extent = min(x1 - x0, y1 - y0) > 0 and max(x1 - x0, y1 - y0) > 1
    return Box((x0, y0, x1, y1), "", outline=outline) if has_extent and np.isfinite(points).all() else None


def _mask(segmentation: Any, max_pixels: int) -> Box | None:
    """None unless it is a whole run-length mask that marks something."""
    try:
        (height, width), counts = map(int, segmentation["size"]), segmentation["counts"]
        counts = _unpacked(counts) if isinstance(counts, str) else counts
        box = shapes.painted(shapes.from_run_lengths(counts, (width, height), max_pixels).T, "")
    except (Malformed, TypeError, ValueError, KeyError, OverflowError):
        return None
    return box if box.outline else None


def _unpacked(text: str) -> list[int]:
    """COCO's compressed run lengths. pycocotools would leave pixels unset if they fell short."""
    counts: list[int] = []
    # A number is five bits a letter, lowest first, and is the change from the number two before it.
    for letters in re.findall(r"[P-o]{0,12}[0-O]", text):
        count = sum(((ord(letter) - 48) & 31) << 5 * place for place, letter in enumerate(letters))
        count -= (count >> 5 * len(letters) - 1) << 5 * len(letters)
        counts.append(count + (counts[-2] if len(counts) > 2 else 0))
    return counts


def _overlap(first: Corners, second: Corners) -> float:
    """IoU with a margin of a pixel, so that rounding does not set two small boxes apart."""

    def area(x0: float, y0: float, x1: float, y1: float) -> float:
        return max(0.0, x1 - x0 + 2) * max(0.0, y1 - y0 + 2)

    shared = area(*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:]))
    return shared / (area(*first) + area(*second) - shared)
