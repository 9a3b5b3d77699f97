"""Where jobs run. An executor yields each job as it ends, with the reason if it failed."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from contreg_d2.errors import UserError
from contreg_d2.plugins import plugin_flags

from .jobs import Job

logger = logging.getLogger(__name__)

Outcomes = Generator[tuple[Job, str], None, None]
Executor = Callable[[Sequence[Job]], Outcomes]
SLURM_DEFAULTS = {
    "name": "contreg",
    "gpus_per_node": 1,
    "cpus_per_task": 5,
    "mem_gb": 32,
    "timeout_min": 1440,
}


@dataclass(frozen=True)
class LocalExecutor:
    processes: int = 1

    def __call__(self, jobs: Sequence[Job]) -> Outcomes:
        waiting = list(jobs)
        running: dict[int, tuple[Job, subprocess.Popen]] = {}
        try:
            while waiting or running:
                for slot in range(min(self.processes, len(jobs))):
                    if slot not in running and waiting:
                        job = waiting.pop(0)
                        logger.info(f"Training; the log is {job.log}")
                        running[slot] = job, _start(job, plugin_flags(), self.environment(slot))
                time.sleep(0.2)
                for slot, (job, process) in list(running.items()):
                    if process.poll() is not None:
                        del running[slot]
                        yield job, _failure(job, process.returncode)
        finally:
            for _, process in running.values():
                process.terminate()
                process.wait()

    def environment(self, slot: int) -> dict[str, str]:
        """An equal share of the threads and, where there are several GPUs, the slot's own."""
        variables = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // self.processes))}
        if (count := torch.cuda.device_count()) > 1:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
            variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[slot % count]
        return variables


@dataclass(frozen=True)
class SlurmExecutor:
    folder: Path  # for submitit's own files
    parameters: Mapping[str, Any] = field(default_factory=dict)  # of submitit's `update_parameters`
    cluster: str = "slurm"

    def __call__(self, jobs: Sequence[Job]) -> Outcomes:
        try:
            import submitit
        except ImportError:
            raise UserError('--slurm needs submitit: run pip install "contreg_d2[slurm]"') from None
        try:
            executor = submitit.AutoExecutor(self.folder, cluster=self.cluster)
            executor.update_parameters(**{**SLURM_DEFAULTS, **self.parameters})
            submitted = executor.map_array(_run_to_end, jobs, [plugin_flags()] * len(jobs))
        except (RuntimeError, NameError, ValueError, AssertionError) as error:
            raise UserError(f"could not submit to Slurm: {error}") from error
        logger.info(f"Submitted {len(jobs)} runs, from job {submitted[0].job_id}")
        running = dict(zip(submitted, jobs, strict=True))
        try:
            for handle in submitit.helpers.as_completed(submitted, poll_frequency=1):
                job, lost = running.pop(handle), handle.exception()
                yield (
                    job,
                    f"Slurm job {handle.job_id} broke off; see {self.folder}" if lost else handle.result(),
                )
        finally:
            for handle in running:
                handle.cancel(check=False)


def _run_to_end(job: Job, flags: Sequence[str]) -> str:
    return _failure(job, _start(job, flags, {}).wait())


def _start(job: Job, flags: Sequence[str], variables: Mapping[str, str]) -> subprocess.Popen:
    with job.log.open("ab") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "contreg_d2.study.worker", job.folder.absolute(), *flags],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, **variables},
        )


def _failure(job: Job, status: int) -> str:
    if job.finished:
        return ""
    if status < 0:
        return f"killed by signal {-status}" + (", as happens when memory runs out" if status == -9 else "")
    return job.failure or f"ended with status {status}; see {job.log}"
