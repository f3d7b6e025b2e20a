"""A comparison as one page with tables, learning curves and performance profiles."""

from collections.abc import Iterator
from functools import partial
from html import escape
from typing import Any

import numpy as np

from dingen.report.comparison import Comparison
from dingen.report.page import gallery, page
from dingen.report.tables import notes, tables
from dingen.utils.statistics import bootstrap_interval, share_above
from dingen.utils.text import printable

_THRESHOLDS = 121


def as_html(comparison: Comparison) -> str:
    """Return a page that needs nothing else to open."""
    body = ["<h1>Comparison of runs</h1>"]
    for table in tables(comparison):
        html = table.render("unsafehtml", lambda name: escape(printable(name)))
        body += [f"<h2>{table.title}</h2>", f'<div class="wide">{html}</div>']
    body += [f'<p class="facts">{escape(note)}</p>' for note in notes(comparison, with_scale=True)]
    body += [
        "<h2>Learning curves</h2>",
        '<p class="facts">The mean over seeds, shaded from the worst to the best.</p>',
    ]
    body.append(gallery(list(_curves(comparison))))
    if comparison.complete_methods:
        caption = "The share of all runs that score above each level, shaded by its 95% bootstrap interval."
        body += [
            "<h2>Performance profiles</h2>",
            f'<p class="facts">{caption}</p>',
            gallery([_profiles(comparison)]),
        ]
    return page("Comparison of runs", body)


def _curves(comparison: Comparison) -> Iterator[dict[str, Any]]:
    for dataset in comparison.datasets:
        series = []
        for colour, method in enumerate(comparison.methods):
            curves = [run.curve() for run in comparison.groups.get((dataset, method), ())]
            if steps := sorted(set.intersection(*map(set, curves))) if curves else ():
                scores = np.array([[curve[step] for step in steps] for curve in curves])
                series.append(_shaded(method, colour, steps, scores.mean(0), (scores.min(0), scores.max(0))))
        yield _chart(dataset, "training iteration", "score", series)


def _profiles(comparison: Comparison) -> dict[str, Any]:
    strata = {method: comparison.strata(method) for method in comparison.complete_methods}
    every = np.concatenate([stratum for method in strata.values() for stratum in method])
    margin = 0.03 * max(np.ptp(every), 100.0)
    thresholds = np.linspace(min(every.min() - margin, 0.0), every.max() + margin, _THRESHOLDS)
    profile = partial(share_above, thresholds=thresholds)
    series = [
        _shaded(
            m,
            comparison.methods.index(m),
            thresholds,
            profile(np.concatenate(method_strata)),
            bootstrap_interval(method_strata, profile),
        )
        for m, method_strata in strata.items()
    ]
    return _chart("All datasets", "normalised score", "share of runs above it", series)


def _shaded(
    label: str, colour: int, x: Any, y: np.ndarray, band: tuple[np.ndarray, np.ndarray]
) -> dict[str, Any]:
    return {"label": printable(label), "x": x, "y": y, "band": band, "style": "line", "colour": colour}


def _chart(title: str, x_label: str, y_label: str, series: list[dict[str, Any]]) -> dict[str, Any]:
    return dict(title=printable(title), x_label=x_label, y_label=y_label, series=series, legend=True)
