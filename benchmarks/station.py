"""A bundle's station under load, killed at random, and fed slowly. Verdicts are checked against predict's.

The images are files of IMAGES, each made unique by bytes after its end. So they must be PNG, JPEG or BMP.

example:
  python -m benchmarks.station tests/released/2ae794a/bundle tests/released/2ae794a/data/images --only http
"""

import argparse
import csv
import hashlib
import json
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any

import numpy as np
import psutil

from contreg_d2.runtime import Inspector
from contreg_d2.runtime.folders import list_inputs
from contreg_d2.runtime.station.record import Record

Figures = dict[str, Any]
CLIENTS = 8


class Line:
    """A bundle, its images with the verdicts of its predict.py, and folders for a station in `scratch`."""

    def __init__(self, bundle: Path, images: Path, scratch: Path, flags: tuple[str, ...] = ()) -> None:
        self.bundle, self.flags = bundle, flags
        self.watched, self.output = scratch / "incoming", scratch / "station"
        self.watched.mkdir()
        flags = ("--input", str(images), "--output", str(scratch / "found"), "--pictures", "none")
        subprocess.run(
            [sys.executable, "-E", bundle / "predict.py", *flags], capture_output=True, check=False
        )
        with (scratch / "found/verdicts.csv").open(encoding="utf-8-sig", newline="") as stream:
            verdicts = {row["image"]: row["verdict"] for row in csv.DictReader(stream)}
        self.images = [
            (path, path.read_bytes(), verdicts[name]) for name, path in list_inputs(images).items()
        ]

    def image(self, number: int) -> tuple[str, bytes, str]:
        """The name, the content and the right verdict of a numbered image."""
        path, content, verdict = self.images[number % len(self.images)]
        return f"{number}{path.suffix}", content + b"%08d" % number, verdict

    @contextmanager
    def running(self, at_once: bool = False) -> Iterator[tuple[psutil.Popen, int]]:
        """The station's process and its port. `at_once` gives 0 in place of waiting for that."""
        flags = [
            "--output",
            self.output,
            "--watch",
            self.watched,
            "--port",
            "0",
            "--timeout",
            "60",
            *self.flags,
        ]
        command = [sys.executable, "-E", self.bundle / "serve.py", *flags]
        with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            try:
                yield process, 0 if at_once else int(process.stdout.readline().rpartition(b":")[2])
            finally:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def drop(self, number: int) -> None:
        """Write an image into the watched folder."""
        name, content, _ = self.image(number)
        (self.watched / name).write_bytes(content)

    def post(self, connection: HTTPConnection, number: int) -> tuple[dict[str, Any], float]:
        """The answer to an image, and the milliseconds that it took."""
        content, started = self.image(number)[1], time.perf_counter()
        connection.request("POST", f"/judge?part={number}", content)
        answer = connection.getresponse().read()
        return json.loads(answer), 1000 * (time.perf_counter() - started)

    def wait_for(self, files: int) -> None:
        """Wait until so many files are on record, or until none has been added for a minute."""
        record, judged, since = Record(self.output), 0, time.monotonic()
        while judged < files and time.monotonic() < since + 60:
            time.sleep(0.05)
            [(now,)] = record.rows("SELECT count(*) FROM files")
            judged, since = now, time.monotonic() if now > judged else since

    def audit(self, numbers: list[int]) -> Figures:
        """How many of these images are missing from the record, and how many rows are double or wrong."""
        rows = Record(self.output).rows("SELECT part, outcome, image_sha256 FROM history")
        times, wrong = Counter(int(row["part"]) for row in rows), 0
        for part, outcome, digest in rows:
            _, content, verdict = self.image(int(part))
            wrong += (outcome, digest) != (verdict, hashlib.sha256(content).hexdigest())
        missing, twice = len(set(numbers) - set(times)), sum(own > 1 for own in times.values())
        return {"images": len(numbers), "missing": missing, "twice": twice, "wrong": wrong}


