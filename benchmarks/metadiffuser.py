"""MetaDiffuser's decisions a second in one environment on one core, beside the config at the paper's size.

Both replan at every step, through `policy.act`, and the simulator's time is included. Speed does not
depend on the weights, so neither is trained. Then the denoiser's updates at the paper's size, on a GPU
if there is one, beside the same network in a plain loop.
"""

import copy
import json
import random
from collections.abc import Callable, Sequence

import click
import numpy as np
import torch
from planned import planned_config
from tabulate import tabulate
from timing import median_seconds
from torch.utils.data import default_collate

from dingen.config.overrides import parse_overrides
from dingen.data.store import STEP_COLUMNS
from dingen.modes.assembly import assemble
from dingen.train.learner import Learner

# Steps in one timed round. The larger model gets fewer, so that both take a like time.
_STEPS = {"cheetah_vel_metadiffuser": 200, "cheetah_vel_metadiffuser_paper": 5}


def player(name: str, assignments: Sequence[str] = (), compiled: bool = False) -> Callable[[], None]:
    """Return a function that plays the first steps of an episode with this config's policy."""
    overrides = {
        "pipeline": {"device": "cpu", "threads": 1},
        "dataset": {"episodes_per_task": 1, "prompt_episodes_per_task": 0},
        "policy.replan_every": 1,
        **parse_overrides(assignments),
    }
    config = planned_config(name, overrides)
    assembly = assemble(config, to_train=False)
    family, policy = assembly.task, assembly.policy
    assert assembly.task.run_episodes.store is not None
    task = family.test_tasks[0]
    env = family.make_env(family.tasks[task])
    demonstrations = assembly.task.run_episodes.store.demonstrations(task)

    if compiled:
        policy.compile()

    def play() -> None:
        policy.reset(demonstrations)
        observation, reward = env.reset(seed=0)[0], None
        for _ in range(_STEPS[name]):
            observation, reward, *_ = env.step(policy.act(observation, reward))

    return play


def updaters() -> tuple[Callable[[], None], Callable[[], None]]:
    """Return some updates by the learner, and as many by a loop that cuts each sample apart on the CPU."""
    overrides = {"dataset": {"episodes_per_task": 1, "prompt_episodes_per_task": 0}}
    config = planned_config("cheetah_vel_metadiffuser_paper", overrides)
    assembly = assemble(config, to_train=True)
    policy, source = assembly.policy, assembly.feed(fit_statistics=True).source
    plain, learn = copy.deepcopy(policy), policy.config.learn
    learner = Learner(policy, policy.stages()[-1], config.pipeline.train_iter, assembly.execution)
    (update,) = plain.stages()[-1].updates
    optimiser, average = torch.optim.Adam(update.parameters), [p.detach().clone() for p in update.parameters]
    assert assembly.task.run_episodes.store is not None
    episodes, decay = list(assembly.task.run_episodes.store), learn.ema_decay or 0.0
    lengths = {"": config.policy.horizon, "context_": config.policy.context_length + 1}
    count = 20 if policy.device.type == "cuda" else 1

    def sample() -> dict[str, np.ndarray]:
        episode, rows = random.choice(episodes), dict[str, np.ndarray]()
        for prefix, length in lengths.items():
            start = random.randrange(len(episode.rewards) - length)
            rows |= {prefix + key: getattr(episode, key)[start : start + length] for key in STEP_COLUMNS}
            rows[prefix + "mask"] = np.ones(length, dtype=bool)
        return rows

    def ours() -> None:
        for done in range(count):
            learner.step(source.next_batch(done), done)

    def baseline() -> None:
        for _ in range(count):
            batch = default_collate([sample() for _ in range(learn.batch_size)])
            loss = update.loss({key: rows.to(policy.device) for key, rows in batch.items()})
            optimiser.zero_grad()
            (loss.total / loss.count).backward()
            optimiser.step()
            for kept, parameter in zip(average, update.parameters, strict=True):
                kept.lerp_(parameter.detach(), 1 - decay)
            loss.total.item()

    return ours, baseline


@click.command(help=__doc__)
@click.option(
    "--json", "as_json", is_flag=True, help="End with a line of JSON: the laptop config's speed-up."
)
@click.option("--compile/--no-compile", "compiles", default=True, help="Also time it after policy.compile().")
@click.option("--rounds", default=7, help="Timed rounds.")
@click.option("-o", "assignments", multiple=True, metavar="KEY=VALUE", help="Change the laptop config.")
def main(as_json: bool, compiles: bool, rounds: int, assignments: Sequence[str]) -> None:
    """Measure both configs."""
    laptop, paper = _STEPS
    seconds = median_seconds(player(laptop, assignments), player(paper), rounds)
    rates = {name: steps / each for (name, steps), each in zip(_STEPS.items(), seconds, strict=True)}
    ratios = {"decisions": rates[laptop] / rates[paper]}
    if compiles:
        plain, quick = median_seconds(player(laptop, assignments), player(laptop, assignments, True), rounds)
        rates[f"{laptop}, compiled"] = _STEPS[laptop] / quick
        ratios["compiled"] = ratios["decisions"] * plain / quick
    rows = [(name, rate, rate / rates[paper]) for name, rate in rates.items()]
    click.echo(tabulate(rows, ("1 thread", "decisions a second", "speed-up"), floatfmt=".1f"))
    ours, baseline = median_seconds(*updaters(), rounds)
    click.echo(f"Updates of {paper}: {baseline / ours:.2f} times the plain loop's")
    if as_json:
        click.echo(json.dumps(ratios | {"update": baseline / ours}))


if __name__ == "__main__":
    main()
