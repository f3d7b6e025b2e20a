"""report.html: one page, drawn from a run folder's files, that needs nothing else to open."""

import json
from collections.abc import Iterator, Mapping
from html import escape
from typing import Any

from tabulate import tabulate

from dingen.report.page import gallery, page, pictures
from dingen.run.folder import RunFolder
from dingen.run.result import Result
from dingen.utils.figures import column_formats, figure
from dingen.utils.files import write_text

_NOT_CURVES = ("train_iter", "stage", "score", "env_step", "wall_seconds")
_MOST_POINTS = 2000


def write_report(folder: RunFolder, result: Result) -> None:
    """Write the report of a run that has ended, in whichever way."""
    config = folder.read_config()
    name = str(config["exp_name"])
    body = [f"<h1>{escape(name)}</h1>", _headline(result, config)]
    if result.score is not None:
        evaluation = json.loads(folder.evaluation.read_bytes())
        initial = evaluation.get("initial", {})
        body += [f"<h2>Results on {escape(result.scored_on)}</h2>", _table(result.rows())]
        if initial.get("table"):
            body += ["<h3>Before training</h3>", _table(initial["table"])]
        body += [
            gallery(evaluation["charts"]),
            pictures(_paired(initial.get("pictures", []), evaluation["pictures"])),
        ]
        body += _examples(initial.get("examples", []), evaluation["examples"])
    body += ["<h2>Learning curves</h2>", gallery(list(_curves(folder.read_metrics(), result)))]
    body += ["<h2>Config</h2>", f"<pre>{escape(json.dumps(config, indent=2, ensure_ascii=False))}</pre>"]
    write_text(folder.report, page(name, body))


def _headline(result: Result, config: Mapping[str, Any]) -> str:
    if result.score is None:
        headline = f"<b>{result.status.capitalize()}</b>, so there is no final score"
    else:
        headline = f"Score <b>{figure(result.score)}</b> on {escape(result.scored_on)}"
    if result.initial_score is not None:
        headline += f" ({figure(result.initial_score)} before training)"
    facts = [
        f"{config['policy']['type']} on {config['env']['type']}",
        f"seed {result.seed}",
        f"{result.train_iter:,} iterations",
        f"{result.wall_seconds:,.0f} s",
        *filter(None, [result.reason]),
    ]
    return f'<p class="score">{headline}</p><p class="facts">{escape(" · ".join(facts))}</p>'


def _table(rows: list[dict[str, Any]]) -> str:
    return tabulate(rows, headers="keys", tablefmt="html", floatfmt=column_formats(rows))


def _paired(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    earlier = {picture["title"]: picture for picture in before}
    for picture in after:
        if (title := picture["title"]) in earlier and earlier[title] != picture:
            yield earlier[title] | {"title": f"{title} before training"}
            picture = picture | {"title": f"{title} after"}
        yield picture


def _examples(before: list[dict[str, str]], after: list[dict[str, str]]) -> list[str]:
    earlier = {row.get("prompt"): row.get("answer", "") for row in before}
    rows = [
        {key: text for key, text in row.items() if key != "answer"}
        | {"before training": earlier.get(row.get("prompt"), ""), "after": row.get("answer", "")}
        for row in after
    ]
    if not rows:
        return []
    head = "".join(f"<th>{escape(key)}</th>" for key in rows[0])
    lines = ("".join(f"<td>{escape(text)}</td>" for text in row.values()) for row in rows)
    return [
        "<h2>Answers</h2>",
        '<table class="texts">',
        *(f"<tr>{line}</tr>" for line in (head, *lines)),
        "</table>",
    ]


def _curves(lines: list[dict[str, Any]], result: Result) -> Iterator[dict[str, Any]]:
    start = [] if result.initial_score is None else [{"train_iter": 0, "score": result.initial_score}]
    if scores := _series([*start, *lines], "score"):
        yield _chart(f"Score on {result.scored_on}", "score", scores)
    # Each stage has charts of its own, since its losses have their own scale.
    stages = dict.fromkeys(line.get("stage") for line in lines)
    for stage in stages:
        stage_lines = [line for line in lines if line.get("stage") == stage]
        for name in dict.fromkeys(key for line in stage_lines for key in line if key not in _NOT_CURVES):
            if series := _series(stage_lines, name):
                yield _chart(f"{stage}: {name}" if len(stages) > 1 else name, name, series)


def _series(lines: list[dict[str, Any]], name: str) -> dict[str, Any] | None:
    lines = [line for line in lines if isinstance(line.get(name), int | float)]
    lines = lines[:: max(1, len(lines) // _MOST_POINTS)]
    x, y = [line["train_iter"] for line in lines], [line[name] for line in lines]
    return {"label": "", "x": x, "y": y, "style": "line"} if lines else None


def _chart(title: str, y_label: str, series: dict[str, Any]) -> dict[str, Any]:
    return {"title": title, "x_label": "training iteration", "y_label": y_label, "series": [series]}
