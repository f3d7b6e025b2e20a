"""What offline.py and offline_jax.py share: the settings of both sides, and a race on the pendulum."""

import json
import statistics
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from offline_episodes import mean_return
from peers import BLOCKS, TakeTurns, ask
from planned import planned_config

import dingen
from dingen.tasks.episodes.dataset import load_checked

# The network and the batch are d3rlpy's defaults for its actor-critics. The rest suits the pendulum.
_MLP: dict[str, Any] = {
    "model": {"hidden_sizes": [256, 256]},
    "learn": {"batch_size": 256, "learning_rate": 1e-3},
}
_CRITIC = _MLP | {"discount": 0.98, "target_rate": 0.02, "reward_scale": 0.1}
POLICIES = {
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


class Race(NamedTuple):
    """Each pair is ours, and then the peer's."""

    rates: tuple[float, float]
    """Updates a second, in the median turn."""
    returns: tuple[str, str]
    """The mean over seeds, with their standard deviation."""
    compile_seconds: tuple[float, float]
    """In the first run. Ours is by how much its first turn was longer than the median."""


def write_episodes(path: str | None, folder: Path) -> Path:
    """Write these episodes, or the zoo's, as a file that both sides read."""
    overrides = {"dataset.path": path} if path else {}
    config = planned_config("pendulum_bc", overrides)
    store = load_checked(dingen.DATASET_REGISTRY.build(config.dataset, dingen.ENV_REGISTRY.build(config.env)))
    dingen.save_dataset(store, file := folder / "pendulum.hdf5", "d4rl")
    return file


def config_of(name: str, file: Path, pipeline: dict[str, Any]) -> dict[str, Any]:
    """Return our side's config."""
    return {
        "env": {"type": "gym_pendulum"},
        "dataset": {"path": str(file)},
        "policy": {"type": name, **POLICIES[name]},
        "evaluator": {"episodes_per_task": 1},
        "pipeline": {"eval_freq": 0, "save_freq": 0, **pipeline},
    }


def race(
    name: str, file: Path, peer: Sequence[Path], seeds: int, job: dict[str, Any], **pipeline: Any
) -> Race:
    """Train both sides with each seed. `peer` is the other side's Python and script."""
    block = job["updates"] // BLOCKS
    settings = {**job, "name": name, "file": str(file), "policy": POLICIES[name], "blocks": BLOCKS}
    config = config_of(name, file, {"threads": job["threads"], "device": job["device"], **pipeline})
    TakeTurns.seconds.clear()
    returns, starts = [], []
    for seed in range(seeds):
        command = [*map(str, peer), json.dumps(settings | {"seed": seed, "updates": block * BLOCKS})]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=file.parent
        ) as TakeTurns.peer:
            compiling, run_dir = ask(TakeTurns.peer), file.parent / f"{name}-{job['threads']}-{seed}"
            hooked: dict[str, Any] = config | {"hooks": {"take_turns": {}}}
            dingen.serial_pipeline(hooked, seed, train_iter=block * BLOCKS, run_dir=run_dir)
            policy = dingen.load_policy(run_dir)
            returns.append((mean_return(policy.reset, policy.act, job["episodes"]), ask(TakeTurns.peer)))
            starts.append((TakeTurns.first_seconds, compiling))
    ours, theirs = map(statistics.median, zip(*TakeTurns.seconds, strict=True))
    our_returns, their_returns = map(_spread, zip(*returns, strict=True))
    return Race(
        (block / ours, block / theirs), (our_returns, their_returns), (starts[0][0] - ours, starts[0][1])
    )


def _spread(values: Sequence[float]) -> str:
    deviation = f" ± {statistics.stdev(values):.0f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.0f}{deviation}"
