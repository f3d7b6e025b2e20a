"""The frame of a page that opens offline: its style, and its charts as embedded images."""

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any

from dingen.report.plots import draw
from dingen.utils.files import to_json

_SVG = "data:image/svg+xml;base64,"
_CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; }
body { max-width: 64rem; margin: 2rem auto; padding: 0 1rem; }
h1 { margin-bottom: 0; overflow-wrap: anywhere; }
h2 { margin-top: 2rem; border-bottom: 1px solid #d8dee4; }
.score { font-size: 1.3rem; margin: .5rem 0; }
.facts { color: #57606a; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr)); gap: 1rem; }
img { width: 100%; }
.clips { display: grid; grid-template-columns: repeat(auto-fill, minmax(12rem, 1fr)); gap: 0 .75rem; }
.clips img { border: 1px solid #d8dee4; box-sizing: border-box; }
.clips figcaption { text-align: center; overflow-wrap: anywhere; }
summary { cursor: pointer; }
figure { margin: 1rem 0; }
.picture { display: grid; grid-template-columns: minmax(0, max-content) minmax(70%, 1fr); gap: .5rem; }
.picture div { display: grid; grid-auto-rows: 1fr; align-items: center; font-size: .8rem; }
.picture span { overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
table { border-collapse: collapse; margin-bottom: 1.5rem; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .2rem .9rem; border-bottom: 1px solid #d8dee4; }
.texts td { white-space: pre-wrap; overflow-wrap: anywhere; vertical-align: top; }
.wide { overflow-x: auto; white-space: nowrap; }
.wide td:first-child { white-space: normal; }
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


def facts(text: str) -> str:
    """Return a line of small print."""
    return f'<p class="facts">{escape(text)}</p>'


def clips(gifs: Mapping[str, bytes]) -> str:
    """Return animations as HTML, side by side, each over its caption."""
    figures = (
        f'<figure><img alt="{escape(caption)}" src="data:image/gif;base64,{base64.b64encode(gif).decode()}">'
        f"<figcaption>{escape(caption)}</figcaption></figure>"
        for caption, gif in gifs.items()
    )
    return f'<div class="clips">{"".join(figures)}</div>'


def gallery(charts: list[dict[str, Any]], drawn: Mapping[str, str] | None = None) -> str:
    """Return the charts as HTML, side by side. Those among `drawn`, from `drawn_in`, are not drawn again."""
    images = []
    for chart in charts:
        key = hashlib.sha256(to_json(chart).encode(errors="surrogatepass")).hexdigest()[:16]
        svg = (drawn or {}).get(key) or base64.b64encode(draw(chart)).decode()
        images.append(f'<img alt="{escape(chart["title"])}" data-chart="{key}" src="{_SVG}{svg}">')
    return f'<div class="charts">{"".join(images)}</div>'


def drawn_in(path: Path) -> dict[str, str]:
    """Return the charts of a page that is about to be replaced, since drawing is most of the work."""
    with suppress(OSError):
        return dict(
            re.findall(rf'data-chart="(\w+)" src="{re.escape(_SVG)}([\w+/=]*)"', path.read_text("latin-1"))
        )
    return {}
