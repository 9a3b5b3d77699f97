"""The report's tables, as text that each output format escapes for itself."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from contreg_d2.evaluation.parts import Parts
from contreg_d2.evaluation.results import MASK_METRICS
from contreg_d2.runs.finished import RANK, RATIO, Run, late_median
from contreg_d2.runtime.acceptance import Outcome

from .comparison import (
    COLLAPSE_MARK,
    FRACTION_KEY,
    Arm,
    Comparison,
    Condition,
    condition_text,
    marked,
    settings_text,
    value_text,
    without_fraction,
)
from .statistics import Interval, mean_and_spread

METRICS = ("precision", "recall", "AP50", "AP")
ABSENT = "n/a"
_COLLAPSE_HEADER = ("Effective rank", "Gradient ratio (%)")


@dataclass(frozen=True)
class Table:
    """Cells of text under a header, with a shade for those at some (row, column)."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1  # the leading columns that hold names rather than numbers
    shades: Mapping[tuple[int, int], float] = field(default_factory=dict)  # from -1, bad, to 1, good

    @property
    def caption(self) -> str:
        """The title, and what the mark of collapse means if the table has one."""
        if not any(cell.endswith(COLLAPSE_MARK) for row in (self.header, *self.rows) for cell in row):
            return self.title
        return f"{self.title}.{COLLAPSE_MARK}: the continuity loss collapsed in at least one run."


def number(value: float | None, spec: str = ".1f") -> str:
    """A number in the format `spec`, or "n/a"."""
    return ABSENT if value is None else format(value, spec)


def interval_text(interval: Interval | None) -> str:
    """The interval of a difference, with signs."""
    return ABSENT if interval is None else "{:+.1f} to {:+.1f}".format(*interval)


def spread_text(values: Sequence[float]) -> str:
    """The mean ± the standard deviation."""
    mean, spread = mean_and_spread(values)
    return number(mean) + ("" if spread is None else f" ± {spread:.1f}")


def by_condition(title: str, header: list[str], rows: Sequence[tuple[Condition, list[str]]]) -> Table:
    """With a leading column for the condition, if the study has axes."""
    if any(condition for condition, _ in rows):
        return Table(title, ["Condition", *header], [[condition_text(c), *row] for c, row in rows], 2)
    return Table(title, header, [row for _, row in rows])


def gain_table(comparison: Comparison) -> Table:
    """A row for each gain, with its intervals and its verdict."""
    rows, units = [], f"{comparison.unit}s"
    for gain in comparison.gains:
        estimate, p = gain.estimate, gain.estimate.adjusted_p
        cells = [marked(gain.name, gain.collapsed), str(len(gain.differences)), number(estimate.mean, "+.1f")]
        cells += [interval_text(estimate.interval), interval_text(gain.image_interval)]
        cells += ["< 0.001" if p is not None and p < 0.001 else number(p, ".3f"), estimate.verdict]
        rows.append((gain.condition, cells))
    intervals = [f"95 % over {units}", "95 % over images"]
    return by_condition(
        f"Gain in {comparison.split} {comparison.metric} over {comparison.baseline}",
        ["Arm", units.capitalize(), "Gain", *intervals, "Adjusted p", "Verdict"],
        rows,
    )


def mask_metrics(runs: Iterable[Run]) -> Sequence[str]:
    """The figures of masks, if any of these runs has them."""
    return MASK_METRICS if any(own.segm for run in runs for own in run.scores.values()) else ()


