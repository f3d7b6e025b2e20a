"""Drawing a chart, given as plain data, as an SVG image."""

import io
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from dingen.utils.text import printable

Data: TypeAlias = Mapping[str, Any]

_STYLE: Any = {
    "text.parse_math": False,  # A name with dollar signs is still a name.
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "svg.hashsalt": "dingen",
    "svg.fonttype": "none",  # The browser then draws the text, and has fonts for more scripts.
}
_INK = "#24292f"
_MARKS: dict[str, dict[str, Any]] = {
    "line": {"linewidth": 1.4},
    "dashed": {"linewidth": 1.0, "linestyle": "--"},
    "points": {"linestyle": "", "marker": "o", "markersize": 6, "mec": _INK, "mew": 0.7},
    "dots": {"linestyle": "", "marker": "o", "markersize": 3.5, "mew": 0, "alpha": 0.7},
}
_LEVELS = "--", "-", ":"
_PAIRS = matplotlib.color_sequences["tab20"]
_COLOURS = [*_PAIRS[::2], *_PAIRS[1::2]]
_MOST_TICKS = 20
_FEW_POINTS = 25
_LINE_CHARACTERS = 56
_NAME_CHARACTERS = 24


def draw(chart: Data) -> bytes:
    """Return the SVG of a chart with the fields of `dingen.Chart`.

    A comparison's charts may also have a series of the style "rows", which are bars on their side with a
    `colour` and the `seeds` of each, and `levels`, which are (label, value, dash) of lines across the chart.
    """
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        image = io.BytesIO()
        as_figure(chart).savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()


def as_figure(chart: Data) -> Figure:
    """Lay the chart out."""
    figure = Figure(figsize=(5.0, 3.2), layout="constrained")
    axes = figure.subplots()
    title = textwrap.fill(printable(chart["title"]), _LINE_CHARACTERS, max_lines=2)
    axes.set(xlabel=printable(chart["x_label"]), ylabel=printable(chart["y_label"]))
    figure.suptitle(title, fontsize=10.5)
    bars, rows = ([s for s in chart["series"] if s["style"] == style] for style in ("bars", "rows"))
    shading = _shading(axes, chart)
    labelled: list[tuple[Any, str]] = []
    for index, series in enumerate(chart["series"]):
        if series["style"] == "rows":
            _draw_rows(axes, series, [value for _, value, _ in chart.get("levels", ())])
            continue
        colour = _colour(index if series.get("colour") is None else series["colour"])
        if series["style"] == "bars":
            mark: Any = _draw_bars(axes, series, bars, colour)
        elif shading and series.get("shades") is not None:
            mark = _draw_shaded(axes, series, shading)
        else:
            mark = _draw_line(axes, series, colour)
        labelled += [(mark, series["label"])] if series["label"] else []
    for label, value, dash in chart.get("levels", ()):
        across = axes.axvline if rows else axes.axhline
        labelled.append((across(value, color="#57606a", linewidth=1.0, linestyle=_LEVELS[dash]), label))
    if not (bars or rows) and all(_is_whole(series["x"]) for series in chart["series"]):
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    if len(labelled) > (0 if chart.get("legend") else 1):
        _add_legend(figure, labelled)
    return figure


def _colour(number: int) -> Any:
    return _COLOURS[number % len(_COLOURS)]


def _floor(values: Sequence[float]) -> float:
    """Return where bars start. From zero, the worst of some negative returns would have the longest bar."""
    finite = [value for value in values if np.isfinite(value)]
    lowest, highest = min(finite, default=0.0), max(finite, default=0.0)
    return 0.0 if lowest >= 0 else lowest - 0.15 * (max(highest, 0.0) - lowest)


def _ends(series: Data) -> list[float]:
    band = series.get("band")
    return [*series["y"], *(() if band is None else (*band[0], *band[1]))]


