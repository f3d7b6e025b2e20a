"""A comparison as tables, for a terminal, a spreadsheet, Markdown and LaTeX."""

import csv
import io
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, fields

from tabulate import tabulate

from dingen.report.comparison import Comparison, Summary
from dingen.utils.figures import figure
from dingen.utils.statistics import RESAMPLES
from dingen.utils.text import for_latex, for_markdown, for_spreadsheet, printable

_ALL = "all datasets"
_ABSENT = "n/a"
_METHOD = (
    "Each score is the final policy's. The ± is the standard deviation over seeds. IQM is the "
    f"interquartile mean, with a 95% interval from {RESAMPLES:,} bootstrap draws of the seeds within each "
    "dataset."
)


@dataclass(frozen=True)
class Table:
    """Cells of text. The first `names` columns are names, and the rest figures."""

    title: str
    header: list[str]
    rows: list[list[str]]
    names: int

    def render(self, style: str, name: Callable[[str], str], number: Callable[[str], str] = str) -> str:
        """Lay it out in one of tabulate's styles, with names and figures passed through these functions."""
        rows = [[*map(name, row[: self.names]), *map(number, row[self.names :])] for row in self.rows]
        alignment = ["left"] * self.names + ["right"] * (len(self.header) - self.names)
        return tabulate(rows, list(map(name, self.header)), style, colalign=alignment, disable_numparse=True)


def tables(comparison: Comparison) -> list[Table]:
    """Return the scores of each method on each dataset, and the normalised ones where they say more."""
    rows = []
    for dataset, method in _in_order(comparison):
        summary = Summary.of([comparison.scores(dataset, method)])
        rows.append([dataset, method, str(summary.runs), _mean(summary), _iqm(summary)])
    found = [Table("Scores", ["dataset", "method", "seeds", "mean", "IQM"], rows, names=2)]
    if _normalised_says_more(comparison):
        rows = []
        for dataset in comparison.datasets:
            summaries = {
                m: Summary.of([comparison.normalised(d, m)]) for d, m in comparison.groups if d == dataset
            }
            rows.append([dataset, *(_mean(summaries.get(method)) for method in comparison.methods)])
        pooled = {method: Summary.of(comparison.strata(method)) for method in comparison.complete_methods}
        for label, show in ((f"mean of {_ALL}", _mean), (f"IQM of {_ALL}", _iqm)):
            rows.append([label, *(show(pooled.get(method)) for method in comparison.methods)])
        found.append(Table("Normalised scores", ["dataset", *comparison.methods], rows, names=1))
    return found


def notes(comparison: Comparison, with_scale: bool = False) -> list[str]:
    """Return what a reader must know of the tables."""
    scale = [comparison.scale_note()] if with_scale or _normalised_says_more(comparison) else []
    return [_METHOD, *scale, *comparison.notes]


def as_text(comparison: Comparison) -> str:
    """Return the tables for a terminal."""
    parts = [f"{table.title}\n\n{table.render('simple', printable)}" for table in tables(comparison)]
    return "\n\n".join([*parts, "\n".join(map(printable, notes(comparison)))]) + "\n"


def as_markdown(comparison: Comparison) -> str:
    """Return the tables as Markdown."""
    parts = [f"## {table.title}\n\n{table.render('pipe', for_markdown)}" for table in tables(comparison)]
    return "\n\n".join([*parts, *map(for_markdown, notes(comparison))]) + "\n"


def as_latex(comparison: Comparison) -> str:
    """Return a tabular for each table, which needs no package, with the notes as comments."""
    parts = [
        f"% {table.title}\n" + table.render("latex_raw", for_latex, _latex_figure)
        for table in tables(comparison)
    ]
    return "\n\n".join([*parts, "\n".join(f"% {printable(note)}" for note in notes(comparison))]) + "\n"


def as_csv(comparison: Comparison) -> str:
    """Return a row for each dataset, method and measure, with every digit."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["dataset", "method", "measure", *(field.name for field in fields(Summary))])
    for dataset, method, measure, summary in _summaries(comparison):
        writer.writerow([for_spreadsheet(dataset), for_spreadsheet(method), measure, *astuple(summary)])
    # Without a byte-order mark, Excel misreads names beyond ASCII.
    return ("" if text.getvalue().isascii() else "\ufeff") + text.getvalue()


def _summaries(comparison: Comparison) -> Iterator[tuple[str, str, str, Summary]]:
    for names in _in_order(comparison):
        yield *names, "score", Summary.of([comparison.scores(*names)])
    if _normalised_says_more(comparison):
        for names in _in_order(comparison):
            yield *names, "normalised", Summary.of([comparison.normalised(*names)])
        for method in comparison.complete_methods:
            yield _ALL, method, "normalised", Summary.of(comparison.strata(method))


def _in_order(comparison: Comparison) -> list[tuple[str, str]]:
    return [(d, m) for d in comparison.datasets for m in comparison.methods if (d, m) in comparison.groups]


def _normalised_says_more(comparison: Comparison) -> bool:
    return len(comparison.datasets) > 1 or not comparison.unreferenced


def _mean(summary: Summary | None) -> str:
    if summary is None:
        return _ABSENT
    return figure(summary.mean) + ("" if summary.std is None else f" ± {figure(summary.std)}")


def _iqm(summary: Summary | None) -> str:
    if summary is None:
        return _ABSENT
    ends = [figure(end) for end in (summary.iqm_low, summary.iqm_high) if end is not None]
    return figure(summary.iqm) + (f" [{', '.join(ends)}]" if ends else "")


def _latex_figure(cell: str) -> str:
    return cell if cell == _ABSENT else "$" + cell.replace("±", r"\pm").replace(" [", r"\ [") + "$"
