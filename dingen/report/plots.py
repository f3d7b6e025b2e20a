"""Drawing a chart, given as plain data, as an SVG image."""

import io
import textwrap
import warnings
from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_STYLE: Any = {
    "text.parse_math": False,  # A name with dollar signs is still a name.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "svg.hashsalt": "dingen",
}
_MARKS: dict[str, dict[str, Any]] = {
    "line": {"linewidth": 1.4},
    "dashed": {"linewidth": 1.0, "linestyle": "--"},
    "points": {"linestyle": "", "marker": "o", "markersize": 5},
}
_MOST_TICKS = 12
_FEW_POINTS = 25
_LINE_CHARACTERS = 56


def draw(chart: Mapping[str, Any]) -> bytes:
    """Return the SVG of a chart with the fields of `dingen.Chart`. A series may have a `band` to shade."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=(5.0, 3.2), layout="constrained")
        axes = figure.subplots()
        labelled: list[tuple[Any, str]] = []
        bars = [series for series in chart["series"] if series["style"] == "bars"]
        for index, series in enumerate(chart["series"]):
            colour = f"C{index if series.get('colour') is None else series['colour']}"
            if series["style"] == "bars":
                width = 0.8 / len(bars)
                places = np.arange(len(series["x"]))
                shift = (bars.index(series) - (len(bars) - 1) / 2) * width
                mark: Any = axes.bar(places + shift, series["y"], width, color=colour)
                stride = -(-len(places) // _MOST_TICKS)
                axes.set_xticks(places[::stride], series["x"][::stride])
            else:
                few = series["style"] == "line" and len(series["x"]) < _FEW_POINTS
                marks: Any = _MARKS[series["style"]] | ({"marker": "."} if few else {})
                (mark,) = axes.plot(series["x"], series["y"], color=colour, **marks)
                if series.get("band") is not None:
                    axes.fill_between(series["x"], *series["band"], color=colour, alpha=0.15, linewidth=0)
            labelled += [(mark, series["label"])] if series["label"] else []
        if not bars and all(_is_whole(series["x"]) for series in chart["series"]):
            axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        title = textwrap.fill(chart["title"], _LINE_CHARACTERS, max_lines=2)
        axes.set(title=title, xlabel=chart["x_label"], ylabel=chart["y_label"])
        if len(labelled) > (0 if chart.get("legend") else 1):
            _add_legend(figure, labelled)
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()


def _is_whole(places: Any) -> bool:
    return all(isinstance(place, int | float) and place % 1 == 0 for place in places)


def _add_legend(figure: Figure, labelled: list[tuple[Any, str]]) -> None:
    """Put as many labels side by side as fit, and make the figure taller by the lines that they take."""
    labels = [textwrap.fill(label, _LINE_CHARACTERS, max_lines=2) for _, label in labelled]
    columns = max(1, min(len(labels), 5, (_LINE_CHARACTERS + 20) // (max(map(len, labels)) + 7)))
    lines = sum(label.count("\n") + 1 for label in labels) / columns
    figure.set_figheight(figure.get_figheight() + 0.19 * max(lines - 2, 0))
    marks = [mark for mark, _ in labelled]
    figure.legend(marks, labels, loc="outside lower center", ncols=columns, frameon=False, columnspacing=1.0)
