"""The files of a data set, without those that this program wrote, and which image a label means."""

import hashlib
import os
import posixpath
import re
import tempfile
from collections import defaultdict
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from contreg_d2.data.findings import Malformed
from contreg_d2.data.formats import parsing
from contreg_d2.data.formats.names import (
    IMAGE_FOLDERS,
    LABEL_FOLDERS,
    folded,
    folders,
    names_a_mask,
    split_of_folder,
    stem,
)
from contreg_d2.data.options import ReadOptions
from contreg_d2.errors import UserError
from contreg_d2.runtime.folders import list_files
from contreg_d2.runtime.imaging.images import DEFAULT_MAX_PIXELS, IMAGE_SUFFIXES

MODEL_LABELLED = "model-labelled"
ACCEPT_KEY = "DATASETS.ACCEPT_PRELABELS True (--accept-prelabels)"
_PRELABEL_FOLDER = "model_labelled"
_PRELABEL_MARK = re.compile(rb'"model-labelled"\s*:\s*true|<annotation>\s*model-labelled\s*<')
_PREDICTIONS_MARK = re.compile(rb'"info"\s*:\s*\{\s*"format_version"\s*:\s*\d+\s*,\s*"(threshold|rule)"')


class Tree:
    """The listing of a data set's folder. No label can lead to a file outside it.

    Attributes:
        root: the folder. Every other path is POSIX and relative to it.
        files: its files, sorted, without hidden ones and this program's own outputs.
        images: those of them that are images.
        own_outputs: the files that were skipped because this program wrote them, other than `prelabels`.
        prelabels: the model-labelled files. They are among `files` only if the options accept them.
        embedded: where the images that `add_image` took out of label files now lie.
        options: the user's `ReadOptions`.
        max_pixels: the limit on the size of an image or a mask.
    """

    def __init__(
        self, root: Path, options: ReadOptions | None = None, max_pixels: int = DEFAULT_MAX_PIXELS
    ) -> None:
        self.root, self.options, self.max_pixels = root, options or ReadOptions(), max_pixels
        skipped: list[str] = []
        files = list_files(root, skipped)
        self.prelabels = sorted(file for file in files + skipped if _is_prelabel(root, file))
        ours = {*skipped, *self.prelabels, *(file for file in files if is_result(root / file))}
        self.own_outputs = sorted(ours.difference(self.prelabels))
        self.files = sorted(
            (set(files) - ours).union(self.prelabels if self.options.accept_prelabels else ())
        )
        self.images: list[str] = []
        self.embedded: dict[str, Path] = {}
        # Each image under every tail of its path, with and without its extension.
        self._by_tail: dict[str, list[str]] = defaultdict(list)
        self._by_place: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for image in self.ending(*IMAGE_SUFFIXES):
            self._index(image)

    def _index(self, image: str) -> None:
        self.images.append(image)
        for tail in _tails(folded(image)):
            self._by_tail[tail].append(image)
            self._by_tail[posixpath.splitext(tail)[0]].append(image)
        self._by_place[_place(image)].append(image)

    def ending(self, *suffixes: str) -> list[str]:
        """The files whose names end in one of these lower-case suffixes, in any case."""
        return [file for file in self.files if file.lower().endswith(suffixes)]

    def glimpse(self, file: str) -> bytes:
        """Both ends of a file: enough to tell its format without parsing it."""
        return parsing.glimpse(self.root / file)

    def showing(self, suffix: str, pattern: bytes) -> list[str]:
        """The files with this suffix whose `glimpse` matches a regular expression."""
        return [file for file in self.ending(suffix) if re.search(pattern, self.glimpse(file))]

    def images_within(self, folder: str | Path) -> list[str]:
        """The images that lie below `folder`, which is any path on this machine."""
        folder = Path(folder).expanduser().resolve()
        parents = set(map(posixpath.dirname, self.images))
        within = {parent for parent in parents if (self.root / parent).resolve().is_relative_to(folder)}
        return [image for image in self.images if posixpath.dirname(image) in within]

    def read_lines(self, file: str) -> list[tuple[int, str]]:
        """A text file's lines that are not blank, stripped, each after its number. May raise `Malformed`."""
        return parsing.read_lines(self.root / file, self.options.encoding)

    def read_json(self, file: str) -> Any:
        """The content of a JSON file. May raise `Malformed`."""
        return parsing.read_json(self.root / file, self.options.encoding)

    def add_image(self, name: str, content: bytes) -> None:
        """Let an image that a label file holds count as `name`. Its file goes into the user's cache."""
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "contreg_d2", "images")
        path = cache / hashlib.sha256(content).hexdigest()[:32] / posixpath.basename(name)
        try:
            if not path.is_file() or path.read_bytes() != content:
                path.parent.mkdir(parents=True, exist_ok=True)
                # Under a name of its own, since every rank of a run does this at once.
                with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as stream:
                    stream.write(content)
                os.replace(stream.name, path)
        except OSError as error:
            raise UserError(
                f"{cache}: cannot hold the image of {name}: {error.strerror}; "
                "set XDG_CACHE_HOME to another folder"
            ) from error
        self.embedded[name] = path
        self._index(name)

    def has_image_for(self, label: str) -> bool:
        """Whether any image has the stem of this label file."""
        return folded(stem(label)) in self._by_tail

    def image_for(self, label: str, stated: str = "") -> str:
        """The image of a label file that is named after it.

        The file's own name comes first, because the name stated inside goes stale when files are renamed.
        A missing image is a `Malformed`.
        """
        stated = stated.replace("\\", "/")
        split = split_of_folder(label, strict=True)
        candidates = self._by_place.get(_place(label))
        if not candidates:
            namesakes = self._by_tail.get(folded(stem(label))) or self._matching(stated)
            candidates = _not_in_another_split(namesakes, split)
        if not candidates:
            raise Malformed(f"its image ({posixpath.basename(stated) or stem(label) + '.*'}) is missing")
        return _closest(candidates, label, stated, split)

    def image_named(
        self, stated: str, source: str, split: str | None, likely: Container[str] = ()
    ) -> str | None:
        """The image that the file `source` calls `stated`, perhaps by its path on another machine, or None.

        Among namesakes, those in `likely` come first, then those in `split`.
        """
        stated = stated.replace("\\", "/")
        candidates = _not_in_another_split(self._matching(stated), split_of_folder(stated, strict=True))
        candidates = [image for image in candidates if image in likely] or candidates
        return _closest(candidates, source, stated, split) if candidates else None

    def _matching(self, stated: str) -> list[str]:
        # Label Studio writes addresses such as /data/local-files/?d=line%201/a.png.
        for spelling in (stated, unquote(stated).rpartition("?d=")[2].partition("?")[0]):
            for tail in _tails(folded(posixpath.normpath(spelling))):
                if tail in self._by_tail:
                    return self._by_tail[tail]
        return []


