"""The checks that keep a run or a model from overwriting the user's files, or from spoiling a data set."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from detectron2.config import CfgNode

from contreg_d2.errors import UserError
from contreg_d2.schema.keys import DATA_FOLDERS
from contreg_d2.schema.values import value_of

from .checkpoint import load_checkpoint
from .folder import SCORED_SPLITS, RunFolder


def refuse_inside_data(output: Path, data: Path) -> None:
    """Refuse an `output` folder whose files would mix with those of the data set in `data`.

    A folder of its own inside the data set is fine, since the readers skip the folders of runs.
    """
    folder, root = RunFolder(output.expanduser().resolve()), data.expanduser().resolve()
    written = [folder.ground_truth(split).parent for split in SCORED_SPLITS]
    in_use = folder.path.is_relative_to(root) and not (_is_unused(folder) or _is_ours(folder))
    if in_use or root in (folder.path, *written):
        raise UserError(f"the output would go among the data in {data}: choose another folder than {output}")


def refuse_among_data(output: Path, cfg: CfgNode, folders: Iterable[Path] = ()) -> None:
    """Refuse an `output` that lies among the data of `cfg`, or some of whose `folders` do."""
    for data in (Path(path).expanduser().resolve() for key in DATA_FOLDERS if (path := value_of(cfg, key))):
        for folder in (path.resolve() for path in (output, *folders)):
            between = [path for path in (folder, *folder.parents) if data in path.parents]
            # The readers of data sets skip a training run's folder, but no other.
            if folder.is_relative_to(data) and not any(RunFolder(path).splits.exists() for path in between):
                raise UserError(
                    f"the output would go among the data in {data}: choose another folder than {output}"
                )


def refuse_foreign_files(folder: RunFolder) -> None:
    """Refuse a folder that no run made, if it holds a file by the name of one that a run writes."""
    if taken := [] if _has_begun(folder) else [path for path in folder.replaced_files() if path.exists()]:
        names = ", ".join(str(path.relative_to(folder.path)) for path in taken)
        raise UserError(f"a run in {folder.path} would overwrite your {names}: choose another OUTPUT_DIR")


def refuse_other_checkpoint(weights: Path, output: Path, *, new_rule: bool) -> None:
    """Refuse to write a copy of the checkpoint `weights` to `output`, unless that is new or an earlier copy.

    Args:
        new_rule: whether the copy gets a rule of its own, which may then replace the earlier copy's.
    """
    if output.exists() and output.samefile(weights):
        raise UserError(
            f"{output}: writing over the checkpoint itself would lose it; choose another --output"
        )
    run = RunFolder(output.parent)
    if run.splits.exists() and output in (run.best, run.final, *run.checkpoints()):
        raise UserError(f"{output} belongs to a training run: choose another --output")
    if not output.exists():
        return
    source, loss = load_checkpoint(weights), "is not a copy of"
    with suppress(UserError):
        old = load_checkpoint(output)
        if old.detector.keys() == source.detector.keys() and all(
            torch.equal(tensor, source.detector[name]) for name, tensor in old.detector.items()
        ):
            if not old.training and (new_rule or (old.rule == source.rule and not old.regularizer)):
                return
            loss = "holds a rule or training state that is not in this copy of"
    raise UserError(f"{output} {loss} {weights}, and would be lost: delete it, or choose another --output")


def _is_unused(folder: RunFolder) -> bool:
    """Empty, but for what a run leaves that fails before it begins."""
    return all(path in (folder.log, folder.lock) for path in folder.path.glob("*"))


def _is_ours(folder: RunFolder) -> bool:
    return _has_begun(folder) or (folder.finished and folder.ground_truth("val").exists())


def _has_begun(folder: RunFolder) -> bool:
    # Damage to a run's splits.json is reported when it is needed; run.json and resume points prove enough.
    if folder.checkpoints() or (folder.summary.exists() and folder.best.exists()):
        return True
    with suppress(UserError, KeyError):
        return folder.saved_splits() is not None
    return False
