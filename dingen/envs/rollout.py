"""Playing whole episodes in a batch, for evaluation and for making data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from dingen.envs.camera_rows import GrowingCameraRows
from dingen.envs.episode import Episode
from dingen.envs.vector import TaskEnvs

# (observations [N, ...], rewards of the step before [N]) -> actions [N, A]
Controller: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]
# (whose episodes have ended [N], observations [N, ...], rewards [N])
EpisodeEnd: TypeAlias = Callable[[np.ndarray, np.ndarray, np.ndarray], None]


@dataclass(frozen=True)
class Rollout:
    """A played episode, with the family's gauge at each step and its success, where the family has those."""

    episode: Episode
    readings: np.ndarray | None
    succeeded: bool | None
    seed: int
    """What its environment was reset with."""


def roll_out(envs: TaskEnvs, tasks: Sequence[int], seeds: Sequence[int], act: Controller) -> list[Rollout]:
    """Play exactly one whole episode in each environment."""
    return [trial[0] for trial in roll_out_trials(envs, tasks, [[seed] for seed in seeds], act)]


def roll_out_trials(
    envs: TaskEnvs,
    tasks: Sequence[int],
    seeds: Sequence[Sequence[int]],
    act: Controller,
    on_end: EpisodeEnd | None = None,
) -> list[list[Rollout]]:
    """Play an episode for each of an environment's seeds, in a row.

    An environment begins its next episode at once, so `act` sees no idle step before a trial is over.
    """
    episodes = [iter([(task, seed) for seed in trial]) for task, trial in zip(tasks, seeds, strict=True)]
    envs.begin(lambda index: next(episodes[index], None))
    gauge, spec, count = envs.family.gauge, envs.family.spec, len(tasks)
    success_key, reward = envs.family.success_key, np.zeros(count)
    rows = []
    # As float32, the images of a long evaluation would take gigabytes.
    images = GrowingCameraRows(spec.layout) if spec.cameras else None
    # For each environment and episode: the row after its last, whether it terminated, and what followed.
    ends: list[list[tuple[int, bool, np.ndarray]]] = [[] for _ in tasks]
    while envs.running.any():
        observation = envs.observations.copy()
        action = spec.checked(act(observation, reward), count)
        steps = envs.step(action)
        reward = steps.rewards
        success = [bool(info.get(success_key)) for info in steps.infos] if success_key else reward
        reading = [info.get(gauge.info_key, np.nan) for info in steps.infos] if gauge else reward
        if images:
            images.append(observation)
        rows.append((reward if images else observation, action, reward, reading, success))
        if (ended := steps.ended).any():
            if on_end:
                on_end(ended, envs.observations, reward)
            for index in np.flatnonzero(ended).tolist():
                ends[index].append(
                    (len(rows), bool(steps.terminated[index]), envs.observations[index].copy())
                )
            envs.begin(lambda index: next(episodes[index], None))
            reward = np.where(ended & envs.running, 0.0, reward)
    columns = [np.stack(column, axis=1) for column in zip(*rows, strict=True)]
    seen = images.finish() if images else None

    def cut(index: int, number: int, start: int, stop: int, terminated: bool, final: np.ndarray) -> Rollout:
        observations, actions, rewards, readings, successes = (
            column[index, start:stop] for column in columns
        )
        episode = Episode(
            observations if seen is None else seen[start * count + index : stop * count : count],
            actions,
            rewards,
            task=int(tasks[index]),
            terminated=terminated,
            final_observation=final,
        )
        succeeded = bool(successes.any()) if success_key else None
        return Rollout(episode, readings if gauge else None, succeeded, seeds[index][number])

    return [
        [
            cut(index, number, trial_ends[number - 1][0] if number else 0, *end)
            for number, end in enumerate(trial_ends)
        ]
        for index, trial_ends in enumerate(ends)
    ]
