"""A command's files in a user's folder. It replaces only what it wrote itself, and all of that or none."""

import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from contreg_d2.errors import UserError
from contreg_d2.files import file_digest, read_json, require_version, write_json

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECORDS = ".contreg"  # holds a folder for each kind of output, with its record, its lock and its next files


@dataclass(frozen=True)
class Output:
    """The files of one `kind` in `folder`. A record of their digests tells them from the user's.

    A file that was edited since it was written is the user's.

    Attributes:
        patterns: globs for the names that may be written. `clear` refuses a file of the user's that
            matches one, before any work is done.
        movable: whether a file that is in the way, and is not known to be ours, may move to kept/.
    """

    folder: Path
    kind: str
    patterns: Sequence[str] = ()
    movable: Callable[[Path], bool] = lambda path: False

    @property
    def record(self) -> Path:
        """The file with the name and the digest of each file that was written."""
        return self.folder / RECORDS / self.kind / "files.json"

    def clear(self) -> None:
        """Remove the earlier output, so that it cannot be taken for that of a call that then fails."""
        to_keep = [name for name in self._matches() if self.movable(self.folder / name)]
        if to_keep or self.record.exists():
            with self._locked():
                self._swap(self._own(), to_keep, {})
        self._refuse(self._matches())

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield an empty folder, whose files take the place of the earlier output if the block succeeds."""
        with self._locked() as stage:
            yield stage
            files = sorted(path for path in stage.rglob("*") if path.is_file())
            new = {path.relative_to(stage).as_posix(): file_digest(path) for path in files}
            # Nothing is lost with a file that equals its successor, whoever wrote it.
            own = self._own() | self._unchanged(new.items())
            in_the_way = [name for name in new if name not in own and os.path.lexists(self.folder / name)]
            self._refuse([name for name in in_the_way if not self.movable(self.folder / name)])
            self._swap(own, in_the_way, new)

    @contextmanager
    def _locked(self) -> Iterator[Path]:
        home = self.record.parent
        with locked(home / "lock", f"another call is writing to {self.folder}"):
            shutil.rmtree(home / "work", ignore_errors=True)  # what a killed call left
            try:
                (home / "work/new").mkdir(parents=True)
                yield home / "work/new"
            finally:
                shutil.rmtree(home / "work", ignore_errors=True)

    def _swap(self, own: dict[str, str], to_keep: list[str], new: dict[str, str]) -> None:
        """Move all old files out before any new one comes in, so that the two never mix."""
        work = self.record.with_name("work")
        numbered = (self.folder / ("kept" if n == 1 else f"kept_{n}") for n in count(1))
        kept = next(folder for folder in numbered if not os.path.lexists(folder))
        to_keep = [name for name in to_keep if name not in own]
        moves = [(self.folder / name, work / "old" / name) for name in own]
        moves += [(self.folder / name, kept / name) for name in to_keep]
        moves += [(work / "new" / name, self.folder / name) for name in new]
        # Both old and new files are on record meanwhile, in case the process is killed.
        write_json(self.record, {"format_version": FORMAT_VERSION, "files": [*own.items(), *new.items()]})
        with ExitStack() as undo:
            for source, target in moves:
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(source, target)
                undo.callback(shutil.move, target, source)
            undo.pop_all()
        for folder in sorted({f for name in (*own, *to_keep) for f in Path(name).parents[:-1]}, reverse=True):
            with suppress(OSError):  # it is not empty
                (self.folder / folder).rmdir()
        if to_keep:
            logger.warning(f"Files that may hold changes of yours were moved to {kept}: {_some(to_keep)}.")

    def _own(self) -> dict[str, str]:
        """The files that are still as they were written, with their digests."""
        if not self.record.exists():
            return {}
        content = read_json(self.record)
        try:
            require_version(content["format_version"], FORMAT_VERSION, self.record)
            # The record is only text: it must not lead to a file elsewhere.
            inside = [(n, d) for n, d in content["files"] if not (Path(n).anchor or ".." in Path(n).parts)]
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(f"{self.record}: damaged: {error!r}") from error
        return self._unchanged(inside)

    def _unchanged(self, files: Iterable[tuple[str, str]]) -> dict[str, str]:
        return {
            name: digest for name, digest in files if digest and file_digest(self.folder / name) == digest
        }

    def _matches(self) -> list[str]:
        paths = {path for pattern in self.patterns for path in self.folder.glob(pattern)}
        return sorted(path.relative_to(self.folder).as_posix() for path in paths)

    def _refuse(self, taken: list[str]) -> None:
        if taken:
            raise UserError(
                f"writing to {self.folder} would overwrite your {_some(taken)}, which this command did not "
                "write or which changed since: move or delete that, or choose another output"
            )


@contextmanager
def writing_file(path: Path, movable: bool = False) -> Iterator[Path]:
    """`Output.writing` for one file. Yields the path to write it to."""
    with Output(path.parent, path.name, movable=lambda _: movable).writing() as stage:
        yield stage / path.name


def locked(path: Path, refusal: str) -> AbstractContextManager[object]:
    """Hold the lock file `path`, or raise `refusal` at once if another process does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(path).acquire(blocking=False)
    except Timeout:
        raise UserError(refusal) from None


def _some(names: Sequence[str]) -> str:
    shown = sorted(names, key=lambda name: name.count("/"))[:5]
    return ", ".join(shown) + f" and {len(names) - 5} more" * (len(names) > 5)
