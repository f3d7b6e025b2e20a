"""The frame of a page that opens offline: its style, and its charts as embedded images."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from dingen.report.plots import draw

_CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; }
body { max-width: 64rem; margin: 2rem auto; padding: 0 1rem; }
h1 { margin-bottom: 0; overflow-wrap: anywhere; }
h2 { margin-top: 2rem; border-bottom: 1px solid #d8dee4; }
.score { font-size: 1.3rem; margin: .5rem 0; }
.facts { color: #57606a; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr)); gap: 1rem; }
img { width: 100%; }
figure { margin: 1rem 0; }
.picture { display: grid; grid-template-columns: minmax(0, max-content) minmax(70%, 1fr); gap: .5rem; }
.picture div { display: grid; grid-auto-rows: 1fr; align-items: center; font-size: .8rem; }
.picture span { overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
table { border-collapse: collapse; margin-bottom: 1.5rem; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .2rem .9rem; border-bottom: 1px solid #d8dee4; }
.texts td { white-space: pre-wrap; overflow-wrap: anywhere; vertical-align: top; }
.wide { overflow-x: auto; white-space: nowrap; }
pre { background: #f6f8fa; padding: 1rem; overflow-x: auto; }
"""


def page(title: str, body: Sequence[str]) -> str:
    """Return a whole page. `title` is text, and `body` is HTML."""
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    start = f'<!doctype html>\n<html lang="en">{head}<title>{escape(title)}</title><style>{_CSS}</style>'
    return "\n".join([start, *body, "</html>\n"])


def pictures(grids: Iterable[dict[str, Any]]) -> str:
    """Return grids of images as HTML, side by side, each with its rows' labels."""
    figures = [
        f'<figure><figcaption><b>{escape(grid["title"])}</b></figcaption><div class="picture"><div>'
        + "".join(f'<span title="{escape(label)}">{escape(label)}</span>' for label in grid["rows"])
        + f'</div><img alt="{escape(grid["title"])}" src="data:image/png;base64,{escape(grid["png"])}">'
        + "</div></figure>"
        for grid in grids
    ]
    return f'<div class="charts">{"".join(figures)}</div>' if figures else ""


def gallery(charts: list[dict[str, Any]]) -> str:
    """Return the charts as HTML, side by side."""
    images = []
    for chart in charts:
        source = "data:image/svg+xml;base64," + base64.b64encode(draw(chart)).decode()
        images.append(f'<img alt="{escape(chart["title"])}" src="{source}">')
    return f'<div class="charts">{"".join(images)}</div>'
