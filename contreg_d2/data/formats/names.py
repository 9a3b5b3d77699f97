"""What the names of files and folders say."""

import posixpath
import re
import unicodedata

SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
IMAGE_FOLDERS = {"images", "image", "img", "imgs", "jpegimages"}
LABEL_FOLDERS = {"labels", "label", "annotations", "annotation", "ann", "xml", "xmls", "json", "jsons"}
_FILLER = IMAGE_FOLDERS | LABEL_FOLDERS | {"obj", "data", "dataset", "set", "list", "instances", "coco"}


def folded(name: str) -> str:
    """Equal for two names that Windows or macOS would take for the same file."""
    return unicodedata.normalize("NFC", name).casefold()


def stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def folders(path: str) -> list[str]:
    return folded(path).split("/")[:-1]


def names_a_mask(name: str) -> bool:
    """Whether a folder or a stem, such as `SegmentationClass` or `a_mask`, says that it is no photograph."""
    return bool(re.search(r"(^|[_. -])(masks?|gt|ground.?truth)$|^segmentation|[_.-]label$", name.lower()))


def split_named(name: str, strict: bool = False) -> str | None:
    """The split in a name such as `valid`, `train2017` or `obj_Train_data`; unless strict, `pcb_test` too."""
    words = set(re.findall(r"[^\W\d_]+", name.lower()))
    splits = {SPLIT_WORDS[word] for word in words & SPLIT_WORDS.keys()}
    if len(splits) != 1 or (strict and words - SPLIT_WORDS.keys() - _FILLER):
        return None
    return splits.pop()


def split_of_folder(path: str, strict: bool = False) -> str | None:
    """The split named by the innermost folder around the file `path` that names one."""
    return next(filter(None, (split_named(folder, strict) for folder in reversed(folders(path)))), None)
