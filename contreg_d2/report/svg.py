"""What the report's plots share: their style, their grid of panels, and turning a figure into SVG."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from .text import printable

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
