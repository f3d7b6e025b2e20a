"""`dingen export`."""

from pathlib import Path

import click

from dingen.run.export import check_destination, export_policy
from dingen.run.restore import load_policy


def export_run(run_dir: str, out: str, config: str | None) -> None:
    """Export a run's newest checkpoint, and say how to call the file."""
    path = Path(out).expanduser()
    check_destination(path)
    notes = export_policy(load_policy(run_dir, config), path)
    inputs = ", ".join(
        f"{name} [{', '.join(['N', *map(str, shape[1:])])}]" for name, shape in notes["inputs"].items()
    )
    click.echo(f"Wrote {path}\nInputs: {inputs}\nOutputs: {', '.join(notes['outputs'])}")
