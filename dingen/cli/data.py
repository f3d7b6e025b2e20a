"""`dingen data`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from tabulate import tabulate

from dingen.data.convert import check_destination, save_dataset
from dingen.data.load import describe, read_dataset
from dingen.data.store import EpisodeStore
from dingen.errors import UserError
from dingen.utils.text import printable


def show_info(path: str, as_json: bool, **options: Any) -> None:
    """Print what a dataset holds."""
    store = _load(path, **options)
    store.check_finite()
    facts = describe(store)
    if as_json:
        click.echo(json.dumps(facts))
        return
    warnings = facts.pop("warnings")
    facts["mean_return"] = f"{facts['mean_return']:.3f}" if store.has_rewards else "no rewards"
    rows = [(key, printable(str(value))) for key, value in facts.items()]
    click.echo(tabulate(rows, tablefmt="plain", disable_numparse=True))
    for warning in warnings:
        click.echo(f"Warning: {printable(warning)}")


def convert_dataset(source: str, destination: str, to: str, **options: Any) -> None:
    """Write a dataset in another format."""
    check_destination(Path(destination).expanduser(), to.lower())
    store = _load(source, **options)
    for warning in store.provenance.warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)
    save_dataset(store, destination, to.lower())
    click.echo(f"Wrote {len(store):,} episodes with {len(store.rewards):,} steps to {destination}.")


def _load(path: str, horizon: int | None, columns: Sequence[str], image_size: int | None) -> EpisodeStore:
    if odd := [text for text in columns if "=" not in text]:
        raise UserError(f"--column {odd[0]}: write PART=NAME, as in --column reward=score.")
    return read_dataset(path, None, horizon, dict(text.split("=", 1) for text in columns), image_size)
