"""How well `fqe` ranks policies: Spearman's correlation with their true discounted returns.

Twenty policies of mixed quality learn from each set of logs, by two methods for ten lengths
each. `fqe` then scores each from those logs at its default settings, and the simulator gives the truth.
"""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from peers import peer_python
from planned import planned_config
from tabulate import tabulate

import dingen
from dingen.envs.rollout import roll_out
from dingen.envs.vector import TaskEnvs
from dingen.modes.assembly import Assembly, assemble
from dingen.run.export import export_policy
from dingen.tasks.episodes.dataset import load_checked

_PEER = "d3rlpy==2.8.1"
_RANDOM = {"dataset.quality": "random"}
# Two methods for each set of logs, as a zoo config and any changes to it.
_METHODS: dict[str, list[tuple[str, dict[str, Any]]]] = {
    "pendulum_random": [("pendulum_iql", _RANDOM), ("pendulum_td3bc", _RANDOM)],
    "pendulum_medium": [("pendulum_iql", {}), ("pendulum_td3bc", {})],
    "cartpole_random": [("cartpole_iql", {}), ("cartpole_iql", {"policy.inverse_temperature": 0.3})],
    "hopper_medium": [("hopper_iql", {}), ("hopper_td3bc", {})],
}
_LENGTHS = 1, 10, 30, 100, 200, 400, 700, 1000, 1500, 2000
# fqe's return goes on past a time limit. After this many steps, under 1% of it is left.
_EPISODES, _STEPS = 50, 500


def true_return(assembly: Assembly, policy: dingen.Policy, discount: float) -> float:
    """Return the mean discounted return of fresh episodes."""
    tasks, seeds = [0] * _EPISODES, list(range(_EPISODES))
    longer = dingen.ENV_REGISTRY.build(assembly.config.env.model_copy(update={"episode_length": _STEPS}))
    with TaskEnvs(longer, _EPISODES) as envs:
        played = roll_out(envs, tasks, seeds, policy.actor(dingen.Briefing(tasks, seeds)))
    return float(np.mean([np.polyval(each.episode.rewards[::-1], discount) for each in played]))


def peers_estimate(python: Path, policy: dingen.Policy, logs: Path, discount: float, seed: int) -> float:
    """Return what d3rlpy's FQE makes of the same policy and logs."""
    export_policy(policy, exported := logs.with_name(f"{seed}.pt2"))
    command = [python, Path(__file__).with_name("fqe_d3rlpy.py"), logs, exported, discount, seed]
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False)
    if done.returncode:
        raise click.ClickException(f"d3rlpy's side failed:\n{done.stderr}")
    return float(done.stdout.split()[-1])


def measured(logs: str, folder: Path, peer: Path | None) -> list[dict[str, Any]]:
    """Return a row for each policy."""
    rows, (name, changes) = [], _METHODS[logs][0]
    scoring = {"evaluator": None, "evaluator.type": "fqe", "pipeline.device": "cpu"}
    config = planned_config(name, changes | scoring)
    assembly = assemble(config, to_train=True)
    file, discount = folder / "logs.hdf5", config.evaluator.discount
    dataset = dingen.DATASET_REGISTRY.build(config.dataset, dingen.ENV_REGISTRY.build(config.env))
    dingen.save_dataset(load_checked(dataset), file, "d4rl")
    quiet = {"pipeline.eval_freq": 0, "evaluator.episodes_per_task": 1, "pipeline.device": "cpu"}
    for seed, ((name, changes), length) in enumerate(product(_METHODS[logs], _LENGTHS)):
        run_dir = folder / str(seed)
        dingen.serial_pipeline(name, seed=seed, overrides=quiet | changes, train_iter=length, run_dir=run_dir)
        policy = dingen.load_policy(run_dir, device="cpu")
        with torch.no_grad():
            (found,) = assembly.evaluator.evaluate(policy, seed).table
        truth = true_return(assembly, policy, discount)
        rows.append({"config": name, "updates": length, "truth": truth, **found})
        if peer:
            rows[-1]["d3rlpy"] = peers_estimate(peer, policy, file, discount, seed)
    return rows


def rank_correlation(first: Sequence[float], second: Sequence[float]) -> float:
    """Return Spearman's coefficient. Equal values share their mean rank."""
    ranks = [np.sign(np.subtract.outer(values, values)).sum(1) for values in (first, second)]
    return float(np.corrcoef(ranks)[0, 1])


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(_METHODS)))
@click.option("--json", "as_json", is_flag=True, help="End with a line of JSON: each correlation.")
@click.option("--d3rlpy", "with_peer", is_flag=True, help="Also run d3rlpy's FQE, in its own environment.")
def main(names: Sequence[str], as_json: bool, with_peer: bool) -> None:
    """Measure each set of logs."""
    correlations, peer = {}, peer_python(_PEER) if with_peer else None
    for logs in names or _METHODS:
        with tempfile.TemporaryDirectory() as folder:
            rows = measured(logs, Path(folder), peer)
        truths = [row["truth"] for row in rows]
        correlations[logs] = rank_correlation(truths, [row["discounted return"] for row in rows])
        covered = sum(row["95% from"] <= row["truth"] <= row["to"] for row in rows)
        click.echo(tabulate(rows, "keys", floatfmt=".2f"))
        click.echo(f"{logs}: correlation {correlations[logs]:.2f}, and {covered} intervals hold the truth.")
        if peer:
            correlations[f"{logs}_d3rlpy"] = theirs = rank_correlation(truths, [r["d3rlpy"] for r in rows])
            click.echo(f"{logs}: d3rlpy's correlation {theirs:.2f}.")
    if as_json:
        click.echo(json.dumps(correlations))


if __name__ == "__main__":
    main()
