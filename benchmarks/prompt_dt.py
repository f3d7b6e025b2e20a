"""Prompt-DT at the paper's size against a baseline built like the paper's code, on a GPU if there is one.

Both sides run in this process with the same threads, taking turns, and each figure is a median.
"""

import json
from itertools import count

import click
import numpy as np
import torch
from planned import planned_config
from prompt_dt_baseline import Baseline
from tabulate import tabulate
from timing import median_seconds

import dingen
from dingen.config.overrides import parse_overrides
from dingen.envs.rollout import roll_out
from dingen.envs.vector import TaskEnvs
from dingen.modes.assembly import Assembly, assemble
from dingen.policies.meta.prompt_dt import PromptActor, PromptDT
from dingen.train.learner import Learner
from dingen.utils.system.graphs import WARM_UP_CALLS

_ACTION_TOLERANCE = 1e-4


@torch.no_grad()
def largest_action_gap(assembly: Assembly) -> float:
    """Play an episode of each held-out task, comparing every action with the plain computation's."""
    policy, tasks = assembly.policy.eval(), list(assembly.task.run_episodes.split.evaluation)
    assert isinstance(policy, PromptDT) and assembly.task.run_episodes.store is not None
    actor = PromptActor(
        policy, dingen.Briefing(tasks, tasks, assembly.task.run_episodes.store.demonstrations(*tasks))
    )
    gaps = []

    def act(observations: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        actions = actor(observations, rewards)
        plain = policy.head.act(policy.features(actor.history | actor.prompts)[:, -1])
        gaps.append(float(np.abs(policy.action_scaler.restore(plain).cpu().numpy() - actions).max()))
        return actions

    with TaskEnvs(assembly.task, len(tasks)) as envs:
        roll_out(envs, tasks, tasks, act)
    return max(gaps)


@click.command(help=__doc__)
@click.option(
    "--json", "as_json", is_flag=True, help="End with a line of JSON: our speed over the baseline's."
)
@click.option("--rounds", default=5, help="Timed rounds of each measure.")
@click.option("--threads", type=int, help="CPU threads, for both sides.")
@click.option(
    "-o", "assignments", multiple=True, metavar="KEY=VALUE", help="Change the config, for both sides."
)
def main(as_json: bool, rounds: int, threads: int | None, assignments: tuple[str, ...]) -> None:
    """Measure updates, batch assembly and evaluation."""
    overrides = {
        "dataset.episodes_per_task": 20,
        "evaluator.episodes_per_task": 10,
        "pipeline.threads": threads,
    }
    config = planned_config("cheetah_vel_prompt_dt_paper", overrides | parse_overrides(assignments))
    assembly = assemble(config, to_train=True)
    policy, family, store = assembly.policy, assembly.task, assembly.task.run_episodes.store
    assert store is not None
    source = assembly.feed(fit_statistics=True).source
    learner, done = (
        Learner(policy, policy.stages()[0], config.pipeline.train_iter, assembly.execution),
        count(),
    )
    baseline = Baseline(
        config.policy,
        policy.spec,
        dingen.TrainingData.of(store, assembly.task.run_episodes.split.train),
        policy.device,
    )
    held_out = {
        task: (family.make_env(family.tasks[task]), list(store.demonstrations(task)))
        for task in assembly.task.run_episodes.split.evaluation
    }

    def our_update() -> None:
        learner.step(source.next_batch(0), next(done))

    for _ in range(WARM_UP_CALLS + 1 if assembly.execution.graph_updates else 0):
        our_update()
    update = median_seconds(our_update, baseline.update, rounds)
    batch = median_seconds(lambda: source.next_batch(0), baseline.batch, 10 * rounds)
    # The baseline's rate does not depend on how many episodes it plays, so it plays one for each task.
    evaluation = median_seconds(
        assembly.evaluate, lambda: [baseline.play(*task, seed=0) for task in held_out.values()], rounds
    )
    decisions = len(held_out) * family.episode_length
    rates = {
        "update": (1 / update[0], 1 / update[1]),
        "batch": (1 / batch[0], 1 / batch[1]),
        "evaluation": (
            decisions * config.evaluator.episodes_per_task / evaluation[0],
            decisions / evaluation[1],
        ),
    }
    rows = [
        ("updates a second", *rates["update"]),
        (f"ms for a batch of {config.policy.learn.batch_size}", 1000 * batch[0], 1000 * batch[1]),
        ("decisions a second", *rates["evaluation"]),
    ]
    ratios = {name: ours / theirs for name, (ours, theirs) in rates.items()}
    table = [(*row, ratio) for row, ratio in zip(rows, ratios.values(), strict=True)]
    click.echo(
        tabulate(
            table,
            (f"{policy.device}, {torch.get_num_threads()} threads", "dingen", "baseline", "speed-up"),
            floatfmt=".2f",
        )
    )
    gap = largest_action_gap(assembly)
    click.echo(f"Largest gap between an action and the plain computation's: {gap:.1e}")
    if gap > _ACTION_TOLERANCE:
        raise click.ClickException("The quick way of acting does not give the plain computation's actions.")
    if as_json:
        click.echo(json.dumps(ratios))


if __name__ == "__main__":
    main()
