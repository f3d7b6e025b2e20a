"""Playing whole episodes in a batch, for evaluation and for making data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from dingen.envs.episode import Episode
from dingen.envs.vector import TaskEnvs

# (observations [N, ...], rewards of the step before [N]) -> actions [N, A]
Controller: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Rollout:
    """A played episode, with the family's gauge at each step and its success, where the family has those."""

    episode: Episode
    readings: np.ndarray | None
    succeeded: bool | None


def roll_out(envs: TaskEnvs, tasks: Sequence[int], seeds: Sequence[int], act: Controller) -> list[Rollout]:
    """Play exactly one whole episode in each environment."""
    for index, (task, seed) in enumerate(zip(tasks, seeds, strict=True)):
        envs.reset(index, task, seed)
    gauge, spec, count = envs.family.gauge, envs.family.spec, len(tasks)
    lengths, terminated, reward = np.zeros(count, dtype=int), np.zeros(count, dtype=bool), np.zeros(count)
    success_key, succeeded = envs.family.success_key, np.zeros(count, dtype=bool)
    rows = []
    while envs.running.any():
        observation = envs.observations.copy()
        chosen = spec.checked(act(observation, reward), count)
        action = np.clip(chosen, spec.action_low, spec.action_high).astype(np.float32)
        lengths += envs.running
        steps = envs.step(action)
        reward = steps.rewards
        terminated |= steps.terminated
        if success_key:
            succeeded |= [bool(info.get(success_key)) for info in steps.infos]
        reading = [info.get(gauge.info_key, np.nan) for info in steps.infos] if gauge else reward
        rows.append((observation, action, reward, reading))
    observations, actions, rewards, readings = (
        np.stack(column, axis=1) for column in zip(*rows, strict=True)
    )
    return [
        Rollout(
            Episode(
                observations[index, :length],
                actions[index, :length],
                rewards[index, :length],
                task=int(tasks[index]),
                terminated=bool(terminated[index]),
                final_observation=envs.observations[index].copy(),
            ),
            readings[index, :length] if gauge else None,
            bool(succeeded[index]) if success_key else None,
        )
        for index, length in enumerate(lengths)
    ]
