"""`dingen export`."""

from pathlib import Path

import click

from dingen.errors import UserError
from dingen.policies.base import Policy
from dingen.run.export import SUFFIXES, check_destination, export_folder, export_policy
from dingen.run.restore import load_policy


def export_run(run_dir: str, out: str, config: str | None) -> None:
    """Export a run's newest checkpoint, and say how to call the file."""
    path = Path(out).expanduser()
    check_destination(path)
    policy = load_policy(run_dir, config)
    name, is_file = policy.config.type, path.suffix.lower() in SUFFIXES
    if hasattr(policy, "save_folder"):
        if is_file:
            raise UserError(f"'{name}' is exported as a folder for transformers. Give --out a folder's name.")
        export_folder(policy.save_folder, path)
        return click.echo(f"Wrote {path}, which from_pretrained loads")
    if not isinstance(policy, Policy):
        raise UserError(
            f"'{name}' cannot be exported. Use dingen.load_policy, or for images `dingen sample`."
        )
    if not is_file:
        raise UserError(f"--out names no format for '{name}'. End it in .onnx, or in .pt2 for torch.export.")
    notes = export_policy(policy, path)
    inputs = ", ".join(
        f"{name} [{', '.join(['N', *map(str, shape[1:])])}]" for name, shape in notes["inputs"].items()
    )
    click.echo(f"Wrote {path}\nInputs: {inputs}\nOutputs: {', '.join(notes['outputs'])}")
