"""What a station keeps in its output folder: every verdict in SQLite, and the images that it stopped."""

import json
import os
import re
import shutil
import sqlite3
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import date
from pathlib import Path
from typing import Any

from contreg_d2.errors import UserError
from contreg_d2.files import csv_table, replacing, require_version

FORMAT_VERSION = 1
RECORD, STOPPED = "record.sqlite", "stopped"
_APPLICATION = int.from_bytes(b"ctrg")
_SCHEMA = f"""
BEGIN;
CREATE TABLE models (id INTEGER PRIMARY KEY, model_sha256, rule, UNIQUE (model_sha256, rule));
CREATE TABLE parts (id INTEGER PRIMARY KEY, time, name, outcome, reason);
CREATE TABLE verdicts (
    id INTEGER PRIMARY KEY, time, part_id INTEGER REFERENCES parts, camera, file, verdict, outcome, reason,
    top_score, suspicion, brightness, page, defects, doubts, image_sha256,
    model_id INTEGER REFERENCES models, latency_ms
);
CREATE TABLE files (name BLOB PRIMARY KEY, stamp, sha256) WITHOUT ROWID;
CREATE TABLE counts (hour, outcome, parts, PRIMARY KEY (hour, outcome)) WITHOUT ROWID;
CREATE INDEX views ON verdicts (part_id);
CREATE INDEX by_model ON verdicts (model_id, camera);
CREATE INDEX stopped ON parts (id, name) WHERE outcome != 'pass';
CREATE INDEX waiting ON parts (id) WHERE outcome = 'waiting';
CREATE TRIGGER counted AFTER INSERT ON parts BEGIN
    INSERT INTO counts VALUES (substr(new.time, 1, 13), new.outcome, 1)
    ON CONFLICT (hour, outcome) DO UPDATE SET parts = parts + 1;
END;
CREATE TRIGGER recounted AFTER UPDATE ON parts BEGIN
    UPDATE counts SET parts = parts - 1 WHERE hour = substr(old.time, 1, 13) AND outcome = old.outcome;
    INSERT INTO counts VALUES (substr(new.time, 1, 13), new.outcome, 1)
    ON CONFLICT (hour, outcome) DO UPDATE SET parts = parts + 1;
END;
CREATE VIEW history AS SELECT
    verdicts.id, verdicts.time, name AS part, camera, file, verdict, verdicts.outcome,
    parts.outcome AS final_outcome, coalesce(nullif(verdicts.reason, ''), parts.reason) AS reason,
    top_score, suspicion, brightness, page, defects, doubts, image_sha256, model_sha256, rule, latency_ms
    FROM verdicts JOIN parts ON parts.id = part_id LEFT JOIN models ON models.id = model_id;
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_ROWS_AT_ONCE = 1000
_KEPT_NAME = re.compile(r"\d{10}-[0-9a-f]{12}(\.verdict)?\.[a-z]{3,4}")
_SUFFIXES = {b"\xff\xd8": "jpg", b"\x89P": "png", b"BM": "bmp", b"II": "tif", b"MM": "tif", b"RI": "webp"}
_SUFFIXES |= {b"GI": "gif"} | {b"P%c" % kind: "pnm" for kind in b"123456f"}
_DISK_RESERVE = 200_000_000  # bytes that pictures leave free for the record


class Record:
    """The record in a station's output `folder`. Any thread may read it, and one at a time write.

    Args:
        writing: whether to make it if need be, and to keep other stations out until `close`.
    """

    def __init__(self, folder: Path, writing: bool = False) -> None:
        self.path = folder / RECORD
        self._open: list[sqlite3.Connection] = []
        if not (writing or self.path.is_file()):
            raise UserError(f"{folder} is not a station's output folder: it has no {RECORD}")
        try:
            if writing:
                self._take(folder)
            [(application, version)] = self.rows("SELECT * FROM pragma_application_id, pragma_user_version")
            if application != _APPLICATION:
                raise UserError(f"{self.path}: not a station's record")
            require_version(version, FORMAT_VERSION, self.path)
            if writing:
                self._writer.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
        except BaseException as error:
            self.close()
            if isinstance(error, sqlite3.Error):
                raise UserError(f"{self.path}: {error}") from error
            raise

    def _take(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # SQLite's locks work on every system, and end with their process.
        self._open.append(sqlite3.connect(folder / ".contreg_station", timeout=0, check_same_thread=False))
        try:
            self._open[0].execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise UserError(f"{folder} is in use by another station") from None
            raise
        self._writer = sqlite3.connect(self.path, timeout=2, check_same_thread=False)
        self._open.append(self._writer)
        if not self._writer.execute("SELECT * FROM sqlite_master").fetchall():
            self._writer.executescript(_SCHEMA)
        self._identity = self.path.stat()

    def close(self) -> None:
        """Let another station have the folder."""
        while self._open:
            self._open.pop().close()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        # SQLite would go on writing to a file that was deleted.
        if not (self.path.exists() and os.path.samestat(self.path.stat(), self._identity)):
            raise OSError(f"{RECORD} was moved or deleted; restart the station")
        with self._writer:
            yield self._writer

    def probe(self) -> None:
        """Raise an error unless the record can be written."""
        with self._transaction() as database:
            database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def add_model(self, digest: str, rule: Mapping[str, Any]) -> int:
        """The number of a model with this rule."""
        values = digest, json.dumps(rule, ensure_ascii=False)
        with self._transaction() as database:
            database.execute("INSERT OR IGNORE INTO models VALUES (NULL, ?, ?)", values)
            query = "SELECT id FROM models WHERE model_sha256 = ? AND rule = ?"
            return database.execute(query, values).fetchone()[0]

    def add(
        self, verdict: Mapping[str, Any], part: Mapping[str, Any], file: tuple[str, str] | None
    ) -> tuple[int, int]:
        """Store a verdict, the state of its part and its watched file, all or none. Returns two ids.

        Args:
            verdict, part: values by column. A new part's id is None.
            file: its name and stamp.
        """
        with self._transaction() as database:
            [(part_id,)] = database.execute(
                "INSERT INTO parts VALUES (:id, :time, :name, :outcome, :reason) "
                "ON CONFLICT (id) DO UPDATE SET outcome = :outcome, reason = :reason RETURNING id",
                part,
            )
            row = {**verdict, "part_id": part_id}
            insert = f"INSERT INTO verdicts ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
            values = [json.dumps(cell) if isinstance(cell, list) else cell for cell in row.values()]
            number = database.execute(insert, values).lastrowid or 0
            if file:
                self._note(*file, verdict["image_sha256"])
        return number, part_id

    def end_waiting(self, reason: str, part_id: int | None = None) -> None:
        """Turn a part that waits for a view, or all of them, into an error."""
        with self._transaction() as database:
            database.execute(
                "UPDATE parts SET outcome = 'error', reason = ? "
                "WHERE outcome = 'waiting' AND id = coalesce(?, id)",
                (reason, part_id),
            )

    def note_file(self, name: str, stamp: str, digest: str) -> None:
        """Store a new stamp for a watched file whose content was judged already."""
        with self._transaction():
            self._note(name, stamp, digest)

    def _note(self, name: str, stamp: str, digest: str) -> None:
        self._writer.execute("REPLACE INTO files VALUES (?, ?, ?)", (os.fsencode(name), stamp, digest))

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """A connection of the caller's own, so that no reader holds up a verdict."""
        # Not as a URI, which cannot name a Windows share, so a missing file must be caught here.
        self.path.stat()
        with closing(sqlite3.connect(self.path)) as database:
            database.row_factory = sqlite3.Row
            yield database

    def rows(self, query: str, *values: object) -> list[sqlite3.Row]:
        """The result of a query."""
        with self.reading() as database:
            return database.execute(query, values).fetchall()

    def stopped(self, text: str, count: int) -> list[dict[str, Any]]:
        """The latest parts that did not pass and have `text` in their names, each with its views."""
        query = (
            "SELECT * FROM parts WHERE outcome != 'pass' AND instr(lower(name), lower(?)) ORDER BY id DESC"
        )
        views = (
            "SELECT id, camera, verdict, (SELECT json_group_array(DISTINCT json_extract(value, '$.name')) "
            "FROM json_each(iif(defects = '[]', doubts, defects))) AS names FROM verdicts WHERE part_id = ?"
        )
        with self.reading() as database:
            parts = [dict(row) for row in database.execute(f"{query} LIMIT ?", (text, count))]
            for part in parts:
                rows = database.execute(f"{views} LIMIT 20", (part["id"],))
                part["views"] = [{**row, "names": json.loads(row["names"])} for row in rows]
        return parts

    def _history(self, since: str) -> Iterator[list[sqlite3.Row]]:
        """In short reads, since an open one would keep SQLite's log from being emptied."""
        query, last = "SELECT * FROM history WHERE id > ? AND id <= ? AND time >= ? ORDER BY id LIMIT ?", 0
        [(end,)] = self.rows("SELECT max(id) FROM verdicts")
        while rows := self.rows(query, last, end, since, _ROWS_AT_ONCE):
            yield rows
            last = rows[-1]["id"]

    def csv(self, since: str = "") -> Iterator[bytes]:
        """All verdicts from the ISO date `since` on, as pieces of one table."""
        columns = [row["name"] for row in self.rows("PRAGMA table_info(history)")]
        yield (header := csv_table(columns, []))
        for rows in self._history(since):
            yield csv_table(columns, rows).removeprefix(header)

    def export_review(self, target: Path, since: str = "") -> tuple[int, int]:
        """Copy each image whose verdict was `review`. Returns how many are there, and how many are lost."""
        found = lost = 0
        for row in (row for rows in self._history(since) for row in rows if row["verdict"] == "review"):
            stem = kept_stem(self.path.parent, row["id"], row["image_sha256"])
            name = re.sub(r"[^\w-]+", "_", f"{row['part']} {row['camera']}".strip())[:50]
            try:
                source = next(filter(Path.exists, (stem.with_suffix(f".{s}") for s in _SUFFIXES.values())))
                copy = target / (f"{name}_{source.name}" if name else source.name)
                content = None if copy.exists() else source.read_bytes()
            except (StopIteration, FileNotFoundError):
                lost += 1
                continue
            if content is not None:
                with replacing(copy) as stream:
                    stream.write(content)
            found += 1
        return found, lost


