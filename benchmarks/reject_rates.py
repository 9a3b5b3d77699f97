"""Compare the arms of a study by the good images that they reject at equal escape rates.

Only the test images that all runs share are counted. That leaves out those of DATASETS.GOOD, which may show
the same parts as its training images.

example:
  python -m benchmarks.reject_rates output/studies/good_parts/runs/{baseline,teacher}
"""

import argparse
import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from contreg_d2.report.statistics import judge
from contreg_d2.runs.folder import RunFolder

ESCAPE_RATES = (2, 5, 10, 20)


def reject_rate(defective: Sequence[float], good: Sequence[float], escape_rate: float) -> float:
    """In per cent, at the highest threshold that passes at most `escape_rate` per cent of the defective.

    Args:
        defective, good: each image's highest score. It fails if that reaches the threshold.
    """
    threshold = sorted(defective)[int(len(defective) * escape_rate // 100)]
    return 100 * float(np.mean(np.greater_equal(good, threshold)))


def rates_of_arms(arms: Sequence[Path]) -> np.ndarray:
    """Arms × seeds × `ESCAPE_RATES`, for the seeds that the first arm has finished."""
    seeds = sorted(path.name for path in arms[0].glob("*") if RunFolder(path).finished)
    if not seeds:
        raise SystemExit(f"{arms[0]} holds no finished run")
    runs = [_verdicts(RunFolder(arm / seed).verdicts("test")) for arm in arms for seed in seeds]
    shared = set.intersection(*map(set, runs))

    def scores(run: dict[str, dict[str, str]], truth: str) -> list[float]:
        return [float(run[name]["top_score"]) for name in shared if run[name]["truth"] == truth]

    rates = [
        [reject_rate(scores(run, "defective"), scores(run, "good"), escapes) for escapes in ESCAPE_RATES]
        for run in runs
    ]
    return np.reshape(rates, (len(arms), len(seeds), -1))


def _verdicts(path: Path) -> dict[str, dict[str, str]]:
    if not path.exists():
        raise SystemExit(f"{path} is missing: the run has not finished, or its model finds no defect")
    with path.open(encoding="utf-8-sig") as stream:
        return {row["image"]: row for row in csv.DictReader(stream)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "arms", type=Path, nargs="+", help="folders under a study's runs/, the baseline first"
    )
    arms = parser.parse_args().arms

    rates = rates_of_arms(arms)
    print(f"Reject rates in per cent: means of {rates.shape[1]} seeds, and changes with 95 % intervals")
    for column, escapes in enumerate(ESCAPE_RATES):
        baseline, *others = rates[:, :, column]
        print(f"At an escape rate of {escapes} %:\n  {arms[0].name}: {baseline.mean():.1f}")
        for arm, own in zip(arms[1:], others, strict=True):
            (change,) = judge([(own - baseline).tolist()])
            interval = " ({:+.1f} to {:+.1f})".format(*change.interval) if change.interval else ""
            print(f"  {arm.name}: {own.mean():.1f}, {change.mean:+.1f}{interval}")


if __name__ == "__main__":
    main()
