"""Scores in words: for the console, and the sentences that the report shares with it."""

from collections.abc import Mapping
from dataclasses import replace

from tabulate import tabulate

from contreg_d2.runtime.acceptance import AcceptanceRule

from .calibration import REMEDIES
from .paired import Difference
from .parts import Parts, Tally
from .results import MASK_METRICS, Results, SplitScores

_MOST_STOPPED = 50
DIFFERENCE_HEADER = ["Figure", "A", "B", "B - A", "95 % interval", "Better"]


def results_text(results: Results) -> str:
    """A table of all splits, then the classes, the operating point and the part rates of the last."""
    columns = ["AP", "AP50", "AP75", "APs", "APm", "APl", "precision", "recall", "confidence"]
    rows = [[split, *map(scores.metric, columns)] for split, scores in results.items()]
    overall = tabulate(rows, ["split", *columns], floatfmt=[".1f"] * 9 + [".3f"], missingval="-")
    split, scores = list(results.items())[-1]
    rows = [[name, own.AP, own.AP50] for name, own in scores.per_class.items()]
    headers = [f"class, on {split}", "AP", "AP50"]
    classes = tabulate(rows, headers, floatfmt=".1f", missingval="-", disable_numparse=[0])
    paragraphs = ["", overall, *_mask_table(results), classes, _recall_text(results, split)]
    if all(own.AP is None for own in results.values()):  # there are no boxes, or no detector
        paragraphs = [""]
    if parts := scores.parts:
        rule = [rule_text(parts.rule), *stored_rule_findings(scores, split)] if parts.rule else []
        paragraphs.append("\n".join([*rule, *part_findings(parts, split), *part_cautions(parts, split)]))
    paragraphs += leak_findings(results)
    return "\n\n".join(paragraphs)[1:]


def stored_rule_findings(scores: SplitScores, split: str) -> list[str]:
    """The stored rule's precision and recall, if that rule is not the table's confidence."""
    own, rule = scores.stored_rule, scores.parts.rule if scores.parts else None
    if own is None or own.recall is None or rule is None:
        return []
    if (
        replace(rule, review_threshold=None, review_suspicion=None).decides_like(
            AcceptanceRule(scores.confidence)
        )
        and not rule.one_per_place
    ):
        return []
    return [
        f"At this stored rule, precision on {split} is {own.precision:.1f} and recall {own.recall:.1f}. The "
        f"table's are at the confidence with the best F1 on val, {scores.confidence:.3g}."
    ]


def rule_text(rule: AcceptanceRule) -> str:
    """What a rule does, and how it was chosen."""
    text = f"A part fails at a score of {rule.threshold:.3g}"
    if rule.class_thresholds:
        text += f" ({', '.join(f'{name} {value:.3g}' for name, value in rule.class_thresholds.items())})"
    if rule.review_threshold == 0:
        text += ", and otherwise goes to review"
    elif (rule.review_threshold or 1) < max([rule.threshold, *rule.class_thresholds.values()]):
        text += f", and goes to review from {rule.review_threshold:.3g}"
    steps = {"fails": rule.fail_suspicion, "goes to review": rule.review_suspicion}
    if by_suspicion := " and ".join(f"{verb} from {at:.3g}" for verb, at in steps.items() if at is not None):
        alone = rule.threshold == 1 and rule.review_threshold != 0
        text = f"{text}. By its suspicion, it" * (not alone) or "By its suspicion, a part"
        text += f" {by_suspicion}"
    if rule.min_size:
        text += f". Detections under {rule.min_size:g} px do not count"
    if rule.limits:
        text += f". {rule.limits}"
    return f"{text}. {rule.basis}".strip()


def part_findings(parts: Parts, split: str) -> list[str]:
    """The escape rate and the stopped rate on a split, each with its interval and its classes."""
    if parts.rule is None:
        return [f"The model gives no verdicts, since it found no defect on validation. {REMEDIES}"]
    escapes = _by_class({name: own.escapes for name, own in parts.per_class.items()})
    rejects = _by_class({name: own.rejects for name, own in parts.per_class.items()})
    bad, good = parts.defective, parts.good
    escape = "unknown, for lack of defective images that can be judged."
    if parts.escape_rate is not None:
        escape = (
            f"{_rate_text(parts.escape_rate, parts.escape_interval)} Of {_images_text(bad, 'defective')}, "
        )
        escape += f"{bad.verdicts['pass']} pass{escapes}{_others_text(bad)}."
    stopped = "unknown, for lack of good images. Set DATASETS.GOOD to a folder of defect-free parts."
    if good.images:
        stopped = (
            f"{_rate_text(parts.stopped_rate, parts.stopped_interval)} Of {_images_text(good, 'good')}, "
        )
        stopped += f"{good.verdicts['fail']} fail{rejects}{_others_text(good)}."
    findings = [f"Escape rate on {split}: {escape}", f"Stopped rate on {split}: {stopped}"]
    if parts.auroc is not None:
        findings.append(f"AUROC on {split}: {parts.auroc:.1f}, for telling defective images from good ones.")
    return findings


