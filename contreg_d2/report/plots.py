"""The report's plots. Each returns an SVG document, or None if there is nothing to plot."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator, NullLocator

from contreg_d2.evaluation.matching import RECALL_LEVELS
from contreg_d2.evaluation.parts import Parts
from contreg_d2.files import printable
from contreg_d2.runs.finished import DETECTOR_LOSS, LEAST_RANK, LEAST_RATIO, RANK, RATIO, SCALE

from .comparison import (
    FRACTION_KEY,
    Arm,
    Comparison,
    Condition,
    Gain,
    condition_text,
    marked,
    without_fraction,
)

WIDTH = 10.0  # inches
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "svg.fonttype": "none",  # the browser sets the text, so any script shows
    "svg.hashsalt": "contreg",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}

Styles = Mapping[str, Mapping[str, Any]]  # how to draw each arm, by name
_Arguments = ParamSpec("_Arguments")
MAX_CLASS_PANELS = 11
_MAX_POINTS = 100
_COLLAPSE_NAMES = {RANK: "effective rank", RATIO: "gradient ratio", SCALE: "scale"}
# Okabe and Ito's colours for colour-blind readers come first.
_COLOURS = ("#333333", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294")
_ESCAPE, _REJECT = "#d55e00", "#0072b2"
_DASHES = ("-", "--", ":", "-.")


def make_printable(figure: Figure) -> None:
    """Replace the characters in a figure's texts that fonts or XML cannot take."""
    for text in figure.findobj(Text):
        text.set_text(printable(text.get_text()))


