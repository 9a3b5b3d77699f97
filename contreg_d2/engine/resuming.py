"""The points to resume from: saving them, and whether and from which one a stopped run may go on."""

import logging

from detectron2.engine import HookBase
from detectron2.utils import comm

from contreg_d2.data.dataset.fingerprint import Fingerprint
from contreg_d2.data.records import Category
from contreg_d2.errors import UserError
from contreg_d2.runs.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from contreg_d2.runs.folder import RunFolder

from .validation import Validation

logger = logging.getLogger(__name__)


class ResumePoints(HookBase):
    """Saves the checkpoints that `--resume` starts from, and removes the older ones."""

    def __init__(self, folder: RunFolder, validation: Validation) -> None:
        self._folder, self._validation = folder, validation

    def after_step(self) -> None:
        trainer = self.trainer
        if trainer.checkpoint_due:
            checkpoint = self._validation.checkpoint(resumable=True)
            save_checkpoint(checkpoint, self._folder.checkpoint_path(trainer.done))
            self._folder.prune(keep=trainer.cfg.SOLVER.KEEP_CHECKPOINTS)


def refuse_changed_data(folder: RunFolder, fingerprint: Fingerprint) -> None:
    """Refuse to go on with, or to report, a run whose images or labels are no longer what it read."""
    if changed := folder.data_changes(fingerprint):
        raise UserError(
            f"cannot resume {folder.path}: the data's {' and '.join(changed)} have changed since the run "
            "began; choose another OUTPUT_DIR, or put them back"
        )


def latest_resume_point(folder: RunFolder, categories: list[Category]) -> Checkpoint | None:
    """The newest resume point that loads, or None if the run has none. Damaged newer ones are removed."""
    latest, failures = None, {}
    for path in reversed(folder.checkpoints()):
        try:
            latest = load_checkpoint(path)
            break
        except UserError as error:
            failures[path] = error
    if latest is None and failures:
        raise UserError(
            f"{next(iter(failures.values()))}. No other resume point loads: remove the checkpoint_*.pth "
            "files to start the run again"
        )
    if latest is not None and latest.categories != categories:
        raise UserError(f"cannot resume {folder.path}: the data's classes have changed")
    comm.synchronize()
    for damaged, failure in failures.items() if comm.is_main_process() else ():
        logger.warning(f"{failure}. Resuming from {path.name} instead.")
        damaged.unlink()  # or it would count among the newest, which are kept
    return latest
