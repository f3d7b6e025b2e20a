"""The episodes that score both sides of offline.py. It imports neither side."""

from collections.abc import Callable
from typing import Any

import gymnasium

_FIRST_SEED = 1_000_000


def mean_return(reset: Callable[[], object], act: Callable[[Any, float], Any], episodes: int) -> float:
    """Play the pendulum from fixed starts. `act` takes an observation and the last reward."""
    env, total = gymnasium.make("Pendulum-v1"), 0.0
    for number in range(episodes):
        reset()
        observation, reward, ended = env.reset(seed=_FIRST_SEED + number)[0], 0.0, False
        while not ended:
            observation, paid, terminated, truncated, _ = env.step(act(observation, reward))
            reward, ended = float(paid), terminated or truncated
            total += reward
    return total / episodes
