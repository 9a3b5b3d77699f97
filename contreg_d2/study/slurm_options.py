"""From `--slurm-option NAME=VALUE` to the arguments that submitit takes."""

import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from contreg_d2.errors import UserError
from contreg_d2.schema.values import parse_yaml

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
