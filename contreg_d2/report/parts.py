"""The part rates of a model: sentences, tables and the curve between them."""

from collections.abc import Mapping
from dataclasses import dataclass

from matplotlib.figure import Figure

from contreg_d2.evaluation.parts import Parts
from contreg_d2.evaluation.results import Results
from contreg_d2.evaluation.wording import (
    leak_findings,
    part_cautions,
    part_findings,
    rule_text,
    stored_rule_findings,
)
from contreg_d2.runtime.acceptance import Outcome

from .svg import as_svg, panel_grid
from .tables import ABSENT, Table

_ESCAPE, _REJECT = "#d55e00", "#0072b2"


@dataclass(frozen=True)
class PartSection:
    """What a page shows of the part rates. `curve` is an SVG document."""

    findings: list[str]
    cautions: list[str]
    rule: list[str]
    tables: list[Table]
    curve: str | None


def part_section(results: Results) -> PartSection | None:
    """For the last split, with all splits in the first table. None for results without part rates."""
    by_split = {split: scores.parts for split, scores in results.items() if scores.parts}
    if not by_split:
        return None
    split, parts = list(by_split.items())[-1]
    if parts.rule is None:
        return PartSection([], part_findings(parts, split), [], [], None)
    rule = [rule_text(parts.rule), *stored_rule_findings(results[split], split)]
    rows = [
        [name, str(own.images), str(own.escapes), str(own.rejects) if parts.good.images else ABSENT]
        for name, own in parts.per_class.items()
    ]
    classes = Table(
        f"By class, on {split}",
        ["Class", "Images with it", "That pass", "Good images that fail for it"],
        rows,
    )
    tables = [_verdict_table(by_split), classes]
    cautions = [*part_cautions(parts, split), *leak_findings(results)]
    if not parts.rule.passes_below:
        cautions.insert(0, rule.pop(0))
    return PartSection(part_findings(parts, split), cautions, rule, tables, _curve(parts))


def _verdict_table(by_split: Mapping[str, Parts]) -> Table:
    rows = []
    for split, parts in by_split.items():
        for kind, name, tally, rate, interval in (
            ("defective", "escape", parts.defective, parts.escape_rate, parts.escape_interval),
            ("good", "stopped", parts.good, parts.stopped_rate, parts.stopped_interval),
        ):
            counts = [str(tally.verdicts[outcome]) for outcome in Outcome]
            figures = (
                [f"{name} {rate:.1f} %", "{:.1f} to {:.1f}".format(*interval)] if interval else [ABSENT] * 2
            )
            rows.append([split, kind, str(tally.images), *counts, *figures])
    header = [
        "Split",
        "Truth",
        "Images",
        *(outcome.capitalize() for outcome in Outcome),
        "Rate",
        "95 % interval",
    ]
    return Table("Verdicts", header, rows, text_columns=2)


@as_svg
def _curve(parts: Parts) -> Figure | None:
    """Each rate against the threshold and, where both are known, one against the other."""
    if parts.rule is None or len(parts.curve) < 2:
        return None
    thresholds = [point.threshold for point in parts.curve]
    escapes, rejects = ([getattr(p, name) for p in parts.curve] for name in ("escape_rate", "reject_rate"))
    lines = {"escape rate": (escapes, _ESCAPE), "stopped rate": (rejects, _REJECT)}
    lines = {name: line for name, line in lines.items() if None not in line[0]}
    legend = {name: {"color": colour} for name, (_, colour) in lines.items()}
    limits = {"fails from": (parts.rule.threshold, ":"), "passes below": (parts.rule.passes_below, "--")}
    legend |= {name: {"color": "#333333", "ls": style} for name, (_, style) in limits.items()}
    figure, axes = panel_grid(["", ""][: len(lines)], legend, 2)
    for values, colour in lines.values():
        axes[0].plot(thresholds, values, color=colour, marker=".", ms=3)
    for limit, style in limits.values():
        axes[0].axvline(limit, color="#333333", ls=style)
    axes[0].set(xlabel="Threshold", ylabel="Rate (%)", ylim=(-2, 102))
    axes[0].set_xlim(left=0)
    if len(lines) == 2:
        axes[1].plot(escapes, rejects, color="#333333", marker=".", ms=3, drawstyle="steps-post")
        axes[1].plot(
            parts.escape_rate or 0,
            parts.stopped_rate or 0,
            "o",
            color="#333333",
            ms=9,
            mfc="none",
            clip_on=False,
        )
        axes[1].set(xlabel="Escape rate (%)", ylabel="Stopped rate (%)", xlim=(-2, 102), ylim=(-2, 102))
    return figure
