"""`dingen report`."""

from collections.abc import Sequence
from pathlib import Path

import click

from dingen.config.load import load_config
from dingen.config.validate import import_named_modules
from dingen.report.comparison import Comparison
from dingen.report.runs import find_runs
from dingen.report.tables import as_text
from dingen.report.write import check_suffix, write_comparison


def show_report(folders: Sequence[str], outs: Sequence[str], config: str | None) -> None:
    """Print the comparison of the runs in these folders, and write it to each of `outs`."""
    paths = [Path(out).expanduser() for out in outs]
    for path in paths:
        check_suffix(path)
    if config is not None:
        import_named_modules(load_config(config))
    comparison = Comparison(find_runs(folders))
    for path in paths:
        write_comparison(comparison, path)
    click.echo(as_text(comparison), nl=False)
    for path in paths:
        click.echo(f"Wrote {path}")
