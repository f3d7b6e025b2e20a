"""An evaluation's environments, spread over the run's cores once stepping them takes long enough."""

import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from dingen.cluster.child import LEAST_STARTING_SECONDS, Child, close_all
from dingen.cluster.sharing import MOST_HELPERS, SECONDS_FOR_A_HELPER, start_helpers
from dingen.envs.family import EnvFamily
from dingen.envs.rollout import roll_out
from dingen.envs.vector import NextEpisode, Steps, TaskEnvs
from dingen.errors import TrainingError, UserError
from dingen.utils.cache import digest_of
from dingen.utils.system.spinning import without_spinning
from dingen.utils.system.threads import cores_taken

# A smaller evaluation is not worth timing.
_LEAST_STEPS = 5000
_TIMED_STEPS = 20
# What a helper's share of one step must take, to be worth its two messages.
_LEAST_SHARE_SECONDS = 5e-4


class Simulators:
    """Opens an evaluator's environments. Each is new and has its own seed, so its place changes no score."""

    def __init__(self, family: EnvFamily) -> None:
        self._family = family
        self._step_seconds: float | None = None
        self._seconds_so_far = 0.0
        self._helpers: list[Child] = []
        self._may_start = family.is_self_contained
        weakref.finalize(self, close_all, self._helpers)

    @contextmanager
    def opened(self, tasks: Sequence[int], episodes: int = 1) -> Iterator[TaskEnvs]:
        """Yield an environment for each of `tasks`, which will play so many episodes."""
        if self._may_start and (wanted := self._helpers_wanted(tasks, episodes)) > 0:
            self._start(wanted, tasks[0])
        if not (helpers := self._helpers[: len(tasks) - 1]):
            with TaskEnvs(self._family, len(tasks)) as envs:
                yield envs
            return
        try:
            with without_spinning(), _SpreadEnvs(self._family, len(tasks), helpers) as envs:
                yield envs
        except BaseException:
            # An answer may be on its way, which the next evaluation would take for its own.
            self._stop()
            raise

    def _helpers_wanted(self, tasks: Sequence[int], episodes: int) -> int:
        steps = len(tasks) * episodes * self._family.episode_length
        if cores_taken() < 2 or len(tasks) < 2 or steps < _LEAST_STEPS:
            return 0
        self._step_seconds = self._step_seconds or _time_a_step(self._family, tasks[0])
        self._seconds_so_far += steps * self._step_seconds
        if self._seconds_so_far < 3 * SECONDS_FOR_A_HELPER:
            return 0
        shares = int(len(tasks) * self._step_seconds / _LEAST_SHARE_SECONDS)
        return min(cores_taken(), len(tasks), shares, MOST_HELPERS + 1) - 1

    def _start(self, count: int, task: int) -> None:
        """Keep the helpers only if each plays a trial episode just as this process does."""
        self._may_start = False
        self._helpers += start_helpers(count, _serve, self._family, task)
        agree = False
        try:
            with suppress(TrainingError, UserError):
                wanted = _trial(self._family, task)
                agree = all(helper.receive(LEAST_STARTING_SECONDS) == wanted for helper in self._helpers)
        finally:
            if not agree:
                self._stop()

    def _stop(self) -> None:
        close_all(self._helpers)
        self._helpers.clear()


def _idle_action(family: EnvFamily) -> np.ndarray:
    middle = np.mean([family.spec.action_low, family.spec.action_high], axis=0)
    return np.broadcast_to(middle, (1, *family.spec.action_shape))


def _time_a_step(family: EnvFamily, task: int) -> float:
    action, times = _idle_action(family), []
    with TaskEnvs(family, 1) as envs:
        for _ in range(_TIMED_STEPS):
            envs.begin(lambda _: (task, 0))
            started = time.perf_counter()
            envs.step(action)
            times.append(time.perf_counter() - started)
    return float(np.median(times))


def _trial(family: EnvFamily, task: int) -> str:
    with TaskEnvs(family, 1) as envs:
        episode = roll_out(envs, [task], [0], lambda *_: _idle_action(family))[0].episode
    return digest_of(episode.observations, episode.rewards)


class _SpreadEnvs(TaskEnvs):
    """This process steps the first share, and each helper one of the others."""

    def __init__(self, family: EnvFamily, count: int, helpers: Sequence[Child]) -> None:
        super().__init__(family, count)
        self._helpers, self._shares = helpers, np.array_split(np.arange(count), len(helpers) + 1)
        self._own = _Share(family)
        self._ask("open", [len(share) for share in self._shares])

    def begin(self, next_episode: NextEpisode) -> None:
        """Begin an episode in each idle environment that has a next one."""
        episodes = [None if running else next_episode(index) for index, running in enumerate(self.running)]
        self._ask("begin", [[episodes[index] for index in share] for share in self._shares])

    def step(self, *chunk: np.ndarray) -> Steps:
        """Execute these actions, each [N, ...]."""
        legal = [self.family.spec.checked(actions, len(self.running)) for actions in chunk]
        parts = self._ask("step", [[actions[share] for actions in legal] for share in self._shares])
        rewards, terminated, ended, infos = zip(*parts, strict=True)
        joined = (np.concatenate(column) for column in (rewards, terminated, ended))
        return Steps._make([*joined, [info for part in infos for info in part]])

    def __exit__(self, *error: object) -> None:
        if error[0] is None:
            self._ask("open", [0] * len(self._shares))
        self._own.open(0)

    def _ask(self, order: str, arguments: Sequence[Any]) -> list[Any]:
        for helper, argument in zip(self._helpers, arguments[1:], strict=True):
            helper.send((order, argument))
        answers = [self._own.answer(order, arguments[0]), *(helper.receive() for helper in self._helpers)]
        observations, running, results = zip(*answers, strict=True)
        if order != "open":
            self.observations[:], self.running[:] = np.concatenate(observations), np.concatenate(running)
        return list(results)


class _Share:
    """The environments of one process."""

    def __init__(self, family: EnvFamily) -> None:
        self._envs = TaskEnvs(family, 0)
        # An info may hold anything, and an evaluation reads only these.
        self._keys = family.success_key, family.gauge and family.gauge.info_key

    def answer(self, order: str, argument: Any) -> tuple[np.ndarray, np.ndarray, Any]:
        result = getattr(self, order)(argument)
        return self._envs.observations, self._envs.running, result

    def open(self, count: int) -> None:
        self._envs.close()
        self._envs = TaskEnvs(self._envs.family, count)

    def begin(self, episodes: Sequence[tuple[int, int] | None]) -> None:
        self._envs.begin(episodes.__getitem__)

    def step(self, chunk: Sequence[np.ndarray]) -> Steps:
        steps = self._envs.step(*chunk)
        return steps._replace(infos=[{k: info[k] for k in info if k in self._keys} for info in steps.infos])


def _serve(connection: Connection, family: EnvFamily, task: int) -> None:
    share = _Share(family)
    connection.send(_trial(family, task))
    try:
        while True:
            connection.send(share.answer(*connection.recv()))
    finally:
        share.open(0)
