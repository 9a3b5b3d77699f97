"""The hot folder: each image in it is judged once, when it is whole. Nothing in it is ever changed."""

import hashlib
import logging
import os
import re
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import watchfiles

from contreg_d2.errors import UserError
from contreg_d2.files import printable
from contreg_d2.runtime.folders import is_input, list_files

from .judging import Job, Station
from .models import stamp

logger = logging.getLogger(__name__)

PATIENCE = 20  # times `settle`: for so long a file that looks unfinished may stand still
_LISTING_SHARE = 0.05  # of the time, at most, goes into listing the folder
_KNOWN = "SELECT stamp, sha256 FROM files WHERE name = ?"


@dataclass
class _Pending:
    """A file that has had this `stamp` from `since` on. If `doubted`, it did not look whole then."""

    stamp: str
    since: float = field(default_factory=time.monotonic)
    noticed: float = field(default_factory=time.monotonic)
    doubted: bool = False


class Watcher:
    """Feeds the images below `folder` to a station until that is closed.

    Change events only make it quick. Listing the folder finds the files of a share that sends none, and
    those that came while the station was down.
    """

    def __init__(self, station: Station, folder: Path) -> None:
        self._station, self._folder = station, folder.resolve()
        self._pending: dict[str, _Pending] = {}
        station.repeat("events", self._listen, 5)
        station.repeat("listing", self._list, 1)
        station.repeat("files", self._work, 0.02)

    def _listen(self) -> None:
        with suppress(OSError, RuntimeError):  # such as the system's limit on watches
            for changes in watchfiles.watch(
                self._folder, watch_filter=None, debounce=50, step=20, stop_event=self._station.stopping
            ):
                for path in {Path(path) for _, path in changes}:
                    with suppress(ValueError):
                        name = path.relative_to(self._folder).as_posix()
                        if is_input(name) and path.is_file():
                            self._pending.setdefault(name, _Pending(stamp(path)))

    def _list(self) -> float:
        started = time.monotonic()
        names = list_files(self._folder, everything=True)
        with self._station.record.reading() as database:
            for name in names:
                if name not in self._pending and is_input(name):
                    now = stamp(self._folder / name)
                    known = database.execute(_KNOWN, (os.fsencode(name),)).fetchall()
                    if now and not (known and known[0]["stamp"] == now):
                        self._pending.setdefault(name, _Pending(now))
        return max(1, (time.monotonic() - started) / _LISTING_SHARE)

    def _work(self) -> None:
        station, stalled = self._station, []
        settle = station.settings.settle
        # By the time of writing, so that the views of a part stay together in a backlog.
        for name, entry in sorted(self._pending.copy().items(), key=lambda pair: _written(pair[1].stamp)):
            if station.stopping.is_set():
                return
            now = stamp(self._folder / name)
            if now != entry.stamp:
                entry.stamp, entry.since, entry.doubted = now, time.monotonic(), False
            still = time.monotonic() - entry.since
            if not now:
                logger.warning(printable(f"{name} was moved or deleted while it waited to be judged."))
                del self._pending[name]
            elif still >= settle * (PATIENCE if entry.doubted else 1) and self._take(name, entry):
                del self._pending[name]
            elif time.monotonic() - entry.noticed > 2 * PATIENCE * settle:
                stalled.append(name)
        message = stalled and f"{stalled[0]} is not judged yet: it is still being written."
        station.report(station.warnings, "stalled", message or "")

    def _take(self, name: str, entry: _Pending) -> bool:
        """Judge a file that has come to rest, unless it seems unfinished. Returns whether it is done with."""
        station, path = self._station, self._folder / name
        camera, _, part = name.partition("/") if any(station.cameras) else ("", "", name)
        camera, part = (camera, part) if camera in station.cameras and part else ("", name)
        job = Job(station.scratch(), printable(os.path.splitext(part)[0]), camera)
        job.file, job.arrived = (path, name, entry.stamp), entry.since
        try:
            content, refusal = self._read(path, camera)
        except BlockingIOError:
            return False
        except OSError as error:
            content, refusal = b"", (error.strerror or str(error), "unreadable")
        if stamp(path) != entry.stamp:
            return False
        job.digest = "" if refusal else hashlib.sha256(content).hexdigest()
        known = station.record.rows(_KNOWN, os.fsencode(name))
        if known and known[0]["sha256"] == job.digest and (job.digest or known[0]["stamp"] == entry.stamp):
            station.note_file(name, entry.stamp, job.digest)
            return True
        last_try, entry.doubted = entry.doubted, True
        if not last_try and (refusal or _lacks_its_end(content)):
            return False
        try:
            if refusal:
                return bool(station.refuse(job, *refusal))
            with station.storing():
                job.image.write_bytes(content)
            return bool(station.submit(job, provisional=not last_try).result())
        except UserError:
            entry.doubted = last_try  # it was not the file's fault
            raise
        finally:
            job.image.unlink(missing_ok=True)

    def _read(self, path: Path, camera: str) -> tuple[bytes, tuple[str, str] | None]:
        """A file's content, or else a reason and a verdict."""
        station = self._station
        if camera not in station.cameras:
            return b"", (f"it is not in a camera's folder: {', '.join(station.cameras)}", "error")
        if _has_writer(path):
            raise BlockingIOError
        if path.stat().st_size > station.settings.max_megabytes * 1e6:
            return b"", (f"it is over the limit of {station.settings.max_megabytes:g} MB", "error")
        return path.read_bytes(), None


def _written(then: str) -> int:
    return int(then.split()[1]) if then else 0


def _lacks_its_end(content: bytes) -> bool:
    """A progressive JPEG decodes without its last scans, and a GIF without its last frames."""
    if content.startswith(b"\xff\xd8"):
        return content.rfind(b"\xff\xd9") <= content.rfind(b"\xff\xda")
    return content.startswith(b"GIF8") and not content.endswith(b"\0;")


def _has_writer(path: Path) -> bool:
    """Whether a program has the file open for writing, as far as the system tells.

    Nothing else shows that a file is half overwritten, or that more pages are to come.
    """
    if sys.platform == "win32":
        import _winapi

        try:  # sharing it with readers only
            handle = _winapi.CreateFile(str(path), _winapi.GENERIC_READ, 1, 0, _winapi.OPEN_EXISTING, 0, 0)
        except OSError as error:
            return error.winerror == 32
        _winapi.CloseHandle(handle)
    else:
        import fcntl

        if sys.platform == "linux" and not _is_share(path.stat().st_dev):
            with path.open("rb") as stream:  # closing it ends the lease
                try:
                    # A writer that comes during the lease raises a signal, and the default one is fatal.
                    fcntl.fcntl(stream, fcntl.F_SETSIG, signal.SIGURG)
                    fcntl.fcntl(stream, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                except PermissionError:
                    _warn_of_no_leases()
                except OSError as error:
                    return isinstance(error, BlockingIOError)
    return False


@cache
def _warn_of_no_leases() -> None:
    logger.warning(
        "Another user owns the watched files, so it is not known whether they are still open. "
        "Give the station CAP_LEASE, or set --settle above the camera's longest pause within a file."
    )


@cache
def _is_share(device: int) -> bool:
    """NFS and SMB may refuse a lease on a file that nobody writes."""
    mounts = Path("/proc/self/mountinfo").read_bytes()
    return bool(re.search(rb" %d:%d .* - (nfs|cifs|smb)" % (os.major(device), os.minor(device)), mounts))
