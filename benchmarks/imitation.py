"""Imitation of a robot whose actions are target angles, beside two predictions that learn nothing.

The dataset's episodes are dealt into five parts. Each is held out in turn, and all its steps are scored.
"""

import math
import tempfile
from collections import defaultdict
from typing import Any

import click
import numpy as np
from tabulate import tabulate

import dingen
from dingen.cli.messages import errors_as_messages
from dingen.tasks.logs.action_error import replay

_PARTS = 5
# A few episodes are soon learned by heart, so training is short and the weight decay strong.
_SHARED = {"relative_to": 0, "learn": {"weight_decay": 10.0, "schedule": "cosine"}}
_ITERATIONS = 500
_POLICIES: dict[str, dict[str, Any]] = {
    "bc": {},
    # Squared error rewards the mean, so it draws no noise. Like the others, it acts on each state.
    "diffusion_bc": {
        "chunk_length": 1,
        "model": {"width": 64, "layers": 1},
        "diffusion": {"temperature": 0.0, "sampling_steps": 3},
    },
}


def predictions(path: str, store: dingen.EpisodeStore, part: int, seed: int) -> dict[str, np.ndarray]:
    """Return each method's squared errors [steps, A] on the episodes of one part."""
    is_held_out = np.arange(len(store)) % _PARTS == part
    scored, count = store.select(is_held_out), int(is_held_out.sum())
    chosen = {"the mean action": store.select(~is_held_out).actions.mean(0), "the state": scored.observations}
    for name, settings in _POLICIES.items():
        config = {
            "env": {"type": "logs", "test_tasks": [part], "action_low": -math.pi, "action_high": math.pi},
            "dataset": {"path": path},
            "policy": {"type": name, **_SHARED, **settings},
            "pipeline": {"train_iter": _ITERATIONS, "eval_freq": 0, "device": "cpu"},
        }
        with tempfile.TemporaryDirectory() as folder:
            policy = dingen.load_policy(dingen.serial_pipeline(config, seed=seed, run_dir=folder).run_dir)
        actor = policy.actor(dingen.Briefing([0] * count, range(count)))
        chosen[name] = replay(actor, list(scored), policy.spec)
    return {name: np.square(actions - scored.actions) for name, actions in chosen.items()}


@click.command(help=__doc__)
@click.argument("path")
@click.option("--seed", default=0, help="The seed of training.")
def main(path: str, seed: int) -> None:
    """Print the mean squared errors."""
    store, errors = dingen.load_dataset(path), defaultdict(list)
    if len(store.tasks) > 1 or store.observations.shape != store.actions.shape:
        raise click.ClickException(f"{path} must be of one task, whose actions have the shape of its states.")
    if np.abs(store.actions).max() > math.pi:
        raise click.ClickException(f"{path} has actions beyond ±π. Give its angles in radians.")
    for part in range(_PARTS):
        for name, squares in predictions(path, store, part, seed).items():
            errors[name].append(squares)
    rows = [[name, np.concatenate(parts).mean(), *map(np.mean, parts)] for name, parts in errors.items()]
    click.echo(tabulate(rows, ["", "all", *(f"part {part}" for part in range(_PARTS))], floatfmt=".5f"))


if __name__ == "__main__":
    with errors_as_messages(debug=False):
        main()