def as_svg(draw: Callable[_Arguments, Figure | None]) -> Callable[_Arguments, str | None]:
    """Make a function that draws a figure, or None, return an SVG document, or None."""

    @wraps(draw)
    def render(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> str | None:
        with mpl.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            figure = draw(*args, **kwargs)
            if figure is None:
                return None
            make_printable(figure)
            text = io.StringIO()
            figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
            return printable(text.getvalue())  # tick labels are set only while drawing

    return render


def panel_grid(
    titles: Sequence[str], legend: Styles, per_row: int, **shared: Any
) -> tuple[Figure, list[Axes]]:
    """A figure with a panel for each title, under one legend. `shared` goes to `subplots`."""
    columns, rows = min(per_row, len(titles)), -(-len(titles) // per_row)
    legend_columns = max(1, min(6, 95 // (8 + max(map(len, legend), default=0))))
    legend_rows = -(-len(legend) // legend_columns)
    size = (min(WIDTH, 7.0 * columns), 0.3 + rows * (2.1 if per_row > 3 else 2.7) + 0.22 * legend_rows)
    figure = Figure(figsize=size, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for index, spare in enumerate(axes[len(titles) :], start=len(titles)):
        spare.remove()
        axes[index - columns].tick_params(labelbottom=True)
    for panel, title in zip(axes, titles, strict=False):
        panel.set_title(title if len(title) <= 36 else title[:35] + "…")
    if legend:
        handles = [Line2D([], [], lw=2, **style) for style in legend.values()]
        figure.legend(handles, list(legend), loc="outside upper center", ncols=legend_columns)
    return figure, axes[: len(titles)]


def arm_styles(names: Sequence[str]) -> Styles:
    """A colour and a dash for each arm."""
    return {
        name: {"color": _COLOURS[index % len(_COLOURS)], "ls": _DASHES[index // len(_COLOURS) % len(_DASHES)]}
        for index, name in enumerate(names)
    }


def _legend(names: Sequence[str], styles: Styles) -> Styles:
    return {name: styles[name] for name in names} if len(styles) > 1 else {}


@as_svg
def gains(comparison: Comparison, styles: Styles) -> Figure | None:
    """A row for each comparison, with its seeds and both of its intervals."""
    shown = [gain for gain in comparison.gains if gain.differences]
    if not shown:
        return None
    figure = Figure(figsize=(WIDTH, 1.1 + 0.32 * len(shown)), layout="constrained")
    panel = figure.subplots()
    seeds: dict[str, Any] = {"marker": "|", "ls": "", "ms": 9, "alpha": 0.6}
    images: dict[str, Any] = {"lw": 7, "alpha": 0.2, "solid_capstyle": "butt"}
    for row, gain in enumerate(shown):
        colour = styles[gain.name]["color"]
        for values, look in (
            (gain.image_interval or (), images),
            (gain.differences, seeds),
            (gain.estimate.interval or (), {}),
            ([np.mean(gain.differences)], {"marker": "o"}),
        ):
            panel.plot(values, [row] * len(values), color=colour, **look)
    labels = [
        ": ".join(filter(None, [condition_text(gain.condition), marked(gain.name, gain.collapsed)]))
        for gain in shown
    ]
    panel.set_yticks(range(len(shown)), labels)
    panel.set(ylim=(len(shown) - 0.4, -0.6), xlabel=f"Gain in {comparison.split} {comparison.metric}")
    panel.axvline(0, color="black", lw=0.8)
    panel.grid(False, axis="y")
    key = {
        "mean": {"marker": "o", "ls": ""},
        f"one {comparison.unit}": seeds,
        f"95 % over {comparison.unit}s": {},
        "95 % over images": images,
    }
    handles = [Line2D([], [], color="#333333", **look) for look in key.values()]
    figure.legend(handles, list(key), loc="outside upper center", ncols=len(key))
    return figure


@as_svg
def gain_against_fraction(comparison: Comparison, styles: Styles) -> Figure | None:
    """Each arm's gain at each training fraction, in a panel for each other condition."""
    fractions = sorted({dict(condition).get(FRACTION_KEY, 1) for condition in comparison.conditions})
    groups: dict[Condition, list[Gain]] = {}
    for gain in comparison.gains:
        if gain.differences:
            groups.setdefault(without_fraction(gain.condition), []).append(gain)
    if len(fractions) < 2 or not groups:
        return None
    names = comparison.arm_names[1:]
    figure, axes = panel_grid([*map(condition_text, groups)], _legend(names, styles), 3, sharey=True)
    for panel, members in zip(axes, groups.values(), strict=True):
        for index, name in enumerate(names):
            # Side by side, so that the intervals do not hide each other.
            shift = (index - (len(names) - 1) / 2) * 15 * min(np.diff(fractions)) / len(names)
            own = {100 * dict(g.condition)[FRACTION_KEY] + shift: g for g in members if g.name == name}
            means = [np.mean(own[x].differences) for x in sorted(own)]
            panel.plot(sorted(own), means, marker="o", ms=4, **styles[name])
            for x, gain in own.items():
                if gain.estimate.interval:
                    panel.plot([x, x], gain.estimate.interval, color=styles[name]["color"], lw=1)
        panel.axhline(0, color="black", lw=0.8)
        panel.set_xticks([100 * fraction for fraction in fractions])
    figure.supxlabel("Training images (%)", size=9)
    figure.supylabel(f"Gain in {comparison.split} {comparison.metric}", size=9)
    return figure


@as_svg
def learning_curves(arms: Sequence[Arm], metric: str, styles: Styles) -> Figure | None:
    """The validation score and the detector's own loss, against the iteration."""
    keys = {f"Val {metric}": f"val/{metric}", "Detector's training loss": DETECTOR_LOSS}
    return _curves(arms, keys, styles)


@as_svg
def collapse_curves(arms: Sequence[Arm], styles: Styles) -> Figure | None:
    """A row for each figure that was logged of the embeddings, and a column for each source."""
    runs = [run for arm in arms for run in arm.runs.values()]
    logged = [kind for kind in _COLLAPSE_NAMES if any(run.source_curves(kind) for run in runs)]
    sources = list(dict.fromkeys(name for kind in logged for run in runs for name in run.source_curves(kind)))
    keys = {f"{name}: {_COLLAPSE_NAMES[kind]}": f"{kind}/{name}" for kind in logged for name in sources}
    figure = _curves(arms, keys, styles, len(sources), sharey="row")
    if figure is None:
        return None
    for row, kind in enumerate(logged):
        panels = figure.axes[row * len(sources) : (row + 1) * len(sources)]
        limit = {RANK: LEAST_RANK, RATIO: LEAST_RATIO}.get(kind)
        values = np.concatenate(
            [line.get_ydata() for panel in panels for line in panel.lines] + [[limit or 0]]
        )
        # Whole decades, so that a figure that holds looks flat and the axis always has labels.
        decades = np.log10(values[values > 0]) if values.any() else np.zeros(1)
        for panel in panels:
            panel.set_ylim(10 ** np.floor(decades.min() - 0.01), 10 ** np.ceil(decades.max() + 0.01))
            panel.set_yscale("log")
            labels = (lambda y, _: f"{100 * y:g} %") if kind == RATIO else "{x:g}"
            panel.yaxis.set(major_formatter=labels, minor_locator=NullLocator())
            if limit:
                panel.axhline(limit, color="black", lw=0.8, ls=":")
    return figure


def _curves(
    arms: Sequence[Arm], keys: Mapping[str, str], styles: Styles, per_row: int = 3, **shared: Any
) -> Figure | None:
    """A panel for each logged value, with a thin line for each seed and a thick one for their mean."""
    arms = [arm for arm in arms if any(keys.values() & run.curves.keys() for run in arm.runs.values())]
    if not arms:
        return None
    figure, axes = panel_grid(list(keys), _legend([arm.name for arm in arms], styles), per_row, **shared)
    for panel, key in zip(axes, keys.values(), strict=True):
        for arm in arms:
            curves = [_thinned(run.curves[key]) for run in arm.runs.values() if key in run.curves]
            for curve in curves if len(curves) > 1 else ():
                panel.plot(*curve, lw=0.5, alpha=0.3, **styles[arm.name])
            if curves:
                steps = min((curve[0] for curve in curves), key=lambda steps: steps[-1])
                mean = np.mean([np.interp(steps, *curve) for curve in curves], axis=0)
                panel.plot(steps, mean, marker="o" if len(steps) < 8 else "", ms=3, **styles[arm.name])
        panel.set_xlabel("Iteration")
        panel.set_xlim(left=0)
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


def _thinned(curve: np.ndarray) -> np.ndarray:
    """Means of neighbouring points. The first point stays, since an embedding can collapse at once."""
    if curve.shape[1] <= _MAX_POINTS:
        return curve
    parts = np.array_split(curve[:, 1:], _MAX_POINTS - 1, axis=1)
    return np.column_stack([curve[:, 0], *(part.mean(1) for part in parts)])


@as_svg
def precision_recall(arms: Sequence[Arm], split: str, styles: Styles) -> Figure | None:
    """The mean over all classes, then the classes with the most boxes. Each line is a mean over seeds."""
    curves: dict[str, dict[str, list[np.ndarray]]] = {}
    boxes: dict[str, int] = {}
    for arm in arms:
        for scored in (run.evaluation(split) for run in arm.runs.values()):
            for label, curve in scored.matcher.precision_curves().items():
                curves.setdefault(arm.name, {}).setdefault(scored.class_names[label], []).append(curve)
                boxes[scored.class_names[label]] = len(scored.matcher.images_of_boxes(label))
    if not boxes:
        return None
    commonest = sorted(boxes, key=lambda name: -boxes[name])[:MAX_CLASS_PANELS]
    panels = [("All classes", list(boxes))] if len(boxes) > 1 else []
    panels += [(name, [name]) for name in boxes if name in commonest]
    legend = _legend(list(curves), styles)
    figure, axes = panel_grid([title for title, _ in panels], legend, 4, sharex=True, sharey=True)
    for panel, (_, members) in zip(axes, panels, strict=True):
        for name, by_class in curves.items():
            if lines := [curve for member in members for curve in by_class.get(member, [])]:
                panel.plot(100 * RECALL_LEVELS, 100 * np.mean(lines, axis=0), **styles[name])
        panel.set(xlim=(0, 100), ylim=(-2, 102), xticks=[0, 50, 100], yticks=[0, 50, 100])
    figure.supxlabel("Recall (%)", size=9)
    figure.supylabel("Precision (%)", size=9)
    return figure


@as_svg
def rate_curves(parts: Parts) -> Figure | None:
    """Each rate against the threshold and, where both are known, one against the other."""
    if parts.rule is None or len(parts.curve) < 2:
        return None
    thresholds = [point.threshold for point in parts.curve]
    escapes, rejects = ([getattr(p, name) for p in parts.curve] for name in ("escape_rate", "reject_rate"))
    lines = {"escape rate": (escapes, _ESCAPE), "stopped rate": (rejects, _REJECT)}
    lines = {name: line for name, line in lines.items() if None not in line[0]}
    legend = {name: {"color": colour} for name, (_, colour) in lines.items()}
    limits = {"fails from": (parts.rule.threshold, ":"), "passes below": (parts.rule.passes_below, "--")}
    if parts.rule.joined:
        del limits["fails from"]
    legend |= {name: {"color": "#333333", "ls": style} for name, (_, style) in limits.items()}
    figure, axes = panel_grid(["", ""][: len(lines)], legend, 2)
    for values, colour in lines.values():
        axes[0].plot(thresholds, values, color=colour, marker=".", ms=3)
    for limit, style in limits.values():
        axes[0].axvline(limit, color="#333333", ls=style)
    axes[0].set(xlabel="Suspicion" if parts.rule.joined else "Threshold", ylabel="Rate (%)", ylim=(-2, 102))
    axes[0].set_xlim(left=0)
    if len(lines) == 2:
        axes[1].plot(escapes, rejects, color="#333333", marker=".", ms=3, drawstyle="steps-post")
        at_the_rule = parts.escape_rate or 0, parts.stopped_rate or 0
        axes[1].plot(*at_the_rule, "o", color="#333333", ms=9, mfc="none", clip_on=False)
        axes[1].set(xlabel="Escape rate (%)", ylabel="Stopped rate (%)", xlim=(-2, 102), ylim=(-2, 102))
    return figure