def _connection(port: int) -> closing[HTTPConnection]:
    return closing(HTTPConnection("127.0.0.1", port, timeout=90))


def _latency(milliseconds: Any) -> Figures:
    return dict(zip(("median ms", "99th percentile ms"), np.percentile(milliseconds, (50, 99)), strict=True))


def added(line: Line, images: int) -> Figures:
    """A request's time less that of `Inspector.judge` on the same file. They take turns, 30 ms apart."""
    inspector, pairs = Inspector(line.bundle), []
    with line.running() as (process, port), _connection(port) as connection:
        line.post(connection, images)
        spent = -sum(process.cpu_times()[:2])
        for number in range(images):
            path = line.images[number % len(line.images)][0]
            time.sleep(0.03)
            started, spent = time.perf_counter(), spent + time.process_time()
            inspector.judge(path)
            alone, spent = 1000 * (time.perf_counter() - started), spent - time.process_time()
            time.sleep(0.03)
            pairs.append((alone, line.post(connection, number)[1]))
        spent += sum(process.cpu_times()[:2])
    bare, served = np.transpose(pairs)
    figures = {"judge ms": np.median(bare), "request ms": np.median(served)}
    figures |= {"added ms": np.median(served - bare), "added CPU ms, with pictures": 1000 * spent / images}
    return figures | line.audit([*range(images)])


