"""How long a run will take: a timed sample of its validation, and the message to the user."""

import logging
import time
from collections.abc import Sequence

from detectron2.engine import HookBase
from detectron2.utils import comm
from tqdm import tqdm

from contreg_d2.data.records import ImageRecord
from contreg_d2.inference.pipeline import Pipeline
from contreg_d2.scoring.scorer import detect_split

logger = logging.getLogger(__name__)

_FIRST_STEPS, _FIRST_SECONDS = 8, 10  # of timing, whichever is over first
_STEPS_BETWEEN_CHECKS = 50
_TOLERATED_RATIO, _TOLERATED_SECONDS = 1.3, 60
_SAMPLE_PIECES = 16
_MOST_SAMPLED = 1 / 8  # of the validation split


class Forecast(HookBase):
    """Says about how long the run will take once a few steps are timed, and again if that proves wrong.

    Args:
        records: the validation split.
    """

    def __init__(self, pipeline: Pipeline, records: Sequence[ImageRecord]) -> None:
        self._pipeline, self._records = pipeline, records
        self._promised: float | None = None  # the whole run's seconds, as last said

    def before_train(self) -> None:
        """Time a few validation images, unless a whole validation has been timed."""
        trainer, clock = self.trainer, self.trainer.clock
        sample, share = _sample(self._records, self._pipeline)
        if clock.validation_seconds or trainer.finished or share > _MOST_SAMPLED:
            return
        seconds = []
        for _ in range(2):  # the first pass loads kernels
            started = time.perf_counter()
            detect_split(trainer.final_detector, self._pipeline, sample, trainer.cfg.TEST.AMP)
            seconds.append(time.perf_counter() - started)
        seconds = comm.all_gather(seconds)[0]
        clock.validation_seconds = min(seconds) / share
        clock.spent += sum(seconds)

    def after_step(self) -> None:
        """Speak, if there is news."""
        trainer, clock = self.trainer, self.trainer.clock
        if trainer.finished or not clock.step_seconds:
            return
        if self._promised is None:
            steps = min(_FIRST_STEPS, clock.length - trainer.start_iter - 2)
            if clock.timed_steps >= steps or clock.timed_steps * clock.step_seconds > _FIRST_SECONDS:
                self._say("It will take about {}")
        elif clock.timed_steps % _STEPS_BETWEEN_CHECKS == 0:
            less, more = sorted([self._promised - clock.spent, clock.seconds_left])
            if more > max(_TOLERATED_RATIO * less, less + _TOLERATED_SECONDS):
                self._say("At its present pace it will take about {} more")

    def after_train(self) -> None:
        """Warn if scoring left the steps less than half of a time budget."""
        trainer, clock = self.trainer, self.trainer.clock
        budget, trained = clock.schedule.seconds, clock.done * clock.step_seconds
        cut_short = trainer.finished and clock.done == clock.length < clock.schedule.length
        if budget and cut_short and trained < budget / 2:
            logger.warning(
                f"SOLVER.MAX_MINUTES covers scoring too, and left time for only {clock.done} steps. "
                "Give the run more time, or fewer images in val and test."
            )

    def _say(self, opening: str) -> None:
        clock = self.trainer.clock
        self._promised = clock.spent + clock.seconds_left
        logger.info(
            f"{opening.format(tqdm.format_interval(max(clock.seconds_left, 1)))}, scoring included: "
            f"{clock.step_seconds:.2g} s a step, up to step {clock.length}."
        )


def count_pieces(records: Sequence[ImageRecord], pipeline: Pipeline) -> int:
    """The work of predicting on these images, in inputs of the size of a training sample."""
    if not (pipeline.tiled and pipeline.window):
        return sum(len(pipeline.windows(record.height, record.width)) for record in records)
    windows = (window for record in records for window in pipeline.windows(record.height, record.width))
    areas = ((x1 - x0) * (y1 - y0) * (pipeline.scale / pipeline.size) ** 2 for x0, y0, x1, y1 in windows)
    return round(sum(max(area, 1) for area in areas))


def _sample(records: Sequence[ImageRecord], pipeline: Pipeline) -> tuple[list[ImageRecord], float]:
    """A few images from all over `records`, at least one for each rank, and their share of the work."""
    total = count_pieces(records, pipeline)
    count = comm.get_world_size() * max(min(_SAMPLE_PIECES * len(records) // total, len(records) // 16), 1)
    sample = [records[(2 * index + 1) * len(records) // (2 * count)] for index in range(count)]
    return sample, count_pieces(sample, pipeline) / total
