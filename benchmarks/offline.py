"""BC, TD3+BC, IQL and Decision Transformer beside d3rlpy: updates a second, and the return that they reach.

Both sides get the same file, network, batch, settings and threads, and run their own whole training
loop. They take turns, a block of updates each. d3rlpy pins another gymnasium, so the first run
installs it in an environment of its own in dingen's cache.
"""

import json
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import torch
from offline_episodes import mean_return
from peers import BLOCKS, TakeTurns, ask, peer_python
from tabulate import tabulate

import dingen
from dingen.cli.messages import errors_as_messages
from dingen.modes.launch import plan
from dingen.tasks.episodes.dataset import load_checked

_PEER = "d3rlpy==2.8.1"
# The network and the batch are d3rlpy's defaults for its actor-critics. The rest suits the pendulum.
_MLP: dict[str, Any] = {
    "model": {"hidden_sizes": [256, 256]},
    "learn": {"batch_size": 256, "learning_rate": 1e-3},
}
_CRITIC = _MLP | {"discount": 0.98, "target_rate": 0.02, "reward_scale": 0.1}
_POLICIES = {
    "bc": _MLP,
    "td3bc": _CRITIC | {"alpha": 2.5},
    "iql": _CRITIC | {"expectile": 0.9, "inverse_temperature": 30.0},
    "dt": {
        "context_length": 10,
        "return_scale": 1000.0,
        "target_return": -100.0,
        "model": {"width": 64, "layers": 2, "dropout": 0.1, "activation": "relu"},
        "learn": {"batch_size": 64, "learning_rate": 1e-3, "max_grad_norm": 0.25},
    },
}


def race(name: str, file: Path, python: Path, job: dict[str, Any]) -> tuple[float, float]:
    """Train both sides with one seed, and return each one's mean return on the same episodes."""
    settings = {**job, "name": name, "file": str(file), "policy": _POLICIES[name], "blocks": BLOCKS}
    command = [str(python), str(Path(__file__).with_name("offline_d3rlpy.py")), json.dumps(settings)]
    config = {
        "env": {"type": "gym_pendulum"},
        "dataset": {"path": str(file)},
        "policy": {"type": name, **_POLICIES[name]},
        "evaluator": {"episodes_per_task": 1},
        "pipeline": {"threads": job["threads"], "device": job["device"], "eval_freq": 0, "save_freq": 0},
        "hooks": {"take_turns": {}},
    }
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=file.parent
    ) as peer:
        TakeTurns.peer = peer
        ask(peer)
        run_dir = file.parent / f"{name}-{job['seed']}"
        dingen.serial_pipeline(config, job["seed"], train_iter=job["updates"], run_dir=run_dir)
        policy = dingen.load_policy(run_dir)
        return mean_return(policy.reset, policy.act, job["episodes"]), ask(peer)


def _episodes(path: str | None) -> dingen.EpisodeStore:
    overrides = {"dataset.path": path} if path else {}
    config = plan("serial_pipeline", "pendulum_bc", [], overrides, None, False)[0].config
    return load_checked(dingen.DATASET_REGISTRY.build(config.dataset, dingen.ENV_REGISTRY.build(config.env)))


def _spread(values: Sequence[float]) -> str:
    return f"{statistics.mean(values):.0f}" + (
        f" ± {statistics.stdev(values):.0f}" if len(values) > 1 else ""
    )


@click.command(help=__doc__)
@click.option("--json", "as_json", is_flag=True, help="End with a line of JSON: each method's speed-up.")
@click.option("--file", "path", help="Pendulum-v1 episodes. By default, the zoo's medium data.")
@click.option("--method", "names", multiple=True, default=list(_POLICIES), type=click.Choice(list(_POLICIES)))
@click.option("--updates", default=500, type=click.IntRange(BLOCKS), help="Updates in a run.")
@click.option("--seeds", default=1, type=click.IntRange(1), help="Runs of each method.")
@click.option("--episodes", default=30, type=click.IntRange(1), help="Episodes that score a run.")
@click.option("--threads", default=torch.get_num_threads(), type=click.IntRange(1))
@click.option("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
@click.option("--peer", type=click.Path(exists=True), help="A Python that has d3rlpy.")
def main(
    as_json: bool, path: str | None, names: Sequence[str], seeds: int, peer: str | None, **job: Any
) -> None:
    """Race each method."""
    python, rows, ratios = Path(peer).absolute() if peer else peer_python(_PEER), [], {}
    block = job["updates"] // BLOCKS
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "pendulum.hdf5")
        dingen.save_dataset(_episodes(path), file, "d4rl")
        for name in names:
            TakeTurns.seconds.clear()
            returns = [
                race(name, file, python, job | {"seed": s, "updates": block * BLOCKS}) for s in range(seeds)
            ]
            ours, theirs = (block / statistics.median(side) for side in zip(*TakeTurns.seconds, strict=True))
            ratios[name] = ours / theirs
            rows.append((name, ours, theirs, ratios[name], *map(_spread, zip(*returns, strict=True))))
    header = "method", "updates/s", "d3rlpy's", "speed-up", f"return after {block * BLOCKS}", "d3rlpy's"
    click.echo(tabulate(rows, header, floatfmt=".1f"))
    if as_json:
        click.echo(json.dumps(ratios))


if __name__ == "__main__":
    with errors_as_messages(debug=False):
        main()
