"""Label Studio's own JSON and JSON-MIN: a list of tasks, with coordinates in per cent of the image."""

import posixpath
import re
from collections import defaultdict
from typing import Any
from urllib.parse import unquote

from contreg_d2.data.findings import Findings, Malformed
from contreg_d2.data.formats import parsing
from contreg_d2.data.formats.labels import Entry, Labels, categories_by_name
from contreg_d2.data.formats.labelstudio_shapes import read_shape
from contreg_d2.data.formats.names import says_good, split_named, split_of_folder, stem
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
