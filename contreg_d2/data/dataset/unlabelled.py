"""DATASETS.UNLABELLED: a folder of images that may hold defects, beside the labelled data."""

from dataclasses import replace
from pathlib import Path

from contreg_d2.data.dataset.bare import BareFolder
from contreg_d2.data.dataset.fingerprint import samples_digest
from contreg_d2.data.dataset.groups import compile_pattern, group_key
from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.runtime.imaging.images import DEFAULT_MAX_PIXELS

_KEY = "DATASETS.UNLABELLED"
_SAME_PART, _KNOWN = "val or test shows the same part", "they are labelled, or good parts"


def with_unlabelled(
    dataset: Dataset,
    path: str | Path,
    group_pattern: str = "",
    max_pixels: int = DEFAULT_MAX_PIXELS,
    saved_digest: str = "",
) -> Dataset:
    """`dataset` with the images below the folder `path` as its `unlabelled`.

    A copy of a labelled image or of a good part is left out, and so is a picture of a part in val or test.

    Args:
        saved_digest: `Fingerprint.unlabelled` of a run. If names and bytes alone give that, it keeps those.
    """
    folder, pattern = BareFolder(path, _KEY, max_pixels), compile_pattern(group_pattern)
    for file in filter(folder.tree.has_image_for, folder.tree.ending(".txt", ".xml", ".json")):
        folder.findings.note(f"label files in {_KEY} that are not read", file)
    scored, trained = held_out(dataset), [*dataset.splits["train"], *dataset.good.get("train", ())]
    groups = {group_key(record.name, pattern) for record in scored} - {None}
    folder.leave_out(folder.same_files(scored), "val or test has them too")
    folder.leave_out([r.name for r in folder.records if group_key(r.name, pattern) in groups], _SAME_PART)
    folder.leave_out(folder.same_files(trained), _KNOWN)
    if not saved_digest or samples_digest({"train": folder.records}) != saved_digest:
        folder.decode()
        folder.leave_out(folder.without_designs(folder.alike(scored)) | folder.copies(scored), _SAME_PART)
        folder.leave_out(folder.copies(trained), _KNOWN)
    notes = folder.findings.notes()
    if not folder.records:
        raise UserError(f"{_KEY}: no image of {path} is left to learn from: {'; '.join(notes)}")
    return replace(dataset, unlabelled=folder.records, notes=dataset.notes + notes)


def held_out(dataset: Dataset) -> list[ImageRecord]:
    """The images that a run is scored on, good parts included."""
    return [
        record
        for split in ("val", "test")
        for record in (*dataset.splits[split], *dataset.good.get(split, ()))
    ]
