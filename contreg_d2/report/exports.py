"""The numbers of a comparison as CSV, Markdown and LaTeX."""

import csv
import io
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tabulate import tabulate

from contreg_d2.files import spreadsheet_text, write_text
from contreg_d2.runs.finished import RANK, RATIO
from contreg_d2.runs.output import Output
from contreg_d2.runs.upgrade import FORMAT_VERSION, holds_unrecorded_report

from .comparison import Arm, Comparison, settings_text
from .findings import smallest_gain
from .statistics import mean_and_spread
from .tables import METRICS, Table, mask_metrics

_REPORT_FILES = (
    "report.html",
    "summary.csv",
    "runs.csv",
    "tables.md",
    "tables.tex",
    "gains.svg",
    "gain_against_fraction.svg",
)
_GAIN_COLUMNS = "pairs gain seeds_low seeds_high images_low images_high adjusted_p verdict detectable_gain"


def report_output(folder: Path) -> Output:
    """The files of a comparison's report in `folder`."""
    output = Output(folder, "report", _REPORT_FILES)
    if not output.record.exists() and holds_unrecorded_report(folder):
        return replace(output, movable=lambda path: True)
    return output


def write_exports(comparison: Comparison, tables: Sequence[Table], folder: Path, home: Path) -> None:
    """Write summary.csv, runs.csv, tables.md and tables.tex into `folder`, with paths relative to `home`."""
    write_text(folder / "summary.csv", _csv(_summary_rows(comparison)))
    write_text(folder / "runs.csv", _csv(_run_rows(comparison, home)))
    write_text(folder / "tables.md", "\n".join(map(markdown, tables)))
    write_text(folder / "tables.tex", "\n".join(["% Needs \\usepackage{booktabs}.\n", *map(latex, tables)]))


def markdown(table: Table) -> str:
    """A table in Markdown, under its title."""

    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", " ".join(text.split()))

    rows = [[escaped(cell) for cell in row] for row in [table.header, *table.rows]]
    body = tabulate(rows, "firstrow", "pipe", colalign=_alignment(table), disable_numparse=True)
    return f"**{escaped(table.caption)}**\n\n{body}\n"


def latex(table: Table) -> str:
    """A table in LaTeX, for the booktabs package."""
    symbols = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    symbols |= {"±": r"$\pm$", "<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "*": "{*}", "†": r"\dag{}"}
    symbols |= {symbol: "\\" + symbol for symbol in "&%$#_{}"}

    def escaped(text: str) -> str:
        return " ".join(text.split()).translate(str.maketrans(symbols))

    header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in [table.header, *table.rows])
    columns = "".join(side[0] for side in _alignment(table))
    lines = [r"\begin{table}", r"\centering", rf"\caption{{{escaped(table.caption)}}}"]
    lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", r"\end{table}", ""])


def _alignment(table: Table) -> list[str]:
    return ["left" if column < table.text_columns else "right" for column in range(len(table.header))]


def _summary_rows(comparison: Comparison) -> list[dict[str, Any]]:
    """A row for each arm in each condition, then one for each average over conditions."""
    shared: dict[str, Any] = {"split": comparison.split, "metric": comparison.metric}
    rows, masks = {}, mask_metrics(run for arm in comparison.arms for run in arm.runs.values())
    for arm in comparison.arms:
        row = {**dict(arm.condition), "arm": arm.name, "settings": _chosen(arm), **shared}
        row |= {"seeds": len(arm.runs), "missing": len(arm.missing)}
        for metric in (*METRICS, *masks):
            row[f"{metric}_mean"], row[f"{metric}_sd"] = mean_and_spread(arm.scores(comparison.split, metric))
        row |= dict.fromkeys(_GAIN_COLUMNS.split()) | {"collapsed_runs": arm.collapsed}
        rows[arm.name, arm.condition, False] = row | {figure: arm.weakest(figure) for figure in (RANK, RATIO)}
    for gain in comparison.gains:
        estimate = gain.estimate
        values = [len(gain.differences), estimate.mean, *(estimate.interval or (None, None))]
        values += [*(gain.image_interval or (None, None)), estimate.adjusted_p]
        row = {**dict(gain.condition), "arm": gain.name, **shared, "collapsed_runs": gain.collapsed}
        rows.setdefault((gain.name, gain.condition, gain.averaged), row).update(
            zip(
                _GAIN_COLUMNS.split(),
                [*values, estimate.verdict, smallest_gain(gain, comparison)],
                strict=True,
            )
        )
    return list(rows.values())


def _run_rows(comparison: Comparison, folder: Path) -> list[dict[str, Any]]:
    rows = []
    for arm in comparison.arms:
        for seed in sorted({*arm.runs, *arm.missing}):
            row = {**dict(arm.condition), "arm": arm.name, "seed": seed, "problem": arm.missing.get(seed, "")}
            if run := arm.runs.get(seed):
                row |= {
                    f"{split}_{key}": own.metric(key)
                    for split, own in run.scores.items()
                    for key in (*METRICS, *mask_metrics([run]))
                }
                row["folder"] = os.path.relpath(run.folder, folder)
                row["collapsed"] = " ".join(run.summary.collapsed)
                row |= {figure: run.weakest(figure) for figure in (RANK, RATIO)}
            rows.append(row)
    return rows


def _chosen(arm: Arm) -> str:
    return "".join(settings_text(trial.settings) for trial in arm.trials if trial.chosen)


def _csv(rows: list[dict[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, float):
            return f"{value:.6g}"
        return spreadsheet_text(value) if isinstance(value, str) else value

    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*map(cell, columns), "format_version"])
    writer.writerows([*(cell(row.get(column)) for column in columns), FORMAT_VERSION] for row in rows)
    return text.getvalue()
