"""Where jobs run. An executor yields each job as it ends, with the reason if it failed."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from subprocess import DEVNULL, Popen, TimeoutExpired
from typing import Any

import torch

from contreg_d2.engine.processes import STOPPED
from contreg_d2.errors import UserError
from contreg_d2.plugins import plugin_flags

from .jobs import Job
from .slurm_options import SLURM_DEFAULTS, refuse_unsafe_text, submitit_arguments, warning_seconds

__all__ = ["SLURM_DEFAULTS", "Executor", "LocalExecutor", "SlurmExecutor"]

logger = logging.getLogger(__name__)

_SHARE_TO_SAVE = 2 / 3  # of the time between Slurm's warning and its limit

Outcomes = Generator[tuple[Job, str], None, None]
Executor = Callable[[Sequence[Job]], Outcomes]


@dataclass(frozen=True)
class LocalExecutor:
    """Runs jobs on this machine, `processes` at a time. Closing its outcomes makes them save and stop."""

    processes: int = 1

    def __call__(self, jobs: Sequence[Job]) -> Outcomes:
        slots: SimpleQueue[dict[str, str]] = SimpleQueue()
        for slot in range(min(self.processes, len(jobs))):
            slots.put(self.environment(slot))
        started: list[Popen] = []
        starting, closed = threading.Lock(), False

        def run(job: Job) -> tuple[Job, str]:
            variables = slots.get()
            try:
                with starting:
                    if closed:
                        return job, ""
                    logger.info(f"Training; the log is {job.log}")
                    started.append(process := _start(job, plugin_flags(), variables))
                return job, _failure(job, process.wait())
            finally:
                slots.put(variables)

        with ThreadPoolExecutor(self.processes) as pool:
            try:
                for outcome in as_completed([pool.submit(run, job) for job in jobs]):
                    yield outcome.result()
            finally:
                with starting:
                    closed = True
                for process in started:
                    process.terminate()

    def environment(self, slot: int) -> dict[str, str]:
        """An equal share of the threads and, where there are several GPUs, the slot's own."""
        variables = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // self.processes))}
        if (count := torch.cuda.device_count()) > 1:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
            variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[slot % count]
        return variables


@dataclass(frozen=True)
class SlurmExecutor:
    """Submits jobs as one Slurm array. At the time limit a job saves, is requeued, and resumes.

    Attributes:
        folder: for submitit's own files.
        parameters: submitit's, over `SLURM_DEFAULTS`.
        cluster: the name of submitit's executor; "local" imitates a cluster on this machine.
    """

    folder: Path
    parameters: Mapping[str, Any] = field(default_factory=dict)
    cluster: str = "slurm"

    def __post_init__(self) -> None:
        refuse_unsafe_text(self.folder, self.parameters)

    def __call__(self, jobs: Sequence[Job]) -> Outcomes:
        try:
            import submitit
        except ImportError:
            raise UserError('--slurm needs submitit: run pip install "contreg_d2[slurm]"') from None
        construction, parameters = submitit_arguments(self.parameters)
        run = _RequeuedRun(plugin_flags(), seconds_to_save=_SHARE_TO_SAVE * warning_seconds(self.parameters))
        try:
            executor = submitit.AutoExecutor(self.folder, cluster=self.cluster, **construction)
            executor.update_parameters(**parameters)
            submitted = executor.map_array(run, jobs)
        except (RuntimeError, NameError, ValueError, TypeError, AssertionError) as error:
            raise UserError(f"could not submit to Slurm: {error}") from error
        logger.info(f"Submitted {len(jobs)} runs, from job {submitted[0].job_id}")
        running = dict(zip(submitted, jobs, strict=True))
        try:
            for handle in submitit.helpers.as_completed(submitted, poll_frequency=1):
                job, lost = running.pop(handle), handle.exception()
                broken = f"Slurm job {handle.job_id} broke off; see {self.folder}"
                yield job, "" if job.finished else broken if lost else handle.result()
        finally:
            for handle in running:
                handle.cancel(check=False)


class _RequeuedRun:
    """What submitit calls on the node. Its handler of Slurm's warning calls `checkpoint`, then requeues."""

    def __init__(self, flags: Sequence[str], seconds_to_save: float) -> None:
        self._flags, self._seconds_to_save = flags, seconds_to_save
        self._process: Popen | None = None

    def __call__(self, job: Job) -> str:
        self._process = _start(job, self._flags, {})
        # Popen.wait holds a lock, on which the signal's handler would then wait forever.
        status = os.waitstatus_to_exitcode(os.waitpid(self._process.pid, 0)[1])
        if status == STOPPED and not job.finished:
            sys.exit(STOPPED)  # preempted: a result would pass for the last word of a job that comes back
        return _failure(job, status)

    def checkpoint(self, job: Job) -> Any:
        from submitit.helpers import DelayedSubmission

        if self._process is not None:
            self._process.terminate()
            try:
                self._process.wait(self._seconds_to_save)
            except TimeoutExpired:
                # A long validation, say. Past the limit there is no requeue, so its last checkpoint must do.
                self._process.kill()
        return DelayedSubmission(_RequeuedRun(self._flags, self._seconds_to_save), job)


def _start(job: Job, flags: Sequence[str], variables: Mapping[str, str]) -> Popen:
    command = [
        sys.executable,
        "-P",
        "-u",
        "-m",
        "contreg_d2.study.worker",
        str(job.folder.absolute()),
        *flags,
    ]
    with job.log.open("ab") as log:
        return Popen(command, stdin=DEVNULL, stdout=log, stderr=log, env={**os.environ, **variables})


def _failure(job: Job, status: int) -> str:
    if job.finished:
        return ""
    if status < 0:
        return f"killed by signal {-status}" + (", as happens when memory runs out" if status == -9 else "")
    if status == STOPPED:
        return "stopped by a signal; the next call resumes it"
    return job.failure or f"ended with status {status}; see {job.log}"
