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
_GOOD = re.compile(
    r"good|ok|normal|negatives?|backgrounds?|(\w+ )?(?<!not )free|defectfree|(no|non|without) ?defect(s|ive)?"
)
_BESIDE_GOOD = _FILLER | SPLIT_WORDS.keys() | {"parts", "samples"}
_NOT_GOOD = {"unlabelled", "unlabeled", "unsorted", "todo", "ng", "nok", "not", "bad", "defective", "defects"}


def folded(name: str) -> str:
    """A spelling that is equal for two names which Windows or macOS would take for the same file."""
    return unicodedata.normalize("NFC", name).casefold()


def stem(path: str) -> str:
    """A file's name without its folders and extension."""
    return posixpath.splitext(posixpath.basename(path))[0]


def folders(path: str) -> list[str]:
    """The `folded` names of the folders around a file, outermost first."""
    return folded(path).split("/")[:-1]


def names_a_mask(name: str) -> bool:
    """Whether a folder or a stem, such as `SegmentationClass` or `a_mask`, says that it is no photograph."""
    return bool(re.search(r"(^|[_. -])(masks?|gt|ground.?truth)$|^segmentation|[_.-]label$", name.lower()))


def words(name: str) -> list[str]:
    """The runs of letters in a name, in lower case: `MT_Free2` and `mtFree` give mt and free."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def says_good(folder: str) -> bool:
    """Whether the name of one folder, such as `good`, `OK_parts` or `MT_Free`, says it has no defects."""
    return bool(_GOOD.fullmatch(" ".join(word for word in words(folder) if word not in _BESIDE_GOOD)))


def says_not_good(folder: str) -> bool:
    """Whether the name of one folder, such as `NG` or `unlabelled`, says that it has defects, or may have."""
    own = set(words(folder)) - _BESIDE_GOOD - {"good", "ok"}
    # `defects` alone is as often the name of a whole data set.
    return bool(own) and own <= _NOT_GOOD - {"defects"}


def in_good_folder(path: str) -> bool:
    """Whether a folder around the file `path` says that it is good, and none further in says otherwise."""
    for folder in reversed(path.split("/")[:-1]):
        if says_good(folder):
            return True
        if _NOT_GOOD.intersection(words(folder)):
            break
    return False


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
