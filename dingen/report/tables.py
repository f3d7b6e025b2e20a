"""A comparison as tables, for a terminal, a spreadsheet, Markdown and LaTeX."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, field, fields

from tabulate import tabulate

from dingen.report.comparison import Comparison, Pool, Summary
from dingen.report.references import ROWS
from dingen.utils.figures import figure, figures
from dingen.utils.statistics import RESAMPLES
from dingen.utils.text import for_latex, for_markdown, for_spreadsheet, printable

_ALL = "all datasets"
_ABSENT = "n/a"
_METHOD = (
    "Each score is the final policy's, and higher is better. The ± is the standard deviation over seeds. IQM "
    f"is the interquartile mean, with a 95% interval from {RESAMPLES:,} bootstrap draws of the seeds within "
    "each dataset."
)


@dataclass(frozen=True)
class Table:
    """Cells of text. The first `names` columns are names, and the rest figures."""

    title: str
    header: list[str]
    rows: list[list[str]]
    names: int
    best: set[tuple[int, int]] = field(default_factory=set)
    """The row and column of each cell that stands out."""

    def render(
        self,
        style: str,
        name: Callable[[str], str],
        number: Callable[[str], str] = str,
        bold: Callable[[str], str] = str,
    ) -> str:
        """Lay it out in one of tabulate's styles, with its cells passed through these functions."""
        rows = [[*map(name, row[: self.names]), *map(number, row[self.names :])] for row in self.rows]
        for row, column in self.best:
            rows[row][column] = bold(rows[row][column])
        alignment = ["left"] * self.names + ["right"] * (len(self.header) - self.names)
        return tabulate(rows, list(map(name, self.header)), style, colalign=alignment, disable_numparse=True)


def tables(comparison: Comparison) -> list[Table]:
    """Return methods by datasets for each kind of score that has several, and then every score in full."""
    pools = [pool for pool in comparison.pools if len(pool.datasets) > 1]
    return [
        *(_overview(comparison, pool) for pool in pools),
        *(_normalised(comparison, pool) for pool in pools),
        _in_full(comparison),
    ]


def titled(title: str, comparison: Comparison, pool: Pool) -> str:
    """Add the pool's kind to a title, unless it goes without saying."""
    shows_kind = len(comparison.pools) > 1 or comparison.runs_on(pool.datasets[0])[0].shows_scoring
    return f"{title} ({pool.kind})" if shows_kind and pool.kind else title


def _overview(comparison: Comparison, pool: Pool) -> Table:
    columns = [
        [
            Summary.of([comparison.scores(dataset, method)])
            if (dataset, method) in comparison.groups
            else None
            for method in pool.methods
        ]
        for dataset in pool.datasets
    ]
    rows = [[method, *map(_mean, row)] for method, *row in zip(pool.methods, *columns, strict=True)]
    for label in ROWS:
        values = [comparison.references[dataset].get(label) for dataset in pool.datasets]
        if any(value is not None for value in values):
            rows.append([label, *(_ABSENT if value is None else figure(value) for value in values)])
    best = {(row, index) for index, column in enumerate(columns, start=1) for row in _best(column)}
    return Table(titled("Scores", comparison, pool), ["method", *_columns(comparison, pool)], rows, 1, best)


def _normalised(comparison: Comparison, pool: Pool) -> Table:
    rows = []
    for method in pool.methods:
        each = [
            Summary.of([comparison.normalised(dataset, method)])
            if (dataset, method) in comparison.groups
            else None
            for dataset in pool.datasets
        ]
        pooled = Summary.of(comparison.strata(pool, method)) if method in pool.complete_methods else None
        rows.append([method, *map(_mean, each), _mean(pooled), _iqm(pooled)])
    header = ["method", *_columns(comparison, pool), "mean of all", "IQM of all"]
    return Table(titled("Normalised scores", comparison, pool), header, rows, names=1)


def _in_full(comparison: Comparison) -> Table:
    rows: list[list[str]] = []
    best: set[tuple[int, int]] = set()
    header = ["dataset", "method", "seeds", "mean", "IQM", "normalised"]
    for dataset in comparison.datasets:
        methods = comparison.methods_on(dataset)
        summaries = [Summary.of([comparison.scores(dataset, method)]) for method in methods]
        best |= {(len(rows) + row, header.index("mean")) for row in _best(summaries)}
        for method, summary in zip(methods, summaries, strict=True):
            is_referenced = dataset not in comparison.unreferenced
            normalised = Summary.of([comparison.normalised(dataset, method)]) if is_referenced else None
            rows.append(
                [dataset, method, str(summary.runs), _mean(summary), _iqm(summary), _mean(normalised)]
            )
        references = comparison.references[dataset].items()
        rows += [[dataset, label, "", figure(value), "", ""] for label, value in references]
    width = len(header) - (comparison.unreferenced == comparison.datasets)
    return Table("Every score", header[:width], [row[:width] for row in rows], 2, best)


