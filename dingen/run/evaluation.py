"""What an evaluator returns. It is plain data, so that the report can be drawn from a run folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

Style: TypeAlias = Literal["line", "dashed", "points", "dots", "bars"]


@dataclass(frozen=True)
class Series:
    """One set of points in a chart."""

    label: str
    x: list[float] | list[str]
    y: list[float]
    style: Style = "line"
    """Dots are small, faint points. Bars of negative values rise from below the lowest."""
    colour: int | None = None
    """Series with the same number share a colour."""
    band: tuple[list[float], list[float]] | None = None
    """The lower and the upper end of an interval around each point of a line, or each bar."""
    shades: list[float] | None = None
    """For points and dots, a number for each that decides its colour."""


@dataclass(frozen=True)
class Chart:
    """A plot for the report."""

    title: str
    x_label: str
    y_label: str
    series: list[Series]
    shade_label: str = ""
    """What the series' `shades` measure."""


@dataclass(frozen=True)
class Picture:
    """A grid of images for the report and the loggers."""

    title: str
    png: str
    """The file, in base64."""
    rows: list[str]
    """A label for each row."""


@dataclass
class Evaluation:
    """A score, higher being better, and what lies behind it."""

    score: float
    per_task: dict[int, float] = field(default_factory=dict)
    table: list[dict[str, Any]] = field(default_factory=list)
    """Rows to print and to show in the report. By default, `per_task` is shown."""
    charts: list[Chart] = field(default_factory=list)
    normalised_score: float | None = None
    """The score on a scale that compares across tasks, where 0 is poor play and 100 an expert's."""
    examples: list[dict[str, str]] = field(default_factory=list)
    """Rows of text for the report. It shows each one's `answer` beside that from before training."""
    pictures: list[Picture] = field(default_factory=list)
    measures: dict[str, float] = field(default_factory=dict)
    """Further figures to follow over training, besides the score."""
    by_episode: list[float] = field(default_factory=list)
    """Where a trial has several episodes, the mean return of each."""
    warnings: list[str] = field(default_factory=list)
    """Reasons to doubt the score. Those of a run's last evaluation are printed, and shown in its report."""

    def __post_init__(self) -> None:
        self.score = float(self.score)
        self.per_task = {int(task): float(score) for task, score in self.per_task.items()}

    def with_task_names(self, names: Mapping[int, str]) -> "Evaluation":
        """Return it with a name beside each task's id in its table, and in place of the id in its charts."""
        if not names:
            return self
        rows = self.table or [{"task": task, "score": score} for task, score in self.per_task.items()]
        labels = {str(task): name for task, name in names.items()}
        table = [
            {"task": row["task"], "name": labels.get(str(row["task"]), "")} | row if "task" in row else row
            for row in rows
        ]
        return replace(self, table=table, charts=[_with_names(chart, labels) for chart in self.charts])


def _with_names(chart: Chart, names: Mapping[str, str]) -> Chart:
    labels = {f"task {task}": name for task, name in names.items() if name != task}
    series = [replace(s, label=labels.get(s.label, s.label)) for s in chart.series]
    if chart.x_label == "task" and all(s.style == "bars" for s in series):
        series = [replace(s, x=[names.get(str(x), str(x)) for x in s.x]) for s in series]
    return replace(chart, series=series)
