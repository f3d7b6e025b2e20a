"""The episodes that score both sides of an offline race, and a peer's turns. It imports neither side."""

import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium

TORQUE = 2.0
_FIRST_SEED = 1_000_000


class Turns:
    """Times each block of updates, and waits between them."""

    def __init__(self, block: int, compile_seconds: float = 0.0) -> None:
        self._block = block
        sys.stdin.readline()
        self.answer(compile_seconds)

    def answer(self, value: float) -> None:
        """Send a number, and wait to be asked again."""
        print("answer", value, flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self._started = time.perf_counter()

    def __call__(self, _algorithm: object, _epoch: int, step: int) -> None:
        """Run after each update."""
        if step % self._block == 0:
            self.answer(time.perf_counter() - self._started)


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