def part_cautions(parts: Parts, split: str) -> list[str]:
    """What a reader of the rates should not overlook."""
    if not (parts.rule and parts.rule.passes_below):  # the rule's own basis then says why
        return []
    unreadable = parts.good.verdicts.get("unreadable", 0)
    if (parts.stopped_rate or 0) > _MOST_STOPPED and 2 * unreadable < parts.good.images:
        return [
            f"The rule stops most good parts of {split}, as the model sees some defects faintly. {REMEDIES}"
        ]
    return []


def leak_findings(results: Results) -> list[str]:
    """For each split that shows parts which the model trained on, its scores without those images."""
    findings = []
    for split, own in ((split, scores.without_leaks) for split, scores in results.items()):
        if own is None:
            continue
        names = {"AP": "AP", "AP50": "AP50", "escape_rate": "escape rate", "stopped_rate": "stopped rate"}
        figures = [
            f"{name} {value:.1f}{' %' * key.endswith('rate')}"
            for key, name in names.items()
            if (value := getattr(own, key)) is not None
        ]
        findings.append(
            f"{own.leaked} of the {own.leaked + own.images} images of {split} show a part that the model "
            "trained on, so its scores run high."
            + f" Without these leaked images: {', '.join(figures)}."
            * bool(figures)
        )
    return findings


def difference_rows(differences: Mapping[str, Difference]) -> list[list[str]]:
    """A row under DIFFERENCE_HEADER for each figure. A model is better if the interval leaves out 0."""
    rows = []
    for name, own in differences.items():
        (low, high), higher_is_better = own.interval, not name.endswith("_rate")
        better = "cannot tell" if low <= 0 <= high else "B" if (low > 0) == higher_is_better else "A"
        figures = [f"{own.a:.1f}", f"{own.b:.1f}", f"{own.difference:+.1f}", f"{low:+.1f} to {high:+.1f}"]
        rows.append([name.replace("_", " "), *figures, better])
    return rows


def _mask_table(results: Results) -> list[str]:
    rows = [[split, *map(own.metric, MASK_METRICS)] for split, own in results.items() if own.segm]
    return [tabulate(rows, ["split", *MASK_METRICS], floatfmt=".1f", missingval="-")] if rows else []


def _recall_text(results: Results, split: str) -> str:
    point = results[split].operating_point
    wanted, reached = (
        100 * point.target_recall,
        results["val"].operating_point.recall if "val" in results else None,
    )
    aim = f"{wanted:g} % recall on val"
    if reached is None:
        aim += ", or as near as the model came"
    elif reached < wanted - 1e-6:
        aim = f"the most recall on val, {reached:.1f} % (short of the wanted {wanted:g} %)"
    return (
        f"For {aim}, the confidence is {point.confidence:.4g}. On {split} that gives "
        f"{point.missed_per_image:.2f} missed defects and "
        f"{point.false_alarms_per_image:.2f} false alarms an image."
    )


def _rate_text(rate: float | None, interval: list[float] | None) -> str:
    assert rate is not None and interval is not None
    return f"{rate:.1f} % (95 % interval {interval[0]:.1f} to {interval[1]:.1f})."


def _by_class(counts: dict[str, int]) -> str:
    behind = sorted((name for name in counts if counts[name]), key=lambda name: -counts[name])
    named = [f"{name} {counts[name]}" for name in behind[:5]] + ["..."] * (len(behind) > 5)
    return f" ({', '.join(named)})" if named else ""


def _images_text(tally: Tally, kind: str) -> str:
    return f"{tally.images} {kind} images" + f" of {tally.distinct} parts" * (tally.distinct < tally.images)


def _others_text(tally: Tally) -> str:
    others = {"review": "go to review", "unreadable": "are unreadable"}
    return "".join(
        f"; {tally.verdicts[name]} {words}" for name, words in others.items() if tally.verdicts[name]
    )
