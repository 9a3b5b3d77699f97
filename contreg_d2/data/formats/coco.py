"""COCO JSON: one file, or one for each split."""

import posixpath
import re
from collections import defaultdict
from typing import Any

from contreg_d2.data.findings import Findings, Malformed
from contreg_d2.data.formats import parsing
from contreg_d2.data.formats.coco_boxes import best_corners, hold_corners, read_geometry
from contreg_d2.data.formats.labels import Box, Entry, Labels
from contreg_d2.data.formats.names import split_named, split_of_folder, stem
from contreg_d2.data.formats.registry import register_format
from contreg_d2.data.formats.tree import Tree
from contreg_d2.data.records import SPLITS, Category

_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "labels_", "image_info_")
_USUAL_NAME = re.compile(r"instances_.*|_?annotations(\.coco)?|result|train|val|valid|test", re.IGNORECASE)


def recognise(tree: Tree) -> list[str]:
    """The JSON files that have COCO's keys."""

    def is_coco(file: str) -> bool:
        text = parsing.glimpse(tree.root / file)
        has_keys = re.search(rb'"(file_name|image_id)"\s*:|"images"\s*:\s*\[', text)
        return bool(has_keys) and not re.match(rb"[^{]*\[", text)  # a list holds predictions, not labels

    return [file for file in tree.ending(".json") if is_coco(file)]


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
    for file in sorted(files, key=lambda file: ((*SPLITS, None).index(_split_of(file)), file)):
        with findings.reading(file):
            content = parsing.mapping(tree.read_json(file), "a COCO file")
            file_entries, categories = _read_file(content, file, tree, findings)
            trained = {entry.image for entry in entries if entry.split == "train"}
            if trained and not _split_of(file) and trained <= {entry.image for entry in file_entries}:
                findings.note("files ignored because the per-split files hold the same images", file)
                continue
            entries += file_entries
            declared += categories
    _refuse_borrowed_images(entries, findings)
    return Labels(entries, _merge_by_name(declared, findings), lists_every_image=True, other_files=owned)


def _split_of(file: str) -> str | None:
    return split_named(stem(file)) or split_of_folder(file, strict=True)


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
        if _split_of(file) != "test":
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
        owners, geometries, best_corners(geometries), strict=True
    ):
        if corners != geometry.bbox:
            findings.note("boxes taken from their polygon because their bbox lies elsewhere", entry.image)
        crowd = annotation.get("iscrowd") in (1, "1")
        entry.boxes.append(Box(corners, names[category], crowd, geometry.outline_of(corners)))
    scores = {each["score"] for _, _, each in owners if isinstance(each.get("score"), float)}
    if min(scores, default=1) < 1:
        findings.note("files whose boxes have scores, as a model's do, but are read as the truth", file)
    if hold_corners([each for _, _, each in owners], [entry.stated_size for entry, _, _ in owners]):
        kind = "files whose bbox looks like corners, but is read as [x, y, width, height]; convert it if so"
        findings.note(kind, file)
    return {category for _, category, _ in owners}


def _read_images(images: list[Any], file: str, tree: Tree, findings: Findings) -> dict[int | str, Entry]:
    """An image that has a problem gets an entry with no path, so that its boxes cause no further ones."""
    by_id: dict[int | str, Entry] = {}
    stated_names: dict[int | str, Any] = {}
    split = _split_of(file)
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