def _soak(line: Line, images: int, send: Callable[[int, range], Any]) -> tuple[Figures, list[Any]]:
    """Call `send` with the port and each tenth of the images, and measure memory after each."""
    memory, results = [], []
    with line.running() as (process, port):
        started = time.perf_counter()
        for tenth in range(10):
            results.append(send(port, range(images * tenth // 10, images * (tenth + 1) // 10)))
            memory.append(round(process.memory_info().rss / 1e6))
        pace = images / (time.perf_counter() - started)
        cost = 1000 * sum(process.cpu_times()[:2]) / images
    figures = {"a second": pace, "CPU ms each": cost, "MB after each tenth": memory}
    return line.audit([*range(images)]) | figures, results


def http(line: Line, images: int) -> Figures:
    """Eight clients, each of which sends its next image as soon as it has an answer."""

    def client(port: int, numbers: range) -> list[float]:
        with _connection(port) as connection:
            answers = [line.post(connection, number) for number in numbers]
        if [answer["outcome"] for answer, _ in answers] != [line.image(number)[2] for number in numbers]:
            sys.exit("An answer is not predict's verdict.")
        return [milliseconds for _, milliseconds in answers]

    def send(port: int, numbers: range) -> np.ndarray:
        with ThreadPoolExecutor(CLIENTS) as pool:
            return np.concatenate(
                [*pool.map(lambda own: client(port, numbers[own::CLIENTS]), range(CLIENTS))]
            )

    figures, times = _soak(line, images, send)
    return figures | _latency(np.concatenate(times))


def folder(line: Line, images: int, rate: float) -> Figures:
    """Files that come at `rate` a second. Latency runs from a file's last write to its record."""
    written = {}

    def send(port: int, numbers: range) -> None:
        started = time.monotonic()
        for number in numbers:
            time.sleep(max(0, started + (number - numbers.start) / rate - time.monotonic()))
            line.drop(number)
            written[str(number)] = time.time()
        line.wait_for(numbers.stop)

    figures, _ = _soak(line, images, send)
    rows = Record(line.output).rows("SELECT part, (julianday(time) - 2440587.5) * 86400 FROM history")
    return figures | _latency([1000 * (recorded - written[part]) for part, recorded in rows])


def kills(line: Line, times: int) -> Figures:
    """Kill it under load. Files come while it is down too. Every fifth kill falls in its start."""
    numbers, chance, done = count(), random.Random(0), Event()
    dropped: list[int] = []
    answered: dict[int, str] = {}

    def camera() -> None:
        while not done.wait(0.05):
            dropped.append(next(numbers))
            line.drop(dropped[-1])

    def client(port: int) -> None:
        with suppress(OSError, HTTPException), _connection(port) as connection:
            for number in numbers:
                answer, _ = line.post(connection, number)
                answered[answer["id"]] = answer["part"]

    with ThreadPoolExecutor(3) as pool:
        tasks, start_up = [pool.submit(camera)], 0.0
        try:
            for kill in range(times):
                early, started, before = kill % 5 == 4, time.monotonic(), len(answered)
                with line.running(early) as (_, port):
                    if early:
                        time.sleep(chance.uniform(0.5, 1) * start_up)
                        continue
                    start_up = time.monotonic() - started
                    tasks += [pool.submit(client, port) for _ in range(2)]
                    while len(answered) == before and not tasks[-1].done():
                        time.sleep(0.01)
                    time.sleep(chance.uniform(0, 1.5))
        finally:
            done.set()
    for task in tasks:
        task.result()
    with line.running():
        line.wait_for(len(dropped))
    record = Record(line.output)
    recorded = dict(map(tuple, record.rows("SELECT id, part FROM history")))
    lost = sum(recorded.get(number) != part for number, part in answered.items())
    figures = {"kills": times, "files": len(dropped), "answers": len(answered), "answers lost": lost}
    intact = record.rows("PRAGMA integrity_check")[0][0]
    return figures | line.audit([*dropped, *map(int, answered.values())]) | {"record": intact}


def slow(line: Line, pause: float) -> Figures:
    """Files that come in four pieces, `pause` seconds apart. Each of three ways of copying gets four."""

    def copy(number: int) -> None:
        name, content, _ = line.image(number)
        path, step = line.watched / name, len(content) // 4 + 1
        kept_open, reserved = number % 3 < 2, number % 3 == 1
        with path.open("wb", buffering=0) as stream:
            stream.truncate(len(content) * reserved)
            if not kept_open:
                stream.close()
            for start in range(0, len(content), step):
                time.sleep(pause)
                if kept_open:
                    stream.write(content[start : start + step])
                else:
                    with path.open("ab") as again:
                        again.write(content[start : start + step])

    with line.running(), ThreadPoolExecutor(12) as pool:
        [*pool.map(copy, range(12))]
        line.wait_for(12)
    return line.audit([*range(12)])  # one that was judged early has the wrong digest


def main() -> None:
    """Print the figures of each trial."""
    trials: dict[str, Callable[[Line], Figures]] = {
        "added": lambda line: added(line, args.images or 300),
        "http": lambda line: http(line, args.images or 20_000),
        "folder": lambda line: folder(line, args.images or 20_000, args.rate),
        "kills": lambda line: kills(line, 20),
        "slow": lambda line: slow(line, 3),
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="a bundle, which is exported anew, or an .onnx file")
    parser.add_argument("source", type=Path, metavar="IMAGES", help="a folder of images for it")
    parser.add_argument("--only", nargs="+", choices=trials, default=[*trials])
    parser.add_argument("--images", type=int, help="how many to send (default 20,000, and 300 for added)")
    parser.add_argument("--rate", type=float, default=80, help="files a second (default 80)")
    args = parser.parse_args()

    from contreg_d2.inference.bundle import write_bundle
    from contreg_d2.runtime.inspector import graph_file

    for name in args.only:
        with TemporaryDirectory() as scratch:
            write_bundle(graph_file(args.model), bundle := Path(scratch, "line"))
            figures = trials[name](Line(bundle, args.source, Path(scratch)))
        shown = (
            f"{key} {value:.1f}" if isinstance(value, float) else f"{key} {value}"
            for key, value in figures.items()
        )
        print(f"{name}: {', '.join(shown)}", flush=True)


if __name__ == "__main__":
    main()
