"""A user's folders: which of their files are images to read, and which are results of `predict`."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path, PurePosixPath
from typing import BinaryIO
from urllib.parse import quote, unquote

from contreg_d2.errors import UserError
from contreg_d2.files import PARTIAL, file_digest, replacing

from .imaging.images import ANY_IMAGE_SUFFIXES
from .upgrade import upgrade_manifest

logger = logging.getLogger(__name__)

MAX_FOLDER_DEPTH = 32
MANIFEST = ".contreg_output"  # in an output folder: each file that `predict` wrote there, and its digest
VERDICTS, PREDICTIONS, TO_LABEL = "verdicts.csv", "predictions.json", "to_label.csv"
PICTURES, LABELS = "pictures", "model_labelled"
VERDICT_COLUMNS = ["image", "verdict", "defects", "top_score", "classes", "error"]
_LOCK = ".contreg_lock"
_NEVER_IMAGES = ("._", ".contreg", ".ds_store", "thumbs.db", "desktop.ini")  # how their names start
_JUNK = {"__macosx", "$recycle.bin", "system volume information", "@eadir", ".thumbnails", ".trashes"}
_JUNK |= {".git", ".venv", ".ipynb_checkpoints"}
_MARKS_OF_A_TRAINING = {"config.yaml", "metrics.json"}
_MARKS_OF_OUR_RUN = {*_MARKS_OF_A_TRAINING, "splits.json", "log.txt"}


def list_files(root: Path, skipped: list[str] | None = None, *, everything: bool = False) -> list[str]:
    """Sorted POSIX paths, relative to `root`, of the files below it. Links are followed.

    What systems and tools leave in a folder is left out, and a warning names any of it that holds images.

    Args:
        root: the folder.
        skipped: receives the paths of the files that `predict` wrote, which are left out too.
        everything: whether to list hidden files and the folders of training runs.
    """
    names: list[str] = []
    ours: set[str] = set()
    unseen: list[str] = []

    def visit(folder: str, prefix: str, ancestors: tuple[str, ...]) -> None:
        real = os.path.realpath(folder)
        if real in ancestors:
            return
        if len(ancestors) > MAX_FOLDER_DEPTH:
            raise UserError(f"{folder}: folders are nested more than {MAX_FOLDER_DEPTH} deep")
        try:
            with os.scandir(folder) as scan:
                children = [child for child in scan if not child.name.lower().startswith(_NEVER_IMAGES)]
        except OSError as error:
            raise UserError(f"{folder}: cannot be listed: {error.strerror}") from error
        marks = {child.name for child in children}
        if ancestors and not everything and marks >= _MARKS_OF_A_TRAINING:
            if not _holds_images(folder):
                return
            if marks >= _MARKS_OF_OUR_RUN:  # the other two alone may be a camera's
                unseen.append(prefix)
                return
        ours.update(prefix + name for name in _written_by_predict(Path(folder)))
        for child in children:
            if child.name.lower() in _JUNK or (child.name.startswith(".") and not everything):
                unseen.extend([prefix + child.name] * _holds_images(child.path))
            # A link that leads nowhere, or to itself, is listed: it is to be reported, not to go missing.
            elif not os.path.exists(child.path) or child.is_file():
                names.append(prefix + child.name)
            elif child.is_dir():
                visit(child.path, f"{prefix}{child.name}/", (*ancestors, real))

    visit(str(root), "", ())
    if unseen:
        listed = ", ".join(sorted(unseen)[:10]) + (f" and {len(unseen) - 10} more" if unseen[10:] else "")
        logger.warning(f"{root}: images are left out as hidden, or as a tool's or a run's: {listed}")
    if skipped is not None:
        skipped += sorted(ours.intersection(names))
    return sorted(set(names) - ours)


def list_inputs(source: Path) -> dict[str, Path]:
    """The images in the file or folder `source`, by their names in the results.

    What an earlier prediction wrote is left out, and the log counts other files. An image of a kind that
    cannot be decoded is listed, so that its part does not go missing.
    """
    if source.is_file() or (source.is_symlink() and not os.path.exists(source)):
        return {source.name: source}
    if not source.is_dir():
        raise UserError(f"{source}: no such file or folder")
    names = list_files(source, everything=True)
    inputs = {name: source / name for name in names if name.lower().endswith(ANY_IMAGE_SUFFIXES)}
    if others := Counter(PurePosixPath(name).suffix.lower() for name in names if name not in inputs):
        kinds = ", ".join(
            f"{files} {suffix or 'without an extension'}" for suffix, files in others.most_common()
        )
        logger.warning(f"Files that are not named as images, and so not judged: {kinds}.")
    if not inputs:
        raise UserError(f"{source}: holds no images")
    return inputs


def is_input(name: str) -> bool:
    """Whether `list_inputs` would take a file at this relative POSIX path, going by the path alone."""
    parts = name.lower().split("/")
    left_out = any(part in _JUNK or part.startswith(_NEVER_IMAGES) for part in parts)
    return parts[-1].endswith(ANY_IMAGE_SUFFIXES) and not left_out


def _holds_images(path: str) -> bool:
    def is_image(name: str) -> bool:
        return name.lower().endswith(ANY_IMAGE_SUFFIXES) and not name.startswith(_NEVER_IMAGES)

    return is_image(path) or any(is_image(name) for _, _, files in os.walk(path) for name in files)


def _written_by_predict(folder: Path) -> dict[str, str]:
    """The digests, by relative POSIX path, of the files that are as `predict` wrote them into `folder`.

    Its labels count even once they are corrected.
    """
    manifest = folder / MANIFEST
    text = manifest.read_text("ascii", "replace") if os.path.isfile(manifest) else ""
    lines = (line.partition(" ") for line in text.splitlines())
    digests = {unquote(name, errors="surrogateescape"): digest for name, _, digest in lines}
    return {
        name: digest
        for name, digest in upgrade_manifest(digests, manifest).items()
        if os.path.isfile(folder / name)
        and (name.startswith(f"{LABELS}/") or file_digest(folder / name) == digest)
    }


def _manifest_line(name: str, digest: str) -> bytes:
    return f"{quote(name, errors='surrogateescape')} {digest}\n".encode()


def is_verdict_table(path: Path) -> bool:
    """Whether a file starts with the columns of `predict`'s verdicts."""
    if not os.path.isfile(path):
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        return stream.readline().startswith(",".join(VERDICT_COLUMNS))


