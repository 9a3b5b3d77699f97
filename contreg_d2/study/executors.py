"""Where jobs run: on this machine, or on Slurm through submitit, with the options that it takes.

An executor yields each job as it ends, with the reason if it failed.
"""

import logging
import os
import re
import shlex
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
from contreg_d2.schema.values import parse_yaml

from .jobs import Job

logger = logging.getLogger(__name__)

_SHARE_TO_SAVE = 2 / 3  # of the time between Slurm's warning and its limit

Outcomes = Generator[tuple[Job, str], None, None]
Executor = Callable[[Sequence[Job]], Outcomes]
SLURM_DEFAULTS = {
    "name": "contreg",
    "gpus_per_node": 1,
    "cpus_per_task": 5,
    "mem_gb": 32,
    "timeout_min": 1440,
}
# Slurm refuses a job that asks for the same thing in two ways, so each of these displaces a default.
_RIVALS = {
    "mem_gb": {"mem", "mem_per_cpu", "mem_per_gpu"},
    "gpus_per_node": {"gres", "gpus", "gpus_per_task", "num_gpus"},
    "cpus_per_task": {"cpus_per_gpu"},
}
_LISTS = ("setup", "teardown", "srun_args")
_OF_THE_CONSTRUCTOR = ("max_num_timeout", "max_pickle_size_gb", "python")
_REQUEUES = 20
_WARNING_SECONDS = 90  # submitit's default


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
    worker = [sys.executable, "-P", "-u", "-m", "contreg_d2.study.worker"]
    command = [*worker, str(job.folder.absolute()), *flags]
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


def parse_slurm_options(options: Sequence[str]) -> dict[str, Any]:
    """Each NAME=VALUE in the type that submitit expects. Repeating the name of a list adds to it."""
    parameters: dict[str, Any] = {}
    for option in options:
        name, equals, text = option.partition("=")
        if not equals:
            raise UserError(f"--slurm-option takes NAME=VALUE, not {option}")
        value = _typed(name, text)
        if _bare(name) in _LISTS:
            if not isinstance(value, list):
                value = shlex.split(text) if _bare(name) == "srun_args" else [text]
            value = [*parameters.get(name, ()), *map(str, value)]
        parameters[name] = value
    return parameters


def submitit_arguments(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of `AutoExecutor` and of its `update_parameters`: `given`, and defaults that suit it."""
    extra = dict(given.get("slurm_additional_parameters") or {})
    named = {_bare(name).replace("-", "_"): value for name, value in (*given.items(), *extra.items())}
    if any(named.get(name, 1) != 1 for name in ("nodes", "tasks_per_node", "ntasks_per_node")):
        raise UserError("--slurm-option: each run of a study is one task on one node")
    if not isinstance(given.get("slurm_time", 0), int):
        raise UserError("--slurm-option: submitit can requeue only if slurm_time is in whole minutes")
    defaults = {name: v for name, v in SLURM_DEFAULTS.items() if not _RIVALS.get(name, set()) & named.keys()}
    parameters = defaults | dict(given)
    # Written into the script, these would ask for something: --exclusive=False is an error.
    for name in ("slurm_exclusive", "gpus_per_node", "slurm_gpus_per_node"):
        parameters[name] = parameters.get(name) or None
    if "slurm_gpus_per_node" in given:
        parameters["gpus_per_node"] = None

    construction: dict[str, Any] = {"slurm_max_num_timeout": _REQUEUES}
    for name in [name for name in parameters if _bare(name) in _OF_THE_CONSTRUCTOR]:
        construction[f"slurm_{_bare(name)}"] = parameters.pop(name)
    if named.get("use_srun") is False and not named.get("teardown"):
        # Without srun, Slurm can warn only the script's shell, so Python takes that shell's place.
        construction["slurm_python"] = f"exec {construction.get('slurm_python', shlex.quote(sys.executable))}"
        warning = f"B:USR2@{warning_seconds(given)}"
        parameters["slurm_additional_parameters"] = {"signal": warning} | extra
    return construction, parameters


def refuse_unsafe_text(folder: Path, given: Mapping[str, Any]) -> None:
    """Refuse text that an #SBATCH line cannot hold. After a line break, the rest would run as shell."""
    # In the name of a log file, Slurm reads % and a backslash as parts of a pattern.
    if found := re.search(r"[\x00-\x1f\x7f%\\]", str(folder.resolve())):
        raise UserError(
            f"Slurm cannot write its logs to {str(folder.resolve())!r}, because of the {found[0]!r} in that "
            "path: choose another OUTPUT_DIR"
        )
    extra = given.get("slurm_additional_parameters") or {}
    for name, value in (*given.items(), *dict(extra).items()):
        if _bare(str(name)) not in _LISTS and re.search(r"[\x00-\x1f\x7f]", f"{name}{value}"):
            raise UserError(f"--slurm-option {name!r} must not hold a line break or other control character")


def warning_seconds(given: Mapping[str, Any]) -> int:
    """How long before the time limit Slurm warns a job."""
    seconds = given.get("slurm_signal_delay_s", given.get("signal_delay_s", _WARNING_SECONDS))
    if type(seconds) is not int:
        raise UserError(f"--slurm-option: slurm_signal_delay_s takes whole seconds, not {seconds}")
    return seconds


def _bare(name: str) -> str:
    return name.removeprefix("slurm_")


def _typed(name: str, text: str) -> Any:
    words = {"true": True, "false": False, "none": None}
    if _bare(name) in ("name", "job_name", "comment"):
        return text
    if text.lower() in words:
        return words[text.lower()]
    if text.isdecimal():
        return int(text)
    if name.endswith("_gb") and text.replace(".", "", 1).isdecimal():
        return float(text)
    # Elsewhere brackets are Slurm's own, as in a constraint's [rack1|rack2].
    if _bare(name) in (*_LISTS, "additional_parameters") and text[:1] + text[-1:] in ("[]", "{}"):
        return parse_yaml(f"value: {text}", f"--slurm-option {name}")["value"]
    if _bare(name) == "additional_parameters":
        raise UserError(f"--slurm-option {name} takes names and values in braces, such as {{nice: 10}}")
    return text
