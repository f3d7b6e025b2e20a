"""`dingen data`."""

import json

import click
from tabulate import tabulate

from dingen.data.load import describe, load_dataset


def show_info(path: str, as_json: bool) -> None:
    """Print what a dataset holds."""
    store = load_dataset(path)
    store.check_finite()
    facts = describe(store)
    if as_json:
        click.echo(json.dumps(facts))
        return
    warnings = facts.pop("warnings")
    facts["mean_return"] = f"{facts['mean_return']:.3f}"
    click.echo(tabulate([(key, str(value)) for key, value in facts.items()], tablefmt="plain"))
    for warning in warnings:
        click.echo(f"Warning: {warning}")
