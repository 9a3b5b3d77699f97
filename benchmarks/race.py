"""Times contestants in turns, each in a process of its own, so that a machine's drift meets all alike."""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection

import numpy as np
import torch

from contreg_d2.errors import UserError

WARM_UP_LAPS = 1
_SETTLING_SECONDS = 0.25  # OpenMP threads spin for 0.2 s after their last work


class Stopwatch:
    """A contestant calls `start` and `stop` around each lap, for as long as it lives."""

    def __init__(self, parent: Connection) -> None:
        self._parent = parent
        self.waited = 0.0  # for data, in this lap; the contestant adds to it

    def start(self) -> None:
        """Wait for this contestant's turn."""
        _wait_for_the_gpu()
        self._parent.send("ready")
        if self._parent.recv() != "go":
            sys.exit()
        self.waited, self._started = 0.0, time.perf_counter()

    def stop(self) -> None:
        """Report the lap, once the device has done its work."""
        _wait_for_the_gpu()
        self._parent.send((time.perf_counter() - self._started, self.waited, _peak_bytes()))


Contestant = Callable[[Stopwatch], None]


@dataclass(frozen=True)
class Laps:
    """For each lap of a contestant: its time, the part spent waiting for data, and the peak memory so far."""

    seconds: np.ndarray
    waited: np.ndarray
    peak_bytes: np.ndarray


def race(contestants: Mapping[str, Contestant], laps: int) -> dict[str, Laps]:
    """Time so many laps of each contestant, after a warm-up."""
    context, processes = multiprocessing.get_context("spawn"), []
    lanes: dict[str, Connection] = {}

    def hear(name: str) -> object:
        try:
            return lanes[name].recv()
        except EOFError:
            raise UserError(f"the benchmark of {name} stopped; see the message above") from None

    with ExitStack() as cleanup:
        for name, contestant in contestants.items():
            lanes[name], far_end = context.Pipe()
            process = context.Process(target=_compete, args=(contestant, far_end))
            process.start()
            far_end.close()
            processes.append(process)
            cleanup.callback(process.kill)
        for name in lanes:
            hear(name)
        results: dict[str, list[object]] = {name: [] for name in lanes}
        for lap in range(WARM_UP_LAPS + laps):
            for name in list(lanes)[:: -1 if lap % 2 else 1]:
                time.sleep(_SETTLING_SECONDS)
                lanes[name].send("go")
                results[name].append(hear(name))
                hear(name)  # what it does between laps must not run during another's
        for lane, process in zip(lanes.values(), processes, strict=True):
            lane.send("leave")
            process.join()
    return {name: Laps(*np.array(found[WARM_UP_LAPS:]).T) for name, found in results.items()}


def _compete(contestant: Contestant, parent: Connection) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the peers print their own progress
    contestant(Stopwatch(parent))


def _wait_for_the_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _peak_bytes() -> int:
    """Of the GPU's memory if the contestant uses one, and otherwise of the process."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
