"""How closely each of gymnasium's simulators replays logged steps of a hopper, halfcheetah or walker2d.

Each step starts from its logged state and takes the logged action. Its error is the root mean square
difference from the logged next observation, with each column in standard deviations of its change in a step.
"""

from typing import Any

import click
import numpy as np
from tabulate import tabulate

import dingen
from dingen.cli.messages import errors_as_messages
from dingen.data.finding.d4rl_ids import DATASETS
from dingen.data.store import EpisodeStore
from dingen.tasks.control.single import SingleTask

# The hopper and the walker observe velocities clipped to this, so such a row does not give the state.
_CLIPPED = 10.0
_MOST_STEPS = 20_000


def replay_errors(logs: EpisodeStore, **settings: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return each step's error in the next observation and in the reward, for these `env` settings."""
    rows = np.setdiff1d(np.arange(len(logs.rewards)), logs.offsets[1:] - 1)
    rows = rows[(np.abs(logs.observations[rows]) != _CLIPPED).all(1)][:_MOST_STEPS]
    now, following = logs.observations[rows].astype(np.float64), logs.observations[rows + 1]
    with SingleTask(SingleTask.Config(type="gym", **settings)).make_env() as env:
        robot: Any = env.unwrapped
        # Observations leave out the position along the track.
        positions, steps = robot.model.nq - 1, []
        for state, action in zip(now, logs.actions[rows], strict=True):
            robot.set_state(np.r_[0, state[:positions]], state[positions:])
            steps.append(robot.step(action)[:2])
    observations, rewards = map(np.array, zip(*steps, strict=True))
    errors = (observations - following) / (following - now).std(0)
    return np.sqrt(np.square(errors).mean(1)), np.abs(rewards - logs.rewards[rows])


@click.command(help=__doc__)
@click.argument("dataset_id", metavar="D4RL_ID")
@click.option("--path", help="A file to read in place of the id's own, such as a sample of it.")
def main(dataset_id: str, path: str | None) -> None:
    """Print a row for each simulator."""
    if not (dataset_id in DATASETS and dataset_id.startswith(("hopper", "halfcheetah", "walker2d"))):
        raise click.ClickException(f"{dataset_id} is no runner's id. Give one such as hopper-medium-v2.")
    with errors_as_messages(debug=False):
        logs = dingen.load_dataset(path or dataset_id)
    known, table = DATASETS[dataset_id], []
    newest = {"id": known.env_id, "options": known.env_options}
    older = {"id": str(known.env_id).replace("-v5", "-v4")}
    for settings in (older, newest, newest | {"old_capsule_inertia": True}):
        states, rewards = replay_errors(logs, **settings)
        name = f"{settings['id']}{', old inertia' * ('old_capsule_inertia' in settings)}"
        table.append([name, len(states), *np.quantile(states, [0.5, 0.99]), np.median(rewards)])
    headers = ["env", "steps", "median error", "99th percentile", "median error of the reward"]
    click.echo(tabulate(table, headers, floatfmt=".2g"))


if __name__ == "__main__":
    main()
