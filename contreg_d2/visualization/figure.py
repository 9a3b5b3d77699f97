"""One image as seen by each checkpoint: detections above, and a row for each feature map below."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Polygon, Rectangle

from contreg_d2.files import replacing
from contreg_d2.report.plots import make_printable

from .probe import KINDS, View

_STYLES: dict[str, dict[str, Any]] = {
    "found": {"edgecolor": "#56b4e9", "linestyle": "--"},
    "missed": {"edgecolor": "#f0e442", "linestyle": "--"},
    "correct": {"edgecolor": "#00d68f", "linestyle": "-"},
    "false alarm": {"edgecolor": "#ff5a36", "linestyle": "-"},
}
_LEGEND = {"found": "truth, found", "missed": "truth, missed", "correct": "correct detection"}
_WINDOW: dict[str, Any] = {"edgecolor": "#cc79a7", "linestyle": ":"}
_COLOUR_MAPS = {"features": "viridis", "roughness": "magma", "weights": "cividis", "discrepancy": "magma"}
_WIDTH, _ROW_HEIGHT = 14.0, 1.9


def save_figure(title: str, views: Sequence[View], path: Path) -> None:
    """Write `draw_figure` as a PNG file."""
    with mpl.rc_context({"text.parse_math": False, "font.size": 9}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = draw_figure(title, views)
        make_printable(figure)
        with replacing(path) as stream:
            figure.savefig(stream, format="png", dpi=100)


def draw_figure(title: str, views: Sequence[View]) -> Figure:
    """One image as each view shows it: the detections above, and below them the input beside its maps."""
    width, height = views[0].extent
    heights = [min(5.0, _WIDTH / len(views) * height / width) + 0.8, _ROW_HEIGHT * len(views[0].maps)]
    figure = Figure(figsize=(_WIDTH, sum(heights) + 0.3), layout="constrained")
    figure.suptitle(title, fontsize=12)
    above, below = figure.subfigures(2, 1, height_ratios=heights, squeeze=False)[:, 0]
    lettered = dict(zip(ascii_uppercase, views, strict=False))
    panels = above.subplots(1, len(lettered), squeeze=False)[0]
    for axes, (letter, view) in zip(panels, lettered.items(), strict=True):
        _draw_detections(axes, letter, view)
    styles = {_LEGEND.get(outcome, outcome): style for outcome, style in _STYLES.items()}
    if any(view.window != (0, 0, *view.extent) for view in views):
        styles["the tile shown below"] = _WINDOW
    keys = [Rectangle((0, 0), 1, 1, facecolor="0.3", linewidth=2, **style) for style in styles.values()]
    above.legend(keys, list(styles), loc="outside lower center", ncols=len(keys), frameon=False)
    _draw_maps(below, lettered)
    return figure


def _draw_detections(axes: Axes, letter: str, view: View) -> None:
    width, height = view.extent
    axes.imshow(view.preview, cmap="gray", vmin=0, vmax=255, extent=(0, width, height, 0))
    for ring in view.outlines:
        axes.add_patch(Polygon(ring, fill=False, edgecolor="white", linewidth=0.7))
    for outcome, marks in view.marks.items():
        for box, text in marks:
            _outline(axes, box, _STYLES[outcome])
            if text:
                # A truth's name goes under its box, clear of that of a detection in the same place.
                y, side = (box[3], "top") if outcome == "missed" else (box[1], "bottom")
                if not 0.04 * height < y < 0.96 * height:
                    side = "top" if y < height / 2 else "bottom"
                tag = {"facecolor": _STYLES[outcome]["edgecolor"], "linewidth": 0, "pad": 1}
                x, end = (box[0], "left") if box[0] < 0.75 * width else (box[2], "right")
                axes.text(x, y, text, va=side, ha=end, fontsize=8, bbox=tag, clip_on=True)
    if view.window != (0, 0, width, height):
        _outline(axes, np.array(view.window), _WINDOW)
    counts = {outcome: len(marks) for outcome, marks in view.marks.items()}
    axes.set_title(
        f"{letter}: {view.label}\n{f'{view.verdict.upper()}. ' if view.verdict else ''}"
        f"Found: {counts['found']}, missed: {counts['missed']}, false alarms: {counts['false alarm']}"
    )
    axes.set_axis_off()


def _draw_input(axes: Axes, title: str, view: View) -> None:
    x0, y0, x1, y1 = view.window
    axes.imshow(view.crop, cmap="gray", vmin=0, vmax=255, extent=(x0, x1, y1, y0))
    for box, _ in [*view.marks["found"], *view.marks["missed"]]:
        _outline(axes, box, {"edgecolor": "white", "linestyle": ":", "linewidth": 0.8})
    axes.set(xlim=(x0, x1), ylim=(y1, y0))
    axes.set_title(title, fontsize=9)


def _outline(axes: Axes, box: np.ndarray, style: dict[str, Any]) -> None:
    axes.add_patch(
        Rectangle((box[0], box[1]), *(box[2:] - box[:2]), fill=False, **{"linewidth": 1.6, **style})
    )


def _draw_maps(figure: SubFigure, views: dict[str, View]) -> None:
    """The panels of one kind in one row share their colour scale."""
    names = list(next(iter(views.values())).maps)
    columns = [
        (kind, letter)
        for kind in KINDS
        for letter, view in views.items()
        if any(kind in kinds for kinds in view.maps.values())
    ]
    # Checkpoints of one tile size see the same input, which is then shown once.
    inputs = {view.window: letter for letter, view in reversed(views.items())}
    columns = [*(("input", letter) for letter in sorted(inputs.values())), *columns]
    for name, row in zip(names, figure.subplots(len(names), len(columns), squeeze=False), strict=True):
        panels = dict(zip(columns, row, strict=True))
        for axes in row:
            axes.set_axis_off()
        for letter in inputs.values():
            title = f"{letter}: input" if len(inputs) > 1 else "input"
            _draw_input(panels["input", letter], title, views[letter])
        for kind in KINDS:
            maps = {
                letter: view.maps[name][kind] for letter, view in views.items() if kind in view.maps[name]
            }
            if not maps:
                continue
            scale = Normalize(0, 1 if kind == "weights" else max(map(np.nanmax, maps.values())))
            for letter, values in maps.items():
                image = panels[kind, letter].imshow(values, cmap=_COLOUR_MAPS[kind], norm=scale)
                panels[kind, letter].set_title(f"{letter}: {name} {kind}", fontsize=9)
            figure.colorbar(image, cax=panels[kind, letter].inset_axes((1.04, 0, 0.06, 1)))
