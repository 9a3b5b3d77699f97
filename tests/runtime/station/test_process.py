"""A bundle's serve.py as a process of its own: the benchmark's trials, made small."""

import subprocess
import sys

import pytest

from benchmarks import station as trials
from contreg_d2.inference.bundle import write_bundle
from tests.runtime.station.line import BAD, BUNDLE, GOOD, IMAGES, Client, until

SOUND = {"missing": 0, "twice": 0, "wrong": 0}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    write_bundle(BUNDLE / "model.onnx", folder := tmp_path_factory.mktemp("line"))
    return folder


@pytest.fixture
def line(exported, tmp_path):
    return trials.Line(exported, IMAGES, tmp_path, ("--settle", "0.05"))


def test_eight_clients_get_the_verdicts_of_predict(line):
    assert trials.http(line, 80).items() >= SOUND.items()
    assert line.audit([80])["missing"] == 1
    line.images.reverse()
    assert line.audit([])["wrong"] == 80


def test_kills_lose_no_answer_and_no_file(line):
    figures = trials.kills(line, 2)
    assert figures.items() >= (SOUND | {"answers lost": 0, "record": "ok"}).items()
    assert figures["answers"] >= 2 and figures["files"] >= 2


@pytest.mark.skipif(sys.platform != "linux", reason="limits the files of another process")
def test_a_full_disk_gives_no_pass_and_the_station_recovers(line, tmp_path):
    import resource

    with line.running() as (process, port):
        station, usual = Client(port, line.output), resource.getrlimit(resource.RLIMIT_FSIZE)
        for room in (100, len(GOOD) + 1):  # none for the image, then none for the record
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (room, usual[1]))
            status, answer = station.call("/judge", GOOD)
            assert (status, answer["outcome"], station.call("/v2/health/ready")[0]) == (507, "error", 503)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, usual)
        until(lambda: station.call("/v2/health/ready")[0] == 200)
        assert [station.judge(image)["outcome"] for image in (GOOD, BAD)] == ["pass", "fail"]
        process.terminate()
        assert process.wait() == 0
    assert len(list(line.output.glob("stopped/*"))) == 2
    command = [sys.executable, "-E", line.bundle / "records.py", line.output, "--csv", tmp_path / "a.csv"]
    subprocess.run(command, check=True)
    assert len((tmp_path / "a.csv").read_bytes().splitlines()) == 3