def _columns(comparison: Comparison, pool: Pool) -> list[str]:
    return [comparison.runs_on(dataset)[0].column for dataset in pool.datasets]


def _best(summaries: Sequence[Summary | None]) -> list[int]:
    """Return the places of the highest mean, as it is printed. A method that ran alone has beaten none."""
    means = {place: summary.mean for place, summary in enumerate(summaries) if summary}
    highest = figure(max(means.values()))
    return [place for place, mean in means.items() if figure(mean) == highest and len(means) > 1]


def notes(comparison: Comparison, with_scale: bool = False) -> list[str]:
    """Return what a reader must know of the tables."""
    scale = [comparison.scale_note()] if with_scale or _normalised_says_more(comparison) else []
    return [_METHOD, *scale, *comparison.notes]


def as_text(comparison: Comparison) -> str:
    """Return the tables for a terminal."""
    parts = [
        f"{printable(table.title)}\n\n{table.render('simple', printable)}" for table in tables(comparison)
    ]
    return "\n\n".join([*parts, "\n".join(map(printable, notes(comparison)))]) + "\n"


def as_markdown(comparison: Comparison) -> str:
    """Return the tables as Markdown."""
    parts = [
        f"## {for_markdown(table.title)}\n\n{table.render('pipe', for_markdown, bold='**{}**'.format)}"
        for table in tables(comparison)
    ]
    return "\n\n".join([*parts, *map(for_markdown, notes(comparison))]) + "\n"


def as_latex(comparison: Comparison) -> str:
    """Return a tabular for each table, which needs no package, with the notes as comments."""
    body = "\n\n\\bigskip\n".join(map(_tabular, tables(comparison)))
    return "\n".join([body, "", *map(_latex_comment, notes(comparison))]) + "\n"


def _tabular(table: Table) -> str:
    start, _, rest = table.render("latex_raw", for_latex, _latex_figure, r"{{\boldmath{}}}".format).partition(
        "\n"
    )
    return "\n".join(
        [start, rf"\multicolumn{{{len(table.header)}}}{{l}}{{{for_latex(table.title)}}} \\", rest]
    )


def as_csv(comparison: Comparison) -> str:
    """Return a row for each dataset, method and measure, with every digit."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["dataset", "method", "measure", *(field.name for field in fields(Summary))])
    for dataset, method, measure, summary in _summaries(comparison):
        writer.writerow([for_spreadsheet(dataset), for_spreadsheet(method), measure, *astuple(summary)])
    for dataset, references in comparison.references.items():
        for label, value in references.items():
            cells = [value if column.name == "mean" else None for column in fields(Summary)]
            writer.writerow([for_spreadsheet(dataset), label, "reference", *cells])
    # Without a byte-order mark, Excel misreads names beyond ASCII.
    return ("" if text.getvalue().isascii() else "\ufeff") + text.getvalue()


def _summaries(comparison: Comparison) -> Iterator[tuple[str, str, str, Summary]]:
    cells = [
        (dataset, method) for dataset in comparison.datasets for method in comparison.methods_on(dataset)
    ]
    for names in cells:
        yield *names, "score", Summary.of([comparison.scores(*names)])
    if _normalised_says_more(comparison):
        for names in cells:
            yield *names, "normalised", Summary.of([comparison.normalised(*names)])
        for pool in comparison.pools:
            for method in pool.complete_methods:
                pooled = Summary.of(comparison.strata(pool, method))
                yield titled(_ALL, comparison, pool), method, "normalised", pooled


def _normalised_says_more(comparison: Comparison) -> bool:
    is_pooled = any(len(pool.datasets) > 1 for pool in comparison.pools)
    return is_pooled or comparison.unreferenced != comparison.datasets


def _mean(summary: Summary | None) -> str:
    if summary is None:
        return _ABSENT
    return " ± ".join(figures([summary.mean] if summary.std is None else [summary.mean, summary.std]))


def _iqm(summary: Summary | None) -> str:
    if summary is None:
        return _ABSENT
    iqm, *ends = figures([n for n in (summary.iqm, summary.iqm_low, summary.iqm_high) if n is not None])
    return iqm + (f" [{', '.join(ends)}]" if ends else "")


def _latex_figure(cell: str) -> str:
    return cell if cell in (_ABSENT, "") else "$" + cell.replace("±", r"\pm").replace(" [", r"\ [") + "$"


def _latex_comment(text: str) -> str:
    return "% " + "".join(c if c.isascii() else for_latex(c) for c in printable(text))
