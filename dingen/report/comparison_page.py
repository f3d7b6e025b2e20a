"""A comparison as one page: tables and charts of the results, and then the learning curves."""

from collections.abc import Iterator
from functools import partial
from html import escape
from typing import Any

import numpy as np

from dingen.report.comparison import Comparison, Pool
from dingen.report.page import facts, gallery, page
from dingen.report.references import ROWS
from dingen.report.tables import notes, tables, titled
from dingen.utils.statistics import bootstrap_interval, mean_interval, share_above
from dingen.utils.text import printable

_THRESHOLDS = 121


def as_html(comparison: Comparison) -> str:
    """Return a page that needs nothing else to open."""
    body = ["<h1>Comparison of runs</h1>"]
    for table in tables(comparison):
        html = table.render("unsafehtml", _as_text, bold="<b>{}</b>".format)
        body += [f"<h2>{_as_text(table.title)}</h2>", f'<div class="wide">{html}</div>']
    body += map(facts, notes(comparison, with_scale=True))
    body += _section(
        "Scores by dataset",
        "A longer bar is better. It ends at the mean over seeds, with its 95% bootstrap interval and a dot "
        "for each seed.",
        [_bars(comparison, dataset) for dataset in comparison.datasets],
    )
    body += _section(
        "Return by episode",
        "The mean over seeds in a trial with no demonstration, shaded by its 95% bootstrap interval.",
        list(_trials(comparison)),
    )
    body += _section(
        "Performance profiles",
        "The share of all runs that score above each level, shaded by its 95% bootstrap interval.",
        [_profiles(comparison, pool) for pool in comparison.pools if pool.complete_methods],
    )
    body += _later_charts(comparison)
    body += _section(
        "Learning curves",
        "The mean over seeds, shaded from the worst to the best.",
        list(_curves(comparison)),
    )
    return page("Comparison of runs", body)


def _as_text(name: str) -> str:
    return escape(printable(name))


def _section(title: str, caption: str, charts: list[dict[str, Any]]) -> list[str]:
    return [f"<h2>{title}</h2>", facts(caption), gallery(charts)] if charts else []


def _bars(comparison: Comparison, dataset: str) -> dict[str, Any]:
    methods = comparison.methods_on(dataset)
    seeds = [comparison.scores(dataset, method) for method in methods]
    series = {
        "style": "rows",
        "x": methods,
        "y": [scores.mean() for scores in seeds],
        "band": np.transpose([mean_interval(scores) for scores in seeds]),
        "seeds": seeds,
        "colour": [comparison.methods.index(method) for method in methods],
    }
    return _chart(dataset, "score", "", [series]) | _levels(comparison, dataset)


def _levels(comparison: Comparison, dataset: str) -> dict[str, Any]:
    references = comparison.references[dataset].items()
    return {"levels": [(label, value, ROWS.index(label)) for label, value in references]}


def _trials(comparison: Comparison) -> Iterator[dict[str, Any]]:
    for dataset in comparison.datasets:
        series = []
        for method in comparison.methods_on(dataset):
            returns = np.array([run.scored.by_episode for run in comparison.groups[dataset, method]])
            if returns.shape[1] > 1:
                episodes = list(range(1, returns.shape[1] + 1))
                series.append(_shaded(comparison, method, episodes, returns.mean(0), mean_interval(returns)))
        if series:
            yield _chart(dataset, "episode of the trial", "return", series) | _levels(comparison, dataset)


def _profiles(comparison: Comparison, pool: Pool) -> dict[str, Any]:
    strata = {method: comparison.strata(pool, method) for method in pool.complete_methods}
    every = np.concatenate([stratum for method in strata.values() for stratum in method])
    margin = 0.03 * max(np.ptp(every), 100.0)
    thresholds = np.linspace(min(every.min() - margin, 0.0), every.max() + margin, _THRESHOLDS)
    profile = partial(share_above, thresholds=thresholds)
    series = [
        _shaded(
            comparison, method, thresholds, profile(np.concatenate(own)), bootstrap_interval(own, profile)
        )
        for method, own in strata.items()
    ]
    return _chart(
        titled("All datasets", comparison, pool), "normalised score", "share of runs above it", series
    )


def _later_charts(comparison: Comparison) -> list[str]:
    body = []
    for (dataset, method), runs in comparison.groups.items():
        first = min(runs, key=lambda run: (not run.later, run.scored.seed))
        if first.later and (charts := first.later.shown["charts"]):
            title = _as_text(f"{method} on {dataset}, seed {first.scored.seed}")
            body.append(f"<details><summary>{title}</summary>{gallery(charts)}</details>")
    caption = facts("The evaluator's own charts, for the first seed. Each run's report.html has its own.")
    return ["<h2>Later evaluations</h2>", caption, *body] if body else []


def _curves(comparison: Comparison) -> Iterator[dict[str, Any]]:
    for dataset in comparison.datasets:
        series = []
        for method in comparison.methods_on(dataset):
            curves = [run.curve() for run in comparison.groups[dataset, method]]
            if steps := sorted(set.intersection(*map(set, curves))):
                scores = np.array([[curve[step] for step in steps] for curve in curves])
                series.append(
                    _shaded(comparison, method, steps, scores.mean(0), (scores.min(0), scores.max(0)))
                )
        if series:
            yield _chart(dataset, "training iteration", "score", series)


def _shaded(
    comparison: Comparison, method: str, x: Any, y: np.ndarray, band: tuple[np.ndarray, np.ndarray]
) -> dict[str, Any]:
    colour = comparison.methods.index(method)
    return {"label": method, "x": x, "y": y, "band": band, "style": "line", "colour": colour}


def _chart(title: str, x_label: str, y_label: str, series: list[dict[str, Any]]) -> dict[str, Any]:
    return dict(title=title, x_label=x_label, y_label=y_label, series=series, legend=True)
