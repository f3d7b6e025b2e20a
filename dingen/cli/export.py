"""`dingen export`."""

from pathlib import Path

import click

from dingen.run.export import SUFFIXES, check_destination, export_folder, export_policy
from dingen.run.restore import load_policy


def export_run(run_dir: str, out: str, config: str | None) -> None:
    """Export a run's newest checkpoint, and say how to call the file."""
    path = Path(out).expanduser()
    check_destination(path)
    policy = load_policy(run_dir, config)
    if path.suffix.lower() not in SUFFIXES:
        export_folder(policy, path)
        return click.echo(f"Wrote {path}, which from_pretrained loads")
    notes = export_policy(policy, path)
    inputs = ", ".join(
        f"{name} [{', '.join(['N', *map(str, shape[1:])])}]" for name, shape in notes["inputs"].items()
    )
    click.echo(f"Wrote {path}\nInputs: {inputs}\nOutputs: {', '.join(notes['outputs'])}")
