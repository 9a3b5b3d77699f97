"""Puts tables and plots together as self-contained HTML pages."""

import base64
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from tqdm import tqdm

from contreg_d2.errors import UserError
from contreg_d2.evaluation.paired import RESAMPLES, ChangeKind, Evaluated
from contreg_d2.evaluation.results import MASK_METRICS, Results
from contreg_d2.evaluation.wording import (
    DIFFERENCE_HEADER,
    difference_rows,
    leak_findings,
    part_cautions,
    part_findings,
    rule_text,
    stored_rule_findings,
)
from contreg_d2.files import replacing, write_csv, write_text
from contreg_d2.runs.finished import Run
from contreg_d2.runs.folder import RunFolder

from . import plots, tables
from .comparison import Arm, Comparison, condition_text, marked, settings_text
from .exports import report_output, write_exports
from .findings import cautions, findings, sensitivity_table
from .pictures import draw_change, gallery_cards

_ALONE = {"": {"color": "#0072b2"}}
_PICTURES_IN_PAGE = 24  # of each kind of change. The page links to the others.
_CHANGE_COLUMNS = (
    "split image truth change verdict_a verdict_b top_score_a top_score_b error_a error_b picture"
)
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(
    base64=lambda text: base64.b64encode(text.encode()).decode(),
    marked=marked,
    number=tables.number,
    settings=settings_text,
)


def write_run_report(run_dir: Path) -> Path:
    """Write `report.html` into the folder of a finished run, and return its path."""
    run = Run(run_dir)
    model = _model_section(run)
    return _write_page(
        run_dir,
        "run.html",
        title=f"Run {run_dir.resolve().name}",
        run=run,
        model=model,
        sources=tables.source_table(run),
        config_text=run.files.config.read_text(encoding="utf-8"),
        curves=_curve_plots([Arm("", {0: run})], model["split"], "AP50", _ALONE),
    )


def write_evaluation_report(evaluated: Evaluated) -> Path:
    """Write `report.html` for one or two models that `evaluate_models` scored, and return its path.

    For two models, changes.csv and the pictures in changes/ go with it.
    """
    models = []
    for weights, folder in evaluated.models:
        run = Run(folder)
        model = _model_section(run)
        curve = plots.precision_recall([Arm("", {0: run})], model["split"], _ALONE)
        models.append(model | {"weights": weights, "precision": curve})
    return _write_page(
        evaluated.folder,
        "evaluation.html",
        title=f"{'Two models' if len(models) > 1 else 'A model'} on {evaluated.data.name}",
        evaluated=evaluated,
        changes=_write_changes(evaluated) if evaluated.gate else {},
        in_page=_PICTURES_IN_PAGE,
        models=models,
        differences=[
            tables.Table(f"On {split}", DIFFERENCE_HEADER, difference_rows(own))
            for split, own in evaluated.differences.items()
        ],
        resamples=RESAMPLES,
    )


def write_comparison(runs: Mapping[str, Sequence[Path]], output_dir: Path, baseline: str) -> Path:
    """Compare finished runs with those of the arm `baseline`. `runs` gives each arm's folders, one a seed."""
    if baseline not in runs:
        raise UserError(f"the baseline {baseline} is not one of the arms: {', '.join(runs)}")
    arms = []
    for name, folders in runs.items():
        by_seed: dict[int, Run] = {}
        for run in (Run(Path(folder)) for folder in folders):
            first = by_seed.setdefault(run.config["SEED"], run)
            if first is not run:
                raise UserError(
                    f"{first.folder} and {run.folder} have the same SEED; an arm needs one run a seed"
                )
        arms.append(Arm(name, by_seed))
    return write_report(Comparison(f"Comparison with {baseline}", arms, baseline), output_dir)


def write_report(comparison: Comparison, output_dir: Path) -> Path:
    """Write `report.html`, with its tables and its plots of gains as files of their own."""
    with report_output(output_dir).writing() as stage:
        _write_report(comparison, stage, output_dir)
    return RunFolder(output_dir).report