def _draw_bars(axes: Axes, series: Data, bars: list[Data], colour: Any) -> Any:
    floor, width = _floor([value for other in bars for value in _ends(other)]), 0.8 / len(bars)
    places = np.arange(len(series["x"]))
    centres = places + (bars.index(series) - (len(bars) - 1) / 2) * width
    mark = axes.bar(centres, np.subtract(series["y"], floor), width, floor, color=colour)
    if series.get("band") is not None:
        axes.vlines(centres, *series["band"], color=_INK, linewidth=1.2)
    stride = -(-len(places) // _MOST_TICKS)
    names = [_shortened(str(name)) for name in series["x"][::stride]]
    is_crowded = len(names) * (max(map(len, names)) + 1) > _LINE_CHARACTERS
    slant: Any = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    axes.set_xticks(places[::stride], names, **slant)
    axes.grid(visible=False, axis="x")
    return mark


def _draw_rows(axes: Axes, series: Data, levels: list[float]) -> None:
    seeds = [score for scores in series["seeds"] for score in scores]
    floor, places = _floor([*_ends(series), *seeds, *levels]), np.arange(len(series["x"]))
    colours = list(map(_colour, series["colour"]))
    axes.barh(places, np.subtract(series["y"], floor), 0.65, floor, color=colours, alpha=0.85)
    axes.hlines(places, *series["band"], color=_INK, linewidth=1.2)
    axes.plot(seeds, np.repeat(places, list(map(len, series["seeds"]))), "o", color=_INK, markersize=2.5)
    names = [textwrap.fill(printable(name), _NAME_CHARACTERS, max_lines=3) for name in series["x"]]
    axes.set_yticks(places, names)
    axes.set_ylim(len(places) - 0.4, -0.6)
    axes.grid(visible=False, axis="y")
    lines = max(name.count("\n") + 1 for name in names)
    assert isinstance(axes.figure, Figure)
    axes.figure.set_figheight(1.4 + len(places) * (0.14 + 0.14 * lines))


def _draw_line(axes: Axes, series: Data, colour: Any) -> Any:
    few = series["style"] == "line" and len(series["x"]) < _FEW_POINTS
    marks: Any = _MARKS[series["style"]] | ({"marker": "."} if few else {})
    (mark,) = axes.plot(series["x"], series["y"], color=colour, **marks)
    if series.get("band") is not None:
        axes.fill_between(series["x"], *series["band"], color=colour, alpha=0.15, linewidth=0)
    return mark


def _shading(axes: Axes, chart: Data) -> ScalarMappable | None:
    """Put the shades of all series on one scale, and show it."""
    if not (shades := [shade for series in chart["series"] for shade in series.get("shades") or ()]):
        return None
    scale = ScalarMappable(Normalize(min(shades), max(shades)), "viridis")
    axes.figure.colorbar(scale, ax=axes, label=printable(chart.get("shade_label", "")))
    return scale


def _draw_shaded(axes: Axes, series: Data, scale: ScalarMappable) -> Line2D:
    marks = _MARKS["dots" if series["style"] == "dots" else "points"]
    colours, area = scale.to_rgba(np.asarray(series["shades"])), marks["markersize"] ** 2
    axes.scatter(series["x"], series["y"], area, colours, edgecolors=_INK, linewidths=marks["mew"])
    return Line2D([], [], color="#8c959f", **marks)


def _shortened(name: str) -> str:
    """Cut the middle out of a long name, since names tend to differ at one end."""
    name, half = printable(name), _NAME_CHARACTERS // 2
    return name if len(name) <= _NAME_CHARACTERS else f"{name[: half - 1]}…{name[-half:]}"


def _is_whole(places: Any) -> bool:
    return all(isinstance(place, int | float) and place % 1 == 0 for place in places)


def _add_legend(figure: Figure, labelled: list[tuple[Any, str]]) -> None:
    """Put as many labels side by side as fit, and make the figure taller by the lines that they take."""
    labels = [textwrap.fill(printable(label), _LINE_CHARACTERS, max_lines=2) for _, label in labelled]
    columns = max(1, min(len(labels), 5, (_LINE_CHARACTERS + 20) // (max(map(len, labels)) + 7)))
    lines = sum(label.count("\n") + 1 for label in labels) / columns
    figure.set_figheight(figure.get_figheight() + 0.19 * max(lines - 2, 0))
    marks = [mark for mark, _ in labelled]
    figure.legend(marks, labels, loc="outside lower center", ncols=columns, frameon=False, columnspacing=1.0)
