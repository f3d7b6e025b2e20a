"""Retrain the actors that the zoo ships: `python entry/train_actors.py cheetah_vel cheetah_dir`.

The expert is the final policy of the zoo's `<family>_sac`. The medium actor is its first snapshot
that is halfway from the untrained score to the expert's. Both are judged on training tasks.
"""

import copy
import sys
from pathlib import Path
from typing import Any

import click

import dingen
from dizoo.actors import ShippedActorFamily, save_actor


@dingen.HOOK_REGISTRY.register("export_actors")
class ExportActors(dingen.Hook):
    """Keeps a snapshot at each evaluation, and writes the expert and medium actors at the end."""

    class Config(dingen.Hook.Config):
        """Settings of `export_actors`."""

        folder: str | None = None
        """Where to write the actors. By default, over the zoo's own."""

    config: Config

    def on_start(self, training: dingen.Training) -> None:
        """Start with no snapshots."""
        self._snapshots: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def on_evaluation(self, training: dingen.Training, evaluation: dingen.Evaluation) -> None:
        """Keep the present weights with their score."""
        notes = {
            "score": evaluation.score,
            "env_step": training.source.env_step,
            "seed": training.config.seed,
        }
        self._snapshots.append((notes, copy.deepcopy(training.policy.state_dict())))

    def on_end(self, training: dingen.Training) -> None:
        """Write both actors, if the run got to its end."""
        if not (training.finished and training.evaluation):
            return
        halfway = (self._snapshots[0][0]["score"] + training.evaluation.score) / 2
        medium = next(snapshot for snapshot in self._snapshots if snapshot[0]["score"] >= halfway)
        family = dingen.ENV_REGISTRY.get(training.config.env.type)
        policy: Any = copy.deepcopy(training.policy)
        for quality, (notes, weights) in {"medium": medium, "expert": self._snapshots[-1]}.items():
            path = family.actor_path(quality)
            path = Path(self.config.folder or path.parent) / path.name
            path.parent.mkdir(parents=True, exist_ok=True)
            policy.load_state_dict(weights)
            save_actor(policy, path, notes)
            click.echo(f"{path}: {notes}")


@click.command(help=__doc__)
@click.argument("families", nargs=-1, required=True)
@click.option("--out", metavar="DIR", help="Write the actors here, and leave the zoo's own alone.")
@click.option("--env-step", type=int, help="Train for this many environment steps.")
def main(families: tuple[str, ...], out: str | None, env_step: int | None) -> None:
    """Train each family's SAC and export its actors."""
    overrides = {
        "evaluator.split": "train",
        "evaluator.episodes_per_task": 2,
        "hooks.export_actors.folder": out,
    }
    try:
        for name in families:
            if not issubclass(dingen.ENV_REGISTRY.get(name), ShippedActorFamily):
                raise dingen.UserError(f"The env '{name}' has no stored actors. Name one of the zoo's.")
        for name in families:
            dingen.serial_pipeline(f"{name}_sac", overrides=overrides, env_step=env_step)
    except dingen.UserError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(2)


if __name__ == "__main__":
    main()