def iso_day(text: str) -> str:
    """A day as the record's times start with it, or a `ValueError`."""
    return date.fromisoformat(text).isoformat()


def kept_stem(folder: Path, number: int, digest: str) -> Path:
    """The path, without a suffix, of the image of a verdict. With the digest, no other record's fits it."""
    return folder / STOPPED / f"{number:010}-{digest[:12]}"


class Gallery:
    """The stopped images and their pictures. The oldest go once all take more than `limit` bytes."""

    PICTURE = ".verdict.jpg"

    def __init__(self, folder: Path, limit: float) -> None:
        self._home, self._limit = folder / STOPPED, limit
        self._home.mkdir(exist_ok=True)
        own = sorted(filter(_KEPT_NAME.fullmatch, os.listdir(self._home)))
        self._files = deque((name, (self._home / name).stat().st_size) for name in own)
        self._bytes = sum(size for _, size in self._files)

    def keep(self, file: Path, stem: Path, suffix: str = "") -> None:
        """Move a file in. Without a `suffix`, it gets that of its format."""
        with file.open("rb") as stream:
            suffix = suffix or "." + _SUFFIXES.get(stream.read(2), "bin")
        self._home.mkdir(exist_ok=True)
        self._files.append((stem.name + suffix, file.stat().st_size))
        self._bytes += self._files[-1][1]
        file.replace(self._home / self._files[-1][0])
        self.trim()

    def trim(self) -> None:
        """Keep to the limit, and give way to the record on a disk that is nearly full."""
        room = min(self._limit, self._bytes + shutil.disk_usage(self._home.parent).free - _DISK_RESERVE)
        while self._files and self._bytes > room:
            name, size = self._files.popleft()
            self._bytes -= size
            (self._home / name).unlink(missing_ok=True)
