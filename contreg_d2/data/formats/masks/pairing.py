"""Which images of a folder are masks, and of which other image each one is."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from functools import lru_cache

from contreg_d2.data.formats.names import (
    IMAGE_FOLDERS,
    LABEL_FOLDERS,
    SPLIT_WORDS,
    folded,
    folders,
    in_good_folder,
    says_good,
    split_of_folder,
    stem,
    words,
)
from contreg_d2.data.formats.tree import Tree

_MARK = r"(?:masks?|gt|ground.?truth|labels?|label.?ids|seg|segmentation|anno?)"
_MARKED_STEM = re.compile(rf"(.+?)[_. -]{_MARK}(?:[_. -]?\d{{1,3}})?|{_MARK}[_. -](.+)")
_MARKED_IMAGE = re.compile(r"(.+)[_. -](?:img|image)|(?:img|image)[_. -](.+)")
_GROUND_TRUTH = {"gt", "gts", "groundtruth", "truth"}
_MASK_WORDS = LABEL_FOLDERS | _GROUND_TRUTH | {"mask", "masks", "lab", "seg", "segmentation", "targets"}
_FILE_KINDS = {"raw", "photos", "pictures", "jpeg", "jpg", "png", "binary"}
# Words that say what kind of file a folder holds, and nothing of the parts in them.
_ROLE_WORDS = {*_MASK_WORDS, *IMAGE_FOLDERS, *SPLIT_WORDS, *_FILE_KINDS, "ground", "dir", "data", "dataset"}
_VOC_CLASSES, _VOC_OBJECTS = "segmentationclass", "segmentationobject"
_MASK_SUFFIXES = (".png", ".gif", ".pgm", ".bmp", ".tif", ".tiff")  # of namesakes, the earlier is the mask


@dataclass
class Pairing:
    """The masks of a folder.

    Attributes:
        images: the image of each mask. An image may have several masks.
        problems: for each mask whose image is missing or in doubt, the cause.
    """

    images: dict[str, str] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)


def pair_masks(tree: Tree) -> Pairing:
    """Find masks by their names and folders alone."""
    pairing = Pairing()
    files = [file for file in tree.images if not _is_other_rendering(file)]
    _pair_in_one_folder(files, pairing)
    taken = {*pairing.images, *pairing.images.values()}
    masks = {file for file in files if file not in taken and (_unmarked(file) or _in_mask_folder(file))}
    by_stem, by_core = defaultdict(list), defaultdict(list)
    for file in files:
        if file not in masks and file not in pairing.images:
            by_stem[folded(stem(file))].append(file)
            by_stem[folded(posixpath.basename(file))].append(file)
            by_core[_unmarked(file, _MARKED_IMAGE)].append(file)
    by_core.pop("", None)
    images = {name: _Namesakes(own) for name, own in (by_core | by_stem).items()} if masks else {}
    for mask, name in _image_names(sorted(masks), images.keys()).items():
        match images[name].nearest(mask) if name in images else []:
            case [image]:
                pairing.images[mask] = image
            case [first, second, *_]:
                pairing.problems[mask] = f"could be the mask of {first} or {second}; rename or remove one"
            case _:
                pairing.problems[mask] = "this mask's image is missing"
    return pairing


def class_folder(path: str, image: str = "") -> str | None:
    """The innermost folder around a file whose name could be a class's. One named after `image` is not."""
    names = [name for name in path.split("/")[:-1] if folded(name) != folded(stem(image))]
    return next((name for name in reversed(names) if _own_words(name) and not says_good(name)), None)


def _image_names(masks: list[str], known: Container[str]) -> dict[str, str]:
    """The stem of each mask's image, by the way of naming that accounts for the most images."""
    stems = {mask: folded(stem(mask)) for mask in masks}
    by_stem = {mask: name if name in known else _unmarked(mask) for mask, name in stems.items()}
    by_folder = {mask: _own_folder(mask) for mask in masks}  # a mask for each defect: 017/000.png
    ways = [by_stem, by_folder]
    endings = {mask: re.fullmatch(r"(.+)([_. -][^\W\d_]+\d?)", name) for mask, name in stems.items()}
    if len({match and match[2] for match in endings.values()}) == 1:
        ways.append({mask: match[1] if match else "" for mask, match in endings.items()})
    return max(ways, key=lambda names: sum(name in known for name in set(names.values())))


