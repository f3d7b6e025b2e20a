"""Writes docs/reference.md from the components' own `Config` classes."""

import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dingen.config.describe import Setting, settings
from dingen.config.schema import RunConfig
from dingen.registry import REGISTRIES
from dingen.registry.registry import Registry
from dingen.registry.summaries import summary

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
_OPENING = """# Config reference

`python entry/config_reference.py` writes this page from the code. `dingen -q KIND NAME` prints one entry,
and also knows those of plugins. Every entry takes `type`, which is its name, and `import_names`, a list of
modules to import first.
"""


def own_names(registry: Registry) -> list[str]:
    """Return the names that dingen and its zoo register."""
    return [name for name in registry.names() if registry.package_of(name) in ("dingen", "dizoo")]


def keys_of(section: Any) -> list[Setting]:
    """Return a section's settings. A part is one row, whose default is its type."""
    return [
        setting
        for setting in settings(section, into_parts=False)
        if setting.key not in ("type", "import_names")
    ]


def _table(rows: list[Setting]) -> list[str]:
    lines = (
        f"| `{key}` | `{json.dumps(default)}` | {meaning.replace('|', '&#124;')} |"
        for key, default, meaning in rows
    )
    return ["| Key | Default | Meaning |", "|---|---|---|", *lines, ""] if rows else []


def _section(registry: Registry) -> Iterator[str]:
    yield from (f"## {registry.kind}", "")
    names = own_names(registry)
    if registry.kind in ("config", "format"):
        yield from (", ".join(f"`{name}`" for name in names), "")
        return
    each = {name: keys_of(registry.get(name).Config) for name in names}
    root = next(base for base in reversed(inspect.getmro(registry.get(names[0]))) if "kind" in vars(base))
    if common := keys_of(root.Config):  # type: ignore[attr-defined]
        yield from ("Every entry has these. Its own table repeats any that differs.", "", *_table(common))
    for name, rows in each.items():
        yield from (f"### {registry.kind} `{name}`", "", summary(registry, name), "")
        yield from _table([row for row in rows if row not in common])


def page() -> str:
    """Return the page's text."""
    contents = ", ".join(f"[{kind}](#{kind})" for kind in REGISTRIES)
    lines = [_OPENING, contents, "", "## The top level", "", *_table(keys_of(RunConfig))]
    return "\n".join([*lines, *(line for registry in REGISTRIES.values() for line in _section(registry))])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
