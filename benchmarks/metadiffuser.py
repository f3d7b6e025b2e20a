"""MetaDiffuser's decisions a second in one environment on one core, beside the config at the paper's size.

Both replan at every step, through `policy.act`, and the simulator's time is included. Speed does not
depend on the weights, so neither is trained.
"""

import json
from collections.abc import Callable, Sequence

import click
from tabulate import tabulate
from timing import median_seconds

from dingen.config.overrides import parse_overrides
from dingen.pipelines.assembly import assemble
from dingen.pipelines.launch import plan

# Steps in one timed round. The larger model gets fewer, so that both take a like time.
_STEPS = {"cheetah_vel_metadiffuser": 200, "cheetah_vel_metadiffuser_paper": 5}


def player(name: str, assignments: Sequence[str] = ()) -> Callable[[], None]:
    """Return a function that plays the first steps of an episode with this config's policy."""
    overrides = {
        "pipeline": {"device": "cpu", "threads": 1},
        "dataset": {"episodes_per_task": 1, "prompt_episodes_per_task": 0},
        "policy.replan_every": 1,
        **parse_overrides(assignments),
    }
    (job,) = plan("serial_pipeline", name, [], overrides, None, False)
    assembly = assemble(job.config, to_train=False)
    family, policy = assembly.family, assembly.policy
    assert assembly.store is not None
    task = family.test_tasks[0]
    env = family.make_env(family.tasks[task])
    demonstrations = assembly.store.demonstrations(task)

    def play() -> None:
        policy.reset(demonstrations)
        observation, _ = env.reset(seed=0)
        for _ in range(_STEPS[name]):
            observation, *_ = env.step(policy.act(observation))

    return play


@click.command(help=__doc__)
@click.option(
    "--json", "as_json", is_flag=True, help="End with a line of JSON: the laptop config's speed-up."
)
@click.option("--rounds", default=7, help="Timed rounds.")
@click.option("-o", "assignments", multiple=True, metavar="KEY=VALUE", help="Change the laptop config.")
def main(as_json: bool, rounds: int, assignments: Sequence[str]) -> None:
    """Measure both configs."""
    laptop, paper = _STEPS
    seconds = median_seconds(player(laptop, assignments), player(paper), rounds)
    rates = {name: steps / each for (name, steps), each in zip(_STEPS.items(), seconds, strict=True)}
    rows = [(name, rate, rate / rates[paper]) for name, rate in rates.items()]
    click.echo(tabulate(rows, ("1 thread", "decisions a second", "speed-up"), floatfmt=".1f"))
    if as_json:
        click.echo(json.dumps({"decisions": rates[laptop] / rates[paper]}))


if __name__ == "__main__":
    main()
