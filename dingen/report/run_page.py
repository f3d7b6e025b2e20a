"""report.html: one page, drawn from a run folder's files, that needs nothing else to open."""

import json
from collections.abc import Iterator, Mapping
from html import escape
from typing import Any

from tabulate import tabulate

from dingen.report.names import policy_name
from dingen.report.page import clips, drawn_in, facts, gallery, page, pictures
from dingen.report.scorings import assignments, further_settings, other_conditions, other_policy, protocol
from dingen.run.clips import ClipFolder
from dingen.run.folder import RunFolder
from dingen.run.later import LaterEvaluation, read_later
from dingen.run.result import Result
from dingen.utils.figures import column_formats, figure
from dingen.utils.files import to_json, write_text

_NOT_CURVES = ("train_iter", "stage", "score", "env_step", "wall_seconds")
_MOST_POINTS = 2000


def write_report(folder: RunFolder, result: Result) -> None:
    """Write the report of a run that has ended, in whichever way."""
    config, drawn, later = folder.read_config(), drawn_in(folder.report), _newest_of_each(read_later(folder))
    name, titles = str(config["exp_name"]), [_title(each, config, result) for each in later]
    body = [f"<h1>{escape(name)}</h1>", _headline(result, config)]
    if later:
        scores = [(", ".join(protocol(config)), result)] if result.score is not None else []
        scores += [(f"later: {title}", each.result) for title, each in zip(titles, later, strict=True)]
        body.append(
            _table([{"evaluation": t, "scored on": r.scored_on, "score": r.score} for t, r in scores])
        )
    if result.score is not None:
        body.append(f"<h2>Results on {escape(result.scored_on)}</h2>")
        body += _results(result, folder.read_evaluation(), ClipFolder(folder.video), drawn)
    for title, each in zip(titles, later, strict=True):
        body += [f"<h2>Later evaluation: {escape(title)}</h2>", _score_line(each.result)]
        body += _results(each.result, each.shown, each.clips, drawn)
    body += ["<h2>Learning curves</h2>", gallery(list(_curves(folder.read_metrics(), result)), drawn)]
    body += ["<h2>Config</h2>", f"<pre>{escape(json.dumps(config, indent=2, ensure_ascii=False))}</pre>"]
    write_text(folder.report, page(name, body))


def _newest_of_each(later: list[LaterEvaluation]) -> list[LaterEvaluation]:
    """Show an evaluation once, however often it was repeated."""
    return list(
        {to_json([each.config, each.result.train_iter, each.result.score]): each for each in later}.values()
    )


def _title(later: LaterEvaluation, config: Mapping[str, Any], result: Result) -> str:
    own, now = further_settings(config), further_settings(later.config)
    words = [
        *protocol(later.config),
        *assignments({key: value for key, value in now.items() if own.get(key, value) != value}),
        *other_conditions(later, config, result),
        other_policy(later, config),
        f"at iteration {later.result.train_iter:,}" * (later.result.train_iter != result.train_iter),
    ]
    return ", ".join(filter(None, words))


def _results(
    result: Result, shown: Mapping[str, Any], video: ClipFolder | None, drawn: Mapping[str, str]
) -> list[str]:
    initial, charts = shown.get("initial") or {}, shown.get("charts", [])
    body = [_table(result.rows()), *(f"<p><b>Warning:</b> {escape(text)}</p>" for text in result.warnings)]
    if initial.get("table"):
        body += ["<h3>Before training</h3>", _table(initial["table"])]
    body += _video(result, video) if video else []
    body.append(gallery(charts, drawn))
    if any(s["style"] == "bars" and s.get("band") for chart in charts for s in chart["series"]):
        body.append(
            facts("A taller bar is better. The line on it is the 95% bootstrap interval of its mean.")
        )
    body.append(pictures(_paired(initial.get("pictures", []), shown.get("pictures", []))))
    return body + _examples(initial.get("examples", []), shown.get("examples", []))


def _video(result: Result, video: ClipFolder) -> list[str]:
    gifs = {
        result.task_names.get(task, f"task {task}"): video.clip(task).read_bytes()
        for task in result.per_task
        if video.clip(task).is_file()
    }
    caption = (
        f"Each clip is the first {'trial' if result.by_episode else 'episode'} that was scored on its task."
    )
    return [*((clips(gifs), facts(caption)) if gifs else ()), *map(facts, filter(None, [video.problem()]))]


def _score_line(result: Result) -> str:
    if result.score is None:
        line = f"<b>{escape(result.status.capitalize())}</b>, so there is no final score"
    else:
        line = f"Score <b>{figure(result.score)}</b> on {escape(result.scored_on)}"
    if result.initial_score is not None:
        line += f" ({figure(result.initial_score)} before training)"
    return f'<p class="score">{line}</p>'


def _headline(result: Result, config: Mapping[str, Any]) -> str:
    words = [
        f"{policy_name(config['policy']['type'])} on {config['env']['type']}",
        ", ".join(protocol(config)),
        f"seed {result.seed}",
        f"{result.train_iter:,} iterations",
        f"{result.wall_seconds:,.0f} s",
        result.reason,
    ]
    return _score_line(result) + facts(" · ".join(filter(None, words)))


def _table(rows: list[dict[str, Any]]) -> str:
    # A name such as 007 or 1e3 is no number.
    keys = dict.fromkeys(key for row in rows for key in row)
    texts = [index for index, key in enumerate(keys) if any(isinstance(row.get(key), str) for row in rows)]
    table = tabulate(rows, "keys", "html", floatfmt=column_formats(rows), disable_numparse=texts)
    return f'<div class="wide">{table}</div>'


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
        if before
        else row
        for row in after
    ]
    if not rows:
        return []
    head = "".join(f"<th>{escape(key)}</th>" for key in rows[0])
    lines = ("".join(f"<td>{escape(text)}</td>" for text in row.values()) for row in rows)
    return [
        "<h3>Answers</h3>",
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
