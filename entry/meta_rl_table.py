"""Tune eight meta-RL methods with one budget, and write the table of docs/meta-baselines.md.

Each winner is trained on three seeds, and scored on held-out tasks with logged context and with none.
Finished work is skipped, so the same command continues where it ended.
"""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click

from dingen.utils.files import write_json

# One setting that matters to each method: its default, and two others.
_SPACES: dict[str, dict[str, list[float]]] = {
    "belief": {"policy.expectile": [0.7, 0.6, 0.8]},
    "metadiffuser": {"policy.guide.reward_weight": [1.2, 0.6, 2.4]},
    "prompt_dt": {"policy.context_length": [5, 3, 8]},
    "meta_dt": {"policy.context_length": [6, 4, 9]},
    "ad": {"policy.learn.learning_rate": [3e-3, 1.5e-3, 6e-3]},
    "focal": {"policy.discount": [0.9, 0.8, 0.95]},
    "csro": {"policy.club_weight": [0.01, 0.001, 0.1]},
    "unicorn": {"policy.metric_weight": [0.15, 0.05, 0.5]},
}
_TRIAL_LENGTH = 1500
_FAMILIES = {
    **dict.fromkeys(("point_robot", "cheetah_vel", "ant_dir"), tuple(_SPACES)),
    "dark_room": ("belief", "prompt_dt", "meta_dt", "ad"),
}
_SHOWN = {"type": "meta"}
_ADAPTING = {"type": "adaptation", "episodes": 20, "trials_per_task": 3}


def evaluators_of(family: str) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Return the evaluator that tunes all methods, and the other. A demonstration gives Dark Room away."""
    return (_ADAPTING, _SHOWN) if family == "dark_room" else (_SHOWN, _ADAPTING)


def write_grid(family: str, folder: Path) -> Path:
    """Write a config for each method, at its defaults, and the sweep over them."""
    folder.mkdir(parents=True, exist_ok=True)
    for method in _FAMILIES[family]:
        config = {
            "env": {"type": family},
            "dataset": {"quality": "mixed"},
            "policy": {"type": method},
            "evaluator": evaluators_of(family)[0],
            "pipeline": {"eval_freq": 0},
        }
        write_json(folder / f"{method}.json", config)
    sweep = {
        "by_config": {method: _SPACES[method] for method in _FAMILIES[family]},
        "overrides": {"pipeline.train_iter": _TRIAL_LENGTH},
    }
    configs = [f"{method}.json" for method in _FAMILIES[family]]
    write_json(grid := folder / "grid.json", {"configs": configs, "seeds": [0, 1, 2], "sweep": sweep})
    return grid


def dingen(*words: object) -> None:
    """Run a dingen command, and end with its status if it fails."""
    if status := subprocess.run([sys.executable, "-m", "dingen", *map(str, words)], check=False).returncode:
        sys.exit(status)


def score_again(run: Path, evaluator: Mapping[str, Any]) -> None:
    """Score a finished run with its other evaluator, unless that has been done."""
    if not (run / "eval.jsonl").exists():
        settings = [f"-oevaluator.{key}={value}" for key, value in evaluator.items()]
        dingen("-m", "eval", "--run-dir", run, "-opipeline.threads=1", *settings)


@click.command(help=__doc__)
@click.argument("families", nargs=-1, type=click.Choice(list(_FAMILIES)))
@click.option("--out", type=Path, default="runs/meta_rl", metavar="DIR", help="Holds the runs and tables.")
@click.option("--jobs", type=click.IntRange(1), default=2, help="Runs at a time, each on one thread.")
@click.option("-o", "assignments", multiple=True, metavar="KEY=VALUE", help="Change every grid, to try it.")
def main(families: Sequence[str], out: Path, jobs: int, assignments: Sequence[str]) -> None:
    """Run each family's sweep, add the second scores, and compare all."""
    for family in families or _FAMILIES:
        grid, runs = write_grid(family, out / "configs" / family), out / family
        settings = [f"-o{assignment}" for assignment in (f"workers={jobs}", *assignments)]
        dingen("-m", "benchmark", "-c", grid, "--run-dir", runs, *settings)
        finals = sorted(result.parent for result in runs.glob("*/*/seed*/result.json"))
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(score_again, finals, [evaluators_of(family)[1]] * len(finals)))
    dingen("report", out, *(f"--out={out / 'table'}.{kind}" for kind in ("md", "tex", "csv", "html")))


if __name__ == "__main__":
    main()
