"""`dingen -q`: list a registry, or show one entry."""

import inspect
import json
import shutil
import textwrap

import click
from tabulate import tabulate

from dingen.errors import UserError, suggest
from dingen.registry import CONFIG_REGISTRY, REGISTRIES
from dingen.registry.registry import Registry
from dingen.registry.summaries import summary

_NARROWEST_TEXT = 40


def show(kind: str, name: str | None, config: str | None) -> None:
    """Print a registry's entries, or the settings of one. What `config` registers is included."""
    if kind not in REGISTRIES:
        raise UserError(f"There is no registry named '{kind}'. {suggest(kind, REGISTRIES)}")
    registry = REGISTRIES[kind]
    if config is not None:
        from dingen.config.load import load_config
        from dingen.config.validate import import_named_modules

        import_named_modules(load_config(config))
    if name is None:
        rows = [(entry, registry.package_of(entry), summary(registry, entry)) for entry in registry.names()]
        _print_table(rows, (kind, "from", "summary"))
    elif registry is CONFIG_REGISTRY:
        _show_config(name)
    else:
        _show_component(registry, name)


def _show_config(name: str) -> None:
    from dingen.config.load import load_config
    from dingen.config.validate import validate_config

    CONFIG_REGISTRY.module_of(name)
    click.echo(json.dumps(validate_config(load_config(name)).to_dict(), indent=2))


def _show_component(registry: Registry, name: str) -> None:
    from dingen.config.describe import settings

    component = registry.get(name)
    click.echo(f"{name} ({component.__module__}.{component.__qualname__})\n\n{inspect.getdoc(component)}\n")
    if hasattr(component, "Config"):
        rows = [
            (setting.key, json.dumps(setting.default, default=str), setting.meaning)
            for setting in settings(component.Config, type_name=name)
        ]
        _print_table(rows, ("key", "default", "meaning"))


def _print_table(rows: list[tuple[str, str, str]], headers: tuple[str, str, str]) -> None:
    """Print three columns, wrapping the last to the terminal."""
    used = sum(max(len(row[column]) for row in [headers, *rows]) + 4 for column in (0, 1))
    room = max(shutil.get_terminal_size((140, 24)).columns - used, _NARROWEST_TEXT)
    wrapped = [(first, second, textwrap.fill(text, room)) for first, second, text in rows]
    click.echo(tabulate(wrapped, headers, disable_numparse=True))
