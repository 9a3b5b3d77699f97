"""Scores in words: for the console, and the sentences that the report shares with it."""

from collections.abc import Mapping

from tabulate import tabulate

from contreg_d2.runtime.acceptance import AcceptanceRule

from .near_duplicates import NEARLY_ALL
from .paired import Difference
from .parts import Parts, Tally
from .results import Results, SplitScores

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
    paragraphs = ["", overall, classes, _recall_text(results, split)]
    if parts := scores.parts:
        rule = [rule_text(parts.rule), *stored_rule_findings(scores, split)] if parts.rule else []
        paragraphs.append("\n".join([*rule, *part_findings(parts, split), *part_cautions(parts, split)]))
    return "\n\n".join(paragraphs)[1:]


def stored_rule_findings(scores: SplitScores, split: str) -> list[str]:
    """The stored rule's precision and recall, if that rule is not the table's confidence."""
    own, rule = scores.stored_rule, scores.parts and scores.parts.rule
    if own is None or own.recall is None or rule == AcceptanceRule(scores.confidence):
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
    if rule.review_threshold is not None:
        text += f", and goes to review from {rule.review_threshold:.3g}"
    if rule.min_size:
        text += f". Detections under {rule.min_size:g} px do not count"
    return f"{text}. {rule.basis}".strip()


def part_findings(parts: Parts, split: str) -> list[str]:
    """The escape rate and the reject rate on a split, each with its interval and its classes."""
    if parts.rule is None:
        return ["The model gives no verdicts: it has no threshold, since no validation found a defect."]
    escapes = {name: own.escapes for name, own in parts.per_class.items()}
    rejects = {name: own.rejects for name, own in parts.per_class.items()}
    escape = _rate_text(
        parts.escape_rate, parts.escape_interval, parts.defective, "defective", "pass", escapes
    )
    reject = _rate_text(parts.reject_rate, parts.reject_interval, parts.good, "good", "fail", rejects)
    no_good = "unknown, for lack of good images. Set DATASETS.GOOD to a folder of defect-free parts."
    return [
        f"Escape rate on {split}: {escape or 'unknown, for lack of defective images.'}",
        f"Reject rate on {split}: {reject or no_good}",
    ]


def part_cautions(parts: Parts, split: str) -> list[str]:
    """A warning for each interval that near-identical images make too narrow."""
    return [
        f"The {tally.images} {kind} images of {split} seem to show only about {tally.distinct} parts, "
        f"since many are near-identical. So the {name} rate's interval is too narrow."
        for name, kind, tally in (("escape", "defective", parts.defective), ("reject", "good", parts.good))
        if tally.distinct < NEARLY_ALL * tally.images
    ]


def difference_rows(differences: Mapping[str, Difference]) -> list[list[str]]:
    """A row under DIFFERENCE_HEADER for each figure. A model is better if the interval leaves out 0."""
    rows = []
    for name, own in differences.items():
        (low, high), higher_is_better = own.interval, not name.endswith("_rate")
        better = "cannot tell" if low <= 0 <= high else "B" if (low > 0) == higher_is_better else "A"
        figures = [f"{own.a:.1f}", f"{own.b:.1f}", f"{own.difference:+.1f}", f"{low:+.1f} to {high:+.1f}"]
        rows.append([name.replace("_", " "), *figures, better])
    return rows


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


def _rate_text(
    rate: float | None,
    interval: list[float] | None,
    tally: Tally,
    kind: str,
    outcome: str,
    classes: dict[str, int],
) -> str:
    if rate is None or interval is None:
        return ""
    text = f"{rate:.1f} % (95 % interval {interval[0]:.1f} to {interval[1]:.1f}). "
    text += f"{tally.verdicts[outcome]} of {tally.images} {kind} images {outcome}"
    if behind := sorted((name for name in classes if classes[name]), key=lambda name: -classes[name]):
        text += (
            f" ({', '.join(f'{name} {classes[name]}' for name in behind[:5])}{', ...' * (len(behind) > 5)})"
        )
    others = {"review": "to review", "unreadable": "unreadable"}
    return (
        text
        + "".join(f"; {tally.verdicts[k]} {words}" for k, words in others.items() if tally.verdicts[k])
        + "."
    )