def score_table(comparison: Comparison) -> Table:
    """A row for each arm, with its scores over the seeds."""
    rows, masks = [], mask_metrics(run for arm in comparison.arms for run in arm.runs.values())
    for arm in comparison.arms:
        minutes, _ = mean_and_spread([run.summary.train_seconds / 60 for run in arm.runs.values()])
        scores = [spread_text(arm.scores(comparison.split, metric)) for metric in (*METRICS, *masks)]
        steps, _ = mean_and_spread([run.summary.iterations for run in arm.runs.values()])
        effort = [number(minutes), number(steps, ",.0f")]
        rows.append((arm.condition, [marked(arm.name, arm.collapsed), str(len(arm.runs)), *scores, *effort]))
    return by_condition(
        f"Scores on {comparison.split}, mean ± standard deviation over seeds",
        ["Arm", "Seeds", "Precision", "Recall", "AP50", "AP", *masks, "Minutes a run", "Iterations"],
        rows,
    )


def collapse_table(comparison: Comparison) -> Table | None:
    """A row for each regularised arm, with the figures of its weakest source."""
    rows = [
        (
            arm.condition,
            [
                arm.name,
                *_collapse_cells(arm.weakest(RANK), arm.weakest(RATIO)),
                f"{arm.collapsed} of {len(arm.runs)}",
            ],
        )
        for arm in comparison.arms
        if arm.collapsed or arm.weakest(RANK) is not None
    ]
    title = "The weakest source in the later half of a run, mean over seeds"
    return by_condition(title, ["Arm", *_COLLAPSE_HEADER, "Runs that collapsed"], rows) if rows else None


def source_table(run: Run) -> Table | None:
    """A row for each source of a run's regulariser."""
    ratios = run.source_curves(RATIO)
    rows = [
        [
            source,
            *_collapse_cells(late_median(ranks[1]), late_median(ratios[source][1])),
            "yes" if source in run.summary.collapsed else "no",
        ]
        for source, ranks in run.source_curves(RANK).items()
    ]
    title = "Medians over the later half of the run"
    return Table(title, ["Source", *_COLLAPSE_HEADER, "Collapsed"], rows) if rows else None


def _collapse_cells(rank: float | None, ratio: float | None) -> list[str]:
    return [number(rank), number(ratio and 100 * ratio, ".2f")]


def overview_table(comparison: Comparison) -> Table | None:
    """The paper's layout: a row for each detector, and the arms side by side at each training fraction."""
    if len(comparison.conditions) < 2:
        return None
    cells: dict[str, dict[str, str]] = {}
    for arm in comparison.arms:
        others, fraction = without_fraction(arm.condition), dict(arm.condition).get(FRACTION_KEY)
        share = [] if fraction is None else [value_text(FRACTION_KEY, fraction)]
        row, column = (condition_text(others), [*share, arm.name]) if others else (arm.name, share)
        means = (mean_and_spread(arm.scores(comparison.split, metric))[0] for metric in ("AP50", "AP"))
        cells.setdefault(row, {})[": ".join(column)] = marked(" / ".join(map(number, means)), arm.collapsed)
    columns = list(next(iter(cells.values())))
    rows = [[name, *(row[column] for column in columns)] for name, row in cells.items()]
    return Table(f"Mean {comparison.split} AP50 / AP", ["", *columns], rows)


def search_table(arm: Arm, metric: str) -> Table:
    """The candidates of an arm's search, the best first."""
    trials = sorted(arm.trials, key=lambda trial: np.inf if trial.score is None else -trial.score)
    rows = [
        [marked(settings_text(t.settings), t.collapsed), "chosen" if t.chosen else t.problem, number(t.score)]
        for t in trials
    ]
    return Table(f"Search for {arm.label}", ["Settings", "", f"Val {metric}"], rows, text_columns=2)


