"""Where a run stands in its schedule, and how that is fitted into a time budget."""

from typing import Any

from .schedule import MOST_VALIDATIONS, Schedule

_AVERAGED_STEPS = 30
_TRAINING_PER_VALIDATION = 9  # in time
_STORED = ("done", "length", "progress", "spent", "step_seconds", "validation_seconds", "validated_at")


class Clock:
    """Counts a run's steps and, under a time budget, plans its length anew after each of them.

    It reads no time itself, so ranks that are told the same times agree.

    Attributes:
        done: the steps taken.
        length: the steps of the whole run, as far as can be told.
        progress: the share of the run that is over. It never falls, even when `length` rises.
        spent: the seconds used, by steps, validations and checkpoints, over all resumes.
        validation_due: whether the step just taken is followed by a validation.
        timed_steps: the steps that `step_seconds` was measured on, since the last resume.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.done, self.length, self.progress = 0, schedule.length, 0.0
        self.spent = self.step_seconds = self.validation_seconds = 0.0
        self.validated_at, self.validation_due = 0, False
        self.timed_steps = -1  # a process's first step loads kernels and starts workers

    @property
    def even_length(self) -> float:
        """The length of a run of equal steps that would have come as far."""
        return self.done / self.progress if self.progress else self.length

    @property
    def seconds_left(self) -> float:
        """About how long the remaining steps, validations and the final scoring will take."""
        steps = self.length - self.done
        return steps * self.step_seconds + self._scoring_seconds(steps)

    def advance(self, step_seconds: float, hook_seconds: float) -> None:
        """Count a step, which took `step_seconds` and came after `hook_seconds` of other work."""
        self.done += 1
        self.spent += step_seconds + hook_seconds
        if self.validation_due:
            self.validation_seconds = hook_seconds
        else:
            step_seconds += hook_seconds
        self.timed_steps += 1
        if self.timed_steps:
            self.step_seconds += (step_seconds - self.step_seconds) / min(self.timed_steps, _AVERAGED_STEPS)

        if self.schedule.seconds:
            self._fit_into_budget()
        else:
            self.progress = self.done / self.length
        self.validation_due = self.done >= self.length or self._period_is_over()
        if self.validation_due:
            self.validated_at = self.done

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs, in plain numbers."""
        return {name: getattr(self, name) for name in _STORED}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up `state_dict`'s values. Without a time budget, `done` alone is enough."""
        vars(self).update({"progress": state["done"] / self.length} | state)

    def _fit_into_budget(self) -> None:
        schedule, left = self.schedule, self.schedule.seconds - self.spent
        if not self.step_seconds:  # nothing to plan by yet
            steps = max(self.length - self.done, 1) if left > 0 else 0
        else:
            # The count of validations follows from the steps, and the other way round.
            steps = max(int(left / self.step_seconds), 0)
            self.length = self.done + steps
            training_share = 1 / (1 + self._validation_cost() / self.step_seconds / self._period())
            steps = max(int((left - self._scoring_seconds(steps * training_share)) / self.step_seconds), 0)
        if schedule.capped:
            steps = min(steps, schedule.length - self.done)
        self.length = self.done + steps
        self.progress += (1 - self.progress) / (steps + 1)

    def _validation_cost(self) -> float:
        return self.validation_seconds or self.schedule.validation_cost * self.step_seconds

    def _scoring_seconds(self, steps: float) -> float:
        """Of the validations within the next `steps`, the one after them, and the test split."""
        on_the_way = max(int((self.done - self.validated_at + steps) / self._period() - 0.5), 0)
        return (on_the_way + 1 + self.schedule.test_cost) * self._validation_cost()

    def _period(self) -> float:
        if self._has_fixed_period():
            return self.schedule.validation_period
        affordable = _TRAINING_PER_VALIDATION * self._validation_cost() / self.step_seconds
        if not self.validation_seconds and affordable < 1.5 * self.length:
            # The time to keep for the last validation is only a guess until one has been measured.
            affordable = min(affordable, self.length / 2)
        return max(affordable, self.length / MOST_VALIDATIONS, 1)

    def _period_is_over(self) -> bool:
        if self._has_fixed_period():
            return self.done % self.schedule.validation_period == 0
        if not self.step_seconds:
            return False
        return (
            self.done - self.validated_at >= self._period() and self.length - self.done >= self._period() / 2
        )

    def _has_fixed_period(self) -> bool:
        return self.schedule.own_period or not self.schedule.seconds