def _own_folder(mask: str) -> str:
    return next((name for name in reversed(folders(mask)) if name not in _MASK_WORDS), "")


def _pair_in_one_folder(files: list[str], pairing: Pairing) -> None:
    """x.jpg with x.png, or with x_mask.png."""
    by_name = defaultdict(list)
    for file in files:
        by_name[folded(posixpath.splitext(file)[0])].append(file)
    for file in files:
        if name := _unmarked(file):
            images = by_name.get(posixpath.join(folded(posixpath.dirname(file)), name))
            if images:
                pairing.images[file] = max(images, key=_rank_as_mask)
    with_a_mask = set(pairing.images.values())
    for namesakes in by_name.values():
        if len(namesakes) == 2 and with_a_mask.isdisjoint(namesakes):
            mask, image = sorted(namesakes, key=_rank_as_mask)
            if mask.lower().endswith(_MASK_SUFFIXES):
                pairing.images.setdefault(mask, image)


def _rank_as_mask(file: str) -> int:
    suffix = posixpath.splitext(file)[1].lower()
    return _MASK_SUFFIXES.index(suffix) if suffix in _MASK_SUFFIXES else len(_MASK_SUFFIXES)


def _unmarked(file: str, marked: re.Pattern[str] = _MARKED_STEM) -> str:
    """The stem without its `_mask`; empty if it has none."""
    match = marked.fullmatch(folded(stem(file)))
    return match[1] or match[2] if match else ""


def _in_mask_folder(file: str) -> bool:
    for name in reversed(file.split("/")[:-1]):
        if _MASK_WORDS.intersection(words(name)):
            return True
        if name.lower() in IMAGE_FOLDERS:  # crack_segmentation/images holds no masks
            break
    return False


def _is_other_rendering(file: str) -> bool:
    """Pascal VOC's layout repeats its class masks as instance masks and as overlays."""
    return any(name.startswith((_VOC_OBJECTS, _VOC_CLASSES + "vis")) for name in folded(file).split("/")[:-1])


def _own_words(folder: str) -> list[str]:
    if folder.lower().startswith(_VOC_CLASSES):
        return []
    if any(word in _ROLE_WORDS for word in words(folder)):
        return [word for word in words(folder) if word not in _ROLE_WORDS]
    return [folded(folder)]


@lru_cache(1 << 16)
def _place(file: str) -> frozenset[str]:
    return frozenset(word for name in file.split("/")[:-1] for word in _own_words(name))


class _Namesakes:
    """The images of one name. They may be thousands, as with part7/0.png, so they are indexed by folder."""

    def __init__(self, images: list[str]) -> None:
        self._images = images
        self._names = {folded(stem(image)) for image in images}  # a folder may be named after the image
        self._with: dict[str, list[str]] = defaultdict(list)
        self._by_rarest: dict[str | None, list[str]] = defaultdict(list)
        places = {image: _place(image) - self._names for image in images} if images[1:] else {}
        for image, place in places.items():
            for word in place:
                self._with[word].append(image)
        for image, place in places.items():
            self._by_rarest[self._rarest(place)].append(image)

    def nearest(self, mask: str) -> list[str]:
        """Those whose folders agree best with the mask's, the words that name a role aside."""
        own, split, candidates = _place(mask) - self._names, split_of_folder(mask), self._images
        if candidates[1:] and (rarest := self._rarest(own)):
            # Only an image that has all of the mask's words, or has no others, can be its own.
            fewer = [image for word in (None, *own) for image in self._by_rarest[word]]
            candidates = sorted({*self._with[rarest], *fewer})
        scores = {}
        for image in candidates:
            theirs, their_split = _place(image) - self._names, split_of_folder(image)
            other_split = split and their_split and split != their_split
            # ground_truth/scratch/000 must not fall to test/good/000 when its own image is lost.
            other_class = own - theirs and theirs - own and (len(self._images) > 1 or in_good_folder(image))
            if not other_split and not other_class:
                shared = len(posixpath.commonprefix([mask.split("/"), image.split("/")]))
                scores[image] = (-len(own ^ theirs), split == their_split, shared, not in_good_folder(image))
        best = max(scores.values(), default=None)
        return [image for image, score in scores.items() if score == best]

    def _rarest(self, place: frozenset[str]) -> str | None:
        return min(place, key=lambda word: len(self._with[word]), default=None)