def class_table(arms: Sequence[Arm], baseline: Arm, split: str, metric: str) -> Table:
    """A row for each class and a column for each arm, shaded by its distance from the baseline."""

    def scores(arm: Arm, name: str) -> list[float]:
        values = (getattr(run.scores[split].per_class.get(name), metric, None) for run in arm.runs.values())
        return [value for value in values if value is not None]

    names = dict.fromkeys(n for arm in arms for run in arm.runs.values() for n in run.scores[split].per_class)
    rows, shades = [], {}
    for row, name in enumerate(names):
        rows.append([name, *(spread_text(scores(arm, name)) for arm in arms)])
        for column, arm in enumerate(arms, start=1):
            if scores(arm, name) and scores(baseline, name):
                change = np.mean(scores(arm, name)) - np.mean(scores(baseline, name))
                shades[row, column] = float(np.clip(change / 10, -1, 1))
    return Table(
        f"{metric} by class",
        ["Class", *(marked(arm.name, arm.collapsed) for arm in arms)],
        rows,
        shades=shades,
    )


def confusion_table(title: str, runs: Sequence[Run], split: str) -> Table:
    """The mean over the runs, each at the confidence that it chose on validation."""
    names = runs[0].evaluation(split).class_names
    counts = np.mean(
        [run.evaluation(split).matcher.confusion(len(names), run.scores[split].confidence) for run in runs],
        axis=0,
    )
    rows = [
        [name, *(f"{count:.1f}".removesuffix(".0") for count in row)]
        for name, row in zip([*names, "(false alarm)"], counts, strict=True)
    ]
    rows[-1][-1] = ""
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1e-9)
    shades = {(r, c + 1): float(share if r == c else -share) for (r, c), share in np.ndenumerate(shares)}
    return Table(title, ["Truth \\ predicted", *names, "(missed)"], rows, shades=shades)


def run_tables(run: Run) -> list[Table]:
    """A single model's scores, operating point and classes."""
    columns = ("AP50", "AP", "AP75", "APs", "APm", "APl", *mask_metrics([run]), "precision", "recall")
    scores, points = [], []
    for split, own in run.scores.items():
        scores.append([split, *(number(own.metric(key)) for key in columns), number(own.confidence, ".3f")])
        point = own.operating_point
        errors = [number(value, ".2f") for value in (point.missed_per_image, point.false_alarms_per_image)]
        points.append([split, number(point.confidence, ".3f"), number(point.recall), *errors])
    first = next(iter(run.scores.values()))
    cells = [(split, metric) for split in run.scores for metric in ("AP50", "AP")]
    classes = [
        [name, *(number(getattr(run.scores[split].per_class[name], metric)) for split, metric in cells)]
        for name in first.per_class
    ]
    return [
        Table("Scores", ["Split", *columns[:-2], "Precision", "Recall", "Confidence"], scores),
        Table(
            f"Aiming for {100 * first.operating_point.target_recall:g} % recall on val",
            ["Split", "Confidence", "Recall", "Missed per image", "False alarms per image"],
            points,
        ),
        Table("By class", ["Class", *(f"{split} {metric}" for split, metric in cells)], classes),
    ]


def part_tables(by_split: Mapping[str, Parts]) -> list[Table]:
    """The verdicts on each split, and those on the last by class."""
    verdicts = []
    for split, parts in by_split.items():
        for kind, name, tally, rate, interval in (
            ("defective", "escape", parts.defective, parts.escape_rate, parts.escape_interval),
            ("good", "stopped", parts.good, parts.stopped_rate, parts.stopped_interval),
        ):
            counts = [str(tally.verdicts[outcome]) for outcome in Outcome]
            figures = [f"{name} {rate:.1f} %", "{:.1f} to {:.1f}".format(*interval)] if interval else []
            verdicts.append([split, kind, str(tally.images), *counts, *(figures or [ABSENT] * 2)])
    outcomes = [outcome.capitalize() for outcome in Outcome]
    classes = [
        [name, str(own.images), str(own.escapes), str(own.rejects) if parts.good.images else ABSENT]
        for name, own in parts.per_class.items()
    ]
    class_header = ["Class", "Images with it", "That pass", "Good images that fail for it"]
    return [
        Table("Verdicts", ["Split", "Truth", "Images", *outcomes, "Rate", "95 % interval"], verdicts, 2),
        Table(f"By class, on {split}", class_header, classes),
    ]
