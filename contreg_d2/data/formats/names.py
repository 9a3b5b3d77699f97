"""What the names of files and folders say."""

import posixpath
import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import cache
from itertools import takewhile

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
    r"good|ok|normal|negatives?|backgrounds?|(\w+ )?(?<!not )free|defectfree|良品|양품"
    r"|(no|non|without) ?defect(s|ive)?"
)
_BESIDE_GOOD = _FILLER | SPLIT_WORDS.keys() | {"parts", "samples"}
_DEFECTIVE = (
    r"ng|nok|nio|bad|defectives?|anomal(y|ies|ous)|abnormal|fail(ed)?|faulty|reject(s|ed)?|damaged|broken"
    r"|scrap|不良品?|불량품?"
)
_NOT_GOOD = re.compile(rf"{_DEFECTIVE}|not|unlabell?ed|unsorted|todo")
_NEGATED = re.compile(r"\b(no|non|without) \w|\w free\b")
# Too weak to stand for a label: `clean` may be tidied data, and `pass` a run of the camera.
_HINTS_OF_GOOD = re.compile(
    r"\b(good|ok(ay)?|normal|neg(atives?)?|backgrounds?|bg|clean|pass(ed)?|fine|flawless|intact|healthy"
    r"|undamaged|sound|free|(no|non|without) ?defect\w*|(no|non|without) \w+|良品|양품)\b"
)
_DIGEST = re.compile(r"[0-9a-f]{8}[0-9a-f-]{8,}")  # its letters may spell `bad`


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


def natural(name: str) -> tuple[str, str]:
    """A sort key that puts p2 before p10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()), name


def telling_words(name: str) -> str:
    """A name's `words`, joined by spaces, without those such as `images` that say nothing of the parts."""
    return " ".join(word for word in words(_DIGEST.sub("", name)) if word not in _BESIDE_GOOD)


def says_good(folder: str) -> bool:
    """Whether the name of one folder, such as `good`, `OK_parts` or `MT_Free`, says it has no defects."""
    return bool(_GOOD.fullmatch(telling_words(folder)))


def speaks_against(name: str) -> bool:
    """Whether a word in one name, as in `NG_line3`, `defects` or `unsorted`, says that it may not be good."""
    text = telling_words(name)
    against = any(word in ("defect", "defects") or _NOT_GOOD.fullmatch(word) for word in text.split())
    return against and not says_good(name)


def says_defective(folder: str) -> bool:
    """Whether the name of one folder, such as `NG`, `not_ok` or `bad_line3`, says that all in it is so."""
    text = re.sub(r"\bnot? ?(ok|good)\b", "ng", telling_words(folder))
    others = [word for word in text.split() if not re.fullmatch(rf"{_DEFECTIVE}|defects?", word)]
    mixed = _NEGATED.search(text) or any(speaks_against(word) or hints_of_good(word) for word in others)
    return len(others) < len(text.split()) and not mixed


def in_good_folder(path: str) -> bool:
    """Whether a folder around the file `path` says that it is good, and none further in says otherwise."""
    for folder in reversed(path.split("/")[:-1]):
        if says_good(folder):
            return True
        if any(word == "defects" or _NOT_GOOD.fullmatch(word) for word in words(folder)):
            break
    return False


def apart_from_good(paths: Collection[str]) -> set[str]:
    """The `paths` in a folder beside one such as `OK`. Whatever it is called, it is for the other parts."""

    def steps(path: str) -> list[tuple[tuple[str, ...], str]]:
        around = path.split("/")[:-1]
        return [(tuple(around[:depth]), name) for depth, name in enumerate(around)]

    samples = {posixpath.dirname(path): path for path in paths}
    sorting = {parent for path in samples.values() for parent, name in steps(path) if says_good(name)}
    apart = {
        folder
        for folder, path in samples.items()
        if not in_good_folder(path) and any(at in sorting and telling_words(name) for at, name in steps(path))
    }
    return {path for path in paths if posixpath.dirname(path) in apart}


def hints_of_good(path: str) -> set[str]:
    """The words in a path that suggest a good part, as in `clean/7.png` or `7_ok.png`."""
    return {match[0] for name in path.split("/") for match in _HINTS_OF_GOOD.finditer(telling_words(name))}


def named_not_good(paths: Collection[str], classes: Iterable[str], mostly_good: bool) -> set[str]:
    """The `paths` whose file or folder is named after one of `classes`, or like `NG` or `unsorted`.

    A folder such as `good` overrules those around it. A word that all paths have may be the data set's name,
    as in `crack_detection`. It counts only as a whole name, and a class not at all if `mostly_good`.
    """
    kinds = {
        frozenset(spelling.split())
        for name in filter(None, map(telling_words, classes))
        for spelling in (name, f"{name}s", f"{name}es", name.removesuffix("s"))
    }
    told = {path: [*map(telling_words, path.split("/")[:-1]), telling_words(stem(path))] for path in paths}
    distinct = [set(text.split()) for text in set(map(" ".join, told.values()))]
    shared = set.intersection(*distinct) if distinct else set()

    @cache
    def objects(name: str) -> bool:
        own = frozenset(name.split())
        if not own or _NEGATED.search(name) or says_good(name):
            return False
        return (
            all(map(_NOT_GOOD.fullmatch, own))
            or (own in kinds and not mostly_good)
            or any(word in ("defect", "defects") or _NOT_GOOD.fullmatch(word) for word in own - shared)
            or any(kind <= own and kind - shared for kind in kinds)
        )

    return {
        path
        for path, (*around, file) in told.items()
        if objects(file) or any(map(objects, takewhile(lambda name: not says_good(name), around[::-1])))
    }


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


def split_of_file(path: str) -> str | None:
    """The split of a file that labels many images, by its own name or else its folder's."""
    return split_named(stem(path)) or split_of_folder(path, strict=True)
