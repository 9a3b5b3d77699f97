"""The two scripts around the study of good parts."""

import numpy as np
import pytest

from benchmarks.reject_rates import ESCAPE_RATES, rates_of_arms, reject_rate
from benchmarks.set_good_aside import set_good_aside
from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.dataset.synthetic import write_surface_dataset


def lowest_reject_rate(defective, good, escape_rate):
    return min(
        100 * sum(score >= threshold for score in good) / len(good)
        for threshold in [*defective, *good]
        if 100 * sum(score < threshold for score in defective) <= escape_rate * len(defective)
    )


@pytest.mark.parametrize("count", [1, 10, 50, 70])
def test_the_reject_rate_is_the_lowest_of_any_threshold_that_keeps_the_escape_rate(count):
    rng = np.random.default_rng(count)
    defective, good = rng.beta(3, 2, count).round(1), rng.beta(2, 3, 40).round(1)  # rounded, for ties
    for rate in ESCAPE_RATES:
        assert reject_rate(defective, good, rate) == pytest.approx(lowest_reject_rate(defective, good, rate))


def test_only_the_good_images_of_train_are_set_aside(tmp_path):
    write_surface_dataset(tmp_path / "data", (40, 6, 24), size=64)
    set_good_aside(tmp_path / "data", tmp_path)
    before, after = (load_dataset(tmp_path / name).splits for name in ("data", "labelled"))
    good = {record.path.name for record in before["train"] if not len(record.boxes)}
    assert good and good == {path.name for path in (tmp_path / "good").iterdir()}
    assert [len(r.boxes) for r in after["train"]] == [len(r.boxes) for r in before["train"] if len(r.boxes)]
    assert len(after["test"]) == len(before["test"])


def write_run(folder, **scores):
    (folder / "test").mkdir(parents=True)
    (folder / "results.json").touch()
    rows = [f"{name},{'good' if 'good' in name else 'defective'},{score}" for name, score in scores.items()]
    (folder / "test/verdicts.csv").write_text("\n".join(["image,truth,top_score", *rows]), "utf-8-sig")


def test_arms_are_compared_on_the_images_that_they_share(tmp_path):
    arms = [tmp_path / "without", tmp_path / "with"]
    write_run(arms[0] / "seed0", pit=0.5, good1=0.6, good2=0.7)
    write_run(arms[1] / "seed0", pit=0.3, good1=0.4, good2=0.1, good3=0.0)
    assert rates_of_arms(arms)[:, 0, 0].tolist() == [100, 50]

    write_run(arms[0] / "seed1", pit=0.5, good1=0.6, good2=0.7)
    with pytest.raises(SystemExit, match="seed1"):
        rates_of_arms(arms)