def _write_report(comparison: Comparison, folder: Path, home: Path) -> None:
    styles = plots.arm_styles(comparison.arm_names)
    gain_table = tables.gain_table(comparison) if comparison.gains else None
    score_tables = list(filter(None, [tables.overview_table(comparison), tables.score_table(comparison)]))
    sensitivity, collapse = sensitivity_table(comparison), tables.collapse_table(comparison)
    write_exports(
        comparison, list(filter(None, [gain_table, *score_tables, collapse, sensitivity])), folder, home
    )
    gain_plots = {
        "gains": plots.gains(comparison, styles),
        "gain_against_fraction": plots.gain_against_fraction(comparison, styles),
    }
    for name, svg in gain_plots.items():
        if svg:
            write_text(folder / f"{name}.svg", svg)
    searched = [arm for arm in comparison.arms if arm.trials]
    _write_page(
        folder,
        "comparison.html",
        relative=lambda path: Path(os.path.relpath(path, home)).as_posix(),  # where the page will lie
        title=comparison.title,
        comparison=comparison,
        findings=findings(comparison),
        cautions=cautions(comparison),
        resamples=RESAMPLES,
        gain_table=gain_table,
        sensitivity=sensitivity,
        collapse=collapse,
        gain_plots=gain_plots,
        score_tables=score_tables,
        searches=[(arm, tables.search_table(arm, comparison.metric)) for arm in searched],
        conditions=[
            _condition_section(comparison, arms, styles)
            for arms in comparison.conditions.values()
            if any(arm.runs for arm in arms)
        ],
    )


def _write_changes(evaluated: Evaluated) -> dict[ChangeKind, list[dict[str, Any]]]:
    """Write changes.csv and a picture for each of its rows. Returns what the page shows, by kind."""
    shown: dict[ChangeKind, list[dict[str, Any]]] = {kind: [] for kind in ChangeKind}
    rows = []
    progress = tqdm(evaluated.changes, desc="drawing", unit="image", delay=2, leave=False, disable=None)
    for number, change in enumerate(progress, 1):
        jpeg, cards = draw_change(change, evaluated.pipelines), shown[change.kind]
        source = name = f"changes/{number:05}.jpg" if jpeg else ""
        if jpeg:
            with replacing(evaluated.folder / name) as stream:
                stream.write(jpeg)
            if len(cards) < _PICTURES_IN_PAGE:
                source = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
        cards.append({"change": change, "source": source})
        truth, (a, b) = "defective" if change.defective else "good", (change.a, change.b)
        verdicts = [a.outcome, b.outcome, round(a.top_score, 4), round(b.top_score, 4), a.reason, b.reason]
        rows.append([change.split, change.record.name, truth, change.kind, *verdicts, name])
    write_csv(RunFolder(evaluated.folder).changes, _CHANGE_COLUMNS.split(), rows)
    return {kind: cards for kind, cards in shown.items() if cards}


def _model_section(run: Run) -> dict[str, Any]:
    split = list(run.scores)[-1]
    return {
        "split": split,
        "boxes": any(scores.AP is not None for scores in run.scores.values()),
        "tables": [*tables.run_tables(run), tables.confusion_table(f"Confusion on {split}", [run], split)],
        "parts": _part_section(run.scores),
        "cards": gallery_cards(run.files),
        "labels": run.files.labels,
    }


def _condition_section(comparison: Comparison, arms: list[Arm], styles: plots.Styles) -> dict[str, Any]:
    split, metric = comparison.split, comparison.metric
    metric = "AP" if metric in MASK_METRICS else metric  # training's curves and the classes are of boxes
    return {
        "name": condition_text(arms[0].condition),
        "curves": _curve_plots(arms, split, metric, styles),
        "classes": tables.class_table(arms, comparison.baseline_of(arms[0]), split, metric),
        "confusions": [
            tables.confusion_table(marked(arm.name, arm.collapsed), list(arm.runs.values()), split)
            for arm in arms
            if arm.runs and arm not in comparison.mismatched
        ],
    }


def _curve_plots(arms: list[Arm], split: str, metric: str, styles: plots.Styles) -> dict[str, str | None]:
    return {
        "learning": plots.learning_curves(arms, metric, styles),
        "collapse": plots.collapse_curves(arms, styles),
        "precision": plots.precision_recall(arms, split, styles),
    }


def _write_page(folder: Path, template: str, **values: Any) -> Path:
    path = RunFolder(folder).report
    write_text(path, _TEMPLATES.get_template(template).render(values))
    return path


def _part_section(results: Results) -> dict[str, Any] | None:
    """For the last split, with all splits in the first table. None if the part rates are not known."""
    by_split = {split: scores.parts for split, scores in results.items() if scores.parts}
    if not by_split:
        return None
    split, parts = list(by_split.items())[-1]
    said, notes = part_findings(parts, split), [*part_cautions(parts, split), *leak_findings(results)]
    if parts.rule is None:
        return {"findings": [], "cautions": [*said, *notes], "rule": [], "tables": [], "curve": None}
    rule = [rule_text(parts.rule), *stored_rule_findings(results[split], split)]
    if not parts.rule.passes_below:
        notes.insert(0, rule.pop(0))
    shown = {"tables": tables.part_tables(by_split), "curve": plots.rate_curves(parts)}
    return {"findings": said, "cautions": notes, "rule": rule, **shown}
