import os
import sqlite3
import sys
from contextlib import closing
from itertools import count

import pytest

from contreg_d2.errors import UserError
from contreg_d2.runtime import Inspector
from contreg_d2.runtime.station import watching
from tests.runtime.station.line import BAD, BUNDLE, GOOD, saved, until

_markers = count()


def passed_over(station, folder):
    """What is on record once two later files have been judged, one after the other."""
    for _ in range(2):
        name = f"marker{next(_markers)}.png"
        (folder / name).write_bytes(GOOD)
        until(lambda: (name, "pass") in station.files())  # noqa: B023
    return [pair for pair in station.files() if not pair[0].startswith("marker")]


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(watching, "PATIENCE", 10_000)


@pytest.mark.parametrize("events", [True, False], ids=["local", "a share without events"])
def test_each_file_is_judged_once_and_left_as_it_is(start, watched, events, monkeypatch):
    if not events:
        monkeypatch.setattr(watching.Watcher, "_listen", lambda self: None)
    (watched / "early.png").write_bytes(BAD)
    station = start("--watch", watched)
    (watched / "day 1/@eaDir").mkdir(parents=True)
    for name in ("day 1/부품.PNG", "day 1/@eaDir/small.png", "._a.png", "notes.txt", "a.png.tmp"):
        (watched / name).write_bytes(GOOD)
    assert station.get("/parts/day%201/%EB%B6%80%ED%92%88", wait=60)["outcome"] == "pass"
    station.rows(2)
    station.stop()
    (watched / "a.png.tmp").rename(watched / "a.png")
    os.utime(watched / "early.png", (0, 0))

    def state():
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in watched.rglob("*.*")}

    before, station = state(), start("--watch", watched)
    expected = [("a.png", "pass"), ("day 1/부품.PNG", "pass"), ("early.png", "fail")]
    assert sorted(passed_over(station, watched)) == expected
    assert before.items() <= state().items()


def test_an_overwritten_file_is_judged_again_and_its_old_pass_is_withdrawn_at_once(start, watched):
    station, path = start("--watch", watched), watched / "a.bmp"
    path.write_bytes(saved("BMP", GOOD))
    assert station.get("/parts/a", wait=60)["outcome"] == "pass"
    then = path.stat()
    path.write_bytes(saved("BMP", BAD))
    os.utime(path, ns=(then.st_atime_ns, then.st_mtime_ns))
    assert station.get("/parts/a")["outcome"] in ("error", "fail")
    assert station.files(2) == [("a.bmp", "pass"), ("a.bmp", "fail")]


def test_a_file_that_is_written_in_pieces_is_not_judged_early(start, watched, patient):
    scans, frames = saved("JPEG", GOOD, progressive=True, quality=95), saved("GIF", GOOD, BAD)
    whole = {"a.png": BAD, "b.jpg": scans, "c.gif": frames, "d.bmp": saved("BMP", BAD), "e.tif": b""}
    whole["e.tif"] = saved("TIFF", GOOD, BAD)
    cuts = {name: len(content) // 2 for name, content in whole.items()}
    cuts |= {"b.jpg": scans.rfind(b"\xff\xda"), "c.gif": frames.rfind(b"\0,\0\0\0\0") + 1}
    for name, content in whole.items():
        reserved = bytes(len(content) - cuts[name]) if name == "d.bmp" else b""
        (watched / name).write_bytes(content[: cuts[name]] + reserved)
    assert [Inspector(BUNDLE).judge(watched / name).passed for name in ("b.jpg", "c.gif")] == [True, True]
    station = start("--watch", watched)
    assert passed_over(station, watched) == []
    for name, content in whole.items():
        (watched / name).write_bytes(content)
    until(lambda: len(station.files()) == 7)
    assert dict(passed_over(station, watched)) == dict.fromkeys(whole, "fail") | {"b.jpg": "pass"}


@pytest.mark.skipif(sys.platform not in ("linux", "win32"), reason="the system does not tell of writers")
def test_a_file_that_is_still_open_is_not_judged_though_it_decodes(start, watched):
    with (watched / "a.pgm").open("wb", buffering=0) as stream:
        stream.write(saved("PPM", GOOD))
        station = start("--watch", watched, "--settle", 0.01)
        until(lambda: "a.pgm is not judged yet" in station.notices())
        assert passed_over(station, watched) == []
        stream.write(saved("PPM", BAD))
    assert station.files(3)[2:] == [("a.pgm", "fail")]


def test_a_file_that_cannot_be_judged_is_on_record_in_the_end(start, watched):
    (watched / "cut.png").write_bytes(GOOD[:-200])
    (watched / "large.png").write_bytes(GOOD + bytes(20_000))
    (watched / "link.png").symlink_to("nowhere")
    (watched / os.fsdecode(b"\xff.png")).write_bytes(BAD)
    station = start("--watch", watched, "--settle", 0.01, "--max-megabytes", 0.02)
    expected = {"cut.png": "unreadable", "large.png": "error", "link.png": "unreadable", "\ufffd.png": "fail"}
    assert dict(station.files(4)) == expected
    station.stop()
    assert len(passed_over(start("--watch", watched, "--settle", 0.01), watched)) == 4


def test_each_camera_has_a_folder(start, watched):
    files = {"top/a.png": GOOD, "side/a.bmp": saved("BMP", GOOD), "top/b.png": GOOD, "c.png": GOOD}
    for name, content in files.items():
        (watched / name).parent.mkdir(exist_ok=True)
        (watched / name).write_bytes(content)
    station = start("--watch", watched, "--camera", "top", "--camera", "side", "--settle", 0.01)
    station.rows(4)
    assert [station.get(f"/parts/{name}")["outcome"] for name in "abc"] == ["pass", "waiting", "error"]


def test_a_file_waits_until_its_verdict_can_be_recorded(start, watched):
    station = start("--watch", watched)
    with closing(sqlite3.connect(station.output / "record.sqlite")) as other:
        other.execute("BEGIN IMMEDIATE")
        (watched / "a.png").write_bytes(GOOD)
        until(lambda: "cannot be written" in station.notices())
        assert station.get("/parts/a")["outcome"] == "waiting"
    assert station.files(1) == [("a.png", "pass")]


def test_a_lost_folder_is_a_fault_until_it_is_back(start, watched):
    with pytest.raises(UserError, match="outside --watch"):
        start("--watch", watched, "--output", watched / "record")
    station = start("--watch", watched)
    watched.rmdir()
    until(lambda: station.call("/v2/health/ready")[0] == 503)
    watched.mkdir()
    (watched / "a.png").write_bytes(BAD)
    assert station.files(1) == [("a.png", "fail")]
    until(lambda: station.call("/v2/health/ready")[0] == 200)