def _tails(path: str) -> Iterable[str]:
    """a/b/c, b/c, c"""
    parts = path.split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))


def _place(path: str) -> tuple[str, ...]:
    """The same for train/images/a.jpg, train/labels/a.txt and train/a.txt."""
    around = (name for name in folders(path) if name not in IMAGE_FOLDERS and name not in LABEL_FOLDERS)
    return (*around, folded(stem(path)))


def _not_in_another_split(images: list[str], split: str | None) -> list[str]:
    return [image for image in images if not split or split_of_folder(image, strict=True) in (None, split)]


def _closest(candidates: list[str], source: str, stated: str, split: str | None) -> str:
    if len(candidates) == 1:
        return candidates[0]
    beside = posixpath.normpath(posixpath.join(posixpath.dirname(source), stated))
    hints = {*folders(source), folded(stem(source))}

    def closeness(image: str) -> tuple[int, ...]:
        return (
            image == beside,
            split is not None and split_of_folder(image) == split,
            len(hints.intersection(folders(image))),
            posixpath.basename(image) == posixpath.basename(stated),
            stem(image) in (stem(source), posixpath.basename(stated)),
            not any(map(names_a_mask, folders(image))),
            not IMAGE_FOLDERS.isdisjoint(folders(image)),
        )

    first, second, *_ = sorted(candidates, key=closeness, reverse=True)
    if closeness(first) == closeness(second):
        raise Malformed(f"could mean either {first} or {second}; rename or remove one")
    return first


def _is_prelabel(root: Path, file: str) -> bool:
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
