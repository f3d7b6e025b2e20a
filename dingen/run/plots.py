"""Drawing a chart, given as plain data, as an SVG image."""

import io
from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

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


def draw(chart: Mapping[str, Any]) -> bytes:
    """Return the SVG of a chart with the fields of `dingen.Chart`."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(5.0, 3.2), layout="constrained")
        axes = figure.subplots()
        bars = [series for series in chart["series"] if series["style"] == "bars"]
        for index, series in enumerate(chart["series"]):
            colour = f"C{index if series.get('colour') is None else series['colour']}"
            if series["style"] == "bars":
                width = 0.8 / len(bars)
                places = np.arange(len(series["x"]))
                shift = (bars.index(series) - (len(bars) - 1) / 2) * width
                axes.bar(places + shift, series["y"], width, label=series["label"], color=colour)
                stride = -(-len(places) // _MOST_TICKS)
                axes.set_xticks(places[::stride], series["x"][::stride])
            else:
                few = series["style"] == "line" and len(series["x"]) < _FEW_POINTS
                marks: Any = _MARKS[series["style"]] | ({"marker": "."} if few else {})
                axes.plot(series["x"], series["y"], label=series["label"], color=colour, **marks)
        axes.set(title=chart["title"], xlabel=chart["x_label"], ylabel=chart["y_label"])
        if (labelled := sum(bool(series["label"]) for series in chart["series"])) > 1:
            figure.legend(
                loc="outside lower center", ncols=min(labelled, 5), frameon=False, columnspacing=1.0
            )
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()
