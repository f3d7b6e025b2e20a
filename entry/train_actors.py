"""Retrain the actors that the zoo ships: `python entry/train_actors.py cheetah_vel cheetah_dir`.

The expert is the best snapshot of the zoo's `<family>_sac`. The medium actor is the snapshot
nearest to halfway from the untrained score to the expert's. Both are judged on training tasks.
"""

import shutil
from pathlib import Path
from typing import Any

import click

import dingen
from dingen.cli.messages import errors_as_messages
from dingen.policies.online.sac import SAC
from dizoo.actors import ShippedActorFamily, save_actor

_EARLY_SNAPSHOTS = (400, 600, 900, 1400, 2000)


@dingen.HOOK_REGISTRY.register("export_actors")
class ExportActors(dingen.Hook):
    """Keeps a snapshot at each evaluation, and writes the expert and medium actors at the end."""

    class Config(dingen.Hook.Config):
        """Settings of `export_actors`."""

        folder: str | None = None
        """Where to write the actors. By default, over the zoo's own."""

    config: Config

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._scores: dict[str, float] = {}

    def after_step(self, training: dingen.Training) -> None:
        """Take a few more snapshots at the start, where a hopper passes halfway."""
        if training.train_iter in _EARLY_SNAPSHOTS:
            training.evaluate()

    def on_evaluation(self, training: dingen.Training, evaluation: dingen.Evaluation) -> None:
        """Write the present actor to the run folder, where a resumed run finds it again."""
        assert isinstance(training.policy, SAC)
        notes = {
            "score": evaluation.score,
            "env_step": training.source.env_step,
            "seed": training.config.seed,
        }
        name = f"actor_{training.train_iter:09d}.safetensors"
        save_actor(training.policy, training.folder.path / name, notes)
        self._scores[name] = evaluation.score

    def on_end(self, training: dingen.Training) -> None:
        """Copy both actors out, if the run got to its end."""
        if not (training.finished and training.evaluation):
            return
        scores = self._scores
        expert = max(scores, key=lambda name: scores[name])
        halfway = (scores[min(scores)] + scores[expert]) / 2
        medium = min(scores, key=lambda name: abs(scores[name] - halfway))
        family = dingen.ENV_REGISTRY.get(training.config.env.type)
        for quality, name in {"medium": medium, "expert": expert}.items():
            path = family.actor_path(quality)
            path = Path(self.config.folder or path.parent) / path.name
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(training.folder.path / name, path)
            click.echo(f"{path}: {name}, which scores {scores[name]:.1f}")

    def state_dict(self) -> dict[str, Any]:
        """Return the score of each snapshot."""
        return dict(self._scores)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Undo `state_dict`."""
        self._scores = dict(state)


@click.command(help=__doc__)
@click.argument("families", nargs=-1, required=True)
@click.option("--out", metavar="DIR", help="Write the actors here, and leave the zoo's own alone.")
@click.option("--env-step", type=int, help="Train for this many environment steps.")
@click.option("--runs", metavar="DIR", help="Keep a run folder for each family here, and resume from it.")
def main(families: tuple[str, ...], out: str | None, env_step: int | None, runs: str | None) -> None:
    """Train each family's SAC and export its actors."""
    with errors_as_messages(debug=False):
        for name in families:
            if not issubclass(dingen.ENV_REGISTRY.get(name), ShippedActorFamily):
                raise dingen.UserError(f"The env '{name}' has no stored actors. Name one of the zoo's.")
        for name in families:
            overrides: dict[str, Any] = {"evaluator.split": "train", "hooks.export_actors.folder": out}
            if len(dingen.ENV_REGISTRY.get(name).tasks) > 1:
                overrides["evaluator.episodes_per_task"] = 2
            config = f"{dingen.ENV_REGISTRY.get(name).actor_name}_sac"
            run_dir = None if runs is None else Path(runs) / name
            dingen.serial_pipeline(
                config, overrides=overrides, env_step=env_step, run_dir=run_dir, resume=bool(run_dir)
            )


if __name__ == "__main__":
    main()