class OutputFolder:
    """The folder of one call's results, in which only unchanged results of a call are ever removed."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def cleared(self, inputs: Iterable[Path]) -> Iterator[None]:
        """Keep other calls out, and remove earlier results, so that none can be taken for this call's.

        Labels stay, since someone may have corrected them. `inputs` are the files or folders to be judged.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / _LOCK).open("ab") as stream:
            try:
                _lock(stream.fileno())
            except (BlockingIOError, PermissionError):
                raise UserError(f"{self.path} is in use by another prediction") from None
            except OSError as error:
                logger.warning(f"{self.path} cannot be locked against other calls: {error.strerror}")
            self._clear(inputs)
            yield

    def _clear(self, inputs: Iterable[Path]) -> None:
        earlier, verdicts = _written_by_predict(self.path), self.path / VERDICTS
        if VERDICTS not in earlier and is_verdict_table(verdicts):
            # It is someone's work now, but a program would go on reading its passes.
            kept = self.path / self._free_name("earlier_verdicts", ".csv")
            logger.warning(f"{verdicts} may have been edited, and is kept as {verdicts.rename(kept).name}.")
        for name in {VERDICTS, PREDICTIONS, TO_LABEL}.intersection(earlier):
            (self.path / name).unlink()
        # The manifest is only text: it must not lead to a file elsewhere.
        gallery = (self.path / PICTURES).resolve()
        pictures = {(self.path / name).resolve() for name in earlier if name.endswith(".jpg")}
        pictures = {picture for picture in pictures if gallery in picture.parents}
        folders = {folder for picture in pictures for folder in picture.parents if gallery in folder.parents}
        folders.update([gallery] * bool(pictures))
        for source in inputs if pictures else ():
            if (real := Path(os.path.realpath(source))) in pictures or real in folders:
                raise UserError(f"{source} is a result that this call would replace; choose another --output")
        for file in (*pictures, *self.path.glob(PARTIAL.format(f"*-{PREDICTIONS}"))):
            file.unlink()
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # it holds files of the user's
                folder.rmdir()
        with replacing(self.path / MANIFEST) as stream:
            labels = (name for name in earlier if name.startswith(f"{LABELS}/"))
            stream.writelines(_manifest_line(name, earlier[name]) for name in labels)

    def require_free(self, name: str) -> None:
        """Refuse a relative POSIX name that a file has."""
        if os.path.lexists(path := self.path / name):
            raise UserError(
                f"{path} is not from an earlier prediction, or was changed; choose another --output"
            )

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        """Yield the stream of a new file. It is on record before it appears, in case the call is killed."""
        self.require_free(name)
        with replacing(self.path / name) as stream:
            yield stream
            stream.flush()
            self.require_free(name)  # it may have been taken since
            with (self.path / MANIFEST).open("ab") as manifest:
                manifest.write(_manifest_line(name, file_digest(Path(stream.name))))

    def write(self, name: str, content: bytes) -> None:
        """Write a new file."""
        with self.writing(name) as stream:
            stream.write(content)

    def picture_name(self, image: str) -> str:
        """pictures/IMAGE.jpg, or a numbered name if that is taken."""
        return self._free_name(f"{PICTURES}/{image}", ".jpg")

    def _free_name(self, stem: str, suffix: str) -> str:
        names = (f"{stem}{suffix}" if number == 1 else f"{stem}.{number}{suffix}" for number in count(1))
        return next(name for name in names if not os.path.lexists(self.path / name))


def _lock(descriptor: int) -> None:
    """The system frees this lock when the file is closed, however its process ends."""
    if sys.platform == "win32":
        import msvcrt

        os.lseek(descriptor, 0, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
