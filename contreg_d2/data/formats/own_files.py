"""Files that this program wrote, recognised wherever they were moved to. None of them is the truth."""

import re
from pathlib import Path

from contreg_d2.data.formats import parsing
from contreg_d2.data.formats.names import folders

MODEL_LABELLED = "model-labelled"
ACCEPT_KEY = "DATASETS.ACCEPT_PRELABELS True (--accept-prelabels)"
_PRELABEL_FOLDER = "model_labelled"
_PRELABEL_MARK = re.compile(rb'"model-labelled"\s*:\s*true|<annotation>\s*model-labelled\s*<')
_PREDICTIONS_MARK = re.compile(rb'"info"\s*:\s*\{\s*"format_version"\s*:\s*\d+\s*,\s*"(threshold|rule)"')


def is_prelabel(root: Path, file: str) -> bool:
    """Whether `file`, in the folder `root`, is a label by a model, by its folder or by the mark inside."""
    name = file.lower()
    if name.endswith((".txt", ".xml", ".json")) and _PRELABEL_FOLDER in folders(file):
        return True
    return name.endswith((".xml", ".json")) and bool(_PRELABEL_MARK.search(parsing.glimpse(root / file)))


def is_result(path: Path) -> bool:
    """Whether a file holds predictions, or is a run's copy of the truth."""
    if path.suffix.lower() != ".json":
        return False
    text = parsing.glimpse(path)
    is_copy = path.name == "ground_truth.json" and b"Written by contreg_d2" in text
    return is_copy or bool(_PREDICTIONS_MARK.search(text))
