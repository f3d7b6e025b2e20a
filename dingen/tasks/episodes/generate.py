"""Making a family's data by rolling out a policy, and caching it."""

import hashlib
import json
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from dingen.cluster.sharing import shared_map
from dingen.data.formats import native
from dingen.data.store import EpisodeStore, Provenance
from dingen.envs.episode import Episode
from dingen.envs.family import Behaviour, DataQuality, EnvFamily, Quality, simulator_of
from dingen.envs.rollout import Controller, Rollout, roll_out
from dingen.envs.vector import TaskEnvs
from dingen.errors import UserError
from dingen.tasks.base import SplitSettings, Task
from dingen.utils.cache import cache_folder, cached_at, digest_of
from dingen.utils.progress import progress_bar
from dingen.utils.seeds import derive_seed
from dingen.utils.system.threads import cores_taken, threads_restored

# (task, a seed for each episode) -> what acts in those episodes
MakeController: TypeAlias = Callable[[int, Sequence[int]], Controller]

# These fields of a spec join a cache's key only where they are set, so that earlier caches stay in use.
_IF_SET = ("whole_actions", "categories", "cameras", "image_features")


@dataclass(frozen=True)
class Order:
    """How much data to make for each task, and from which seed."""

    episodes: int
    prompt_episodes: int
    seed: int


class _TaskPlayer:
    """Plays one task's episodes. A copy in another process has environments of its own."""

    def __init__(self, family: EnvFamily, order: Order, make_controller: MakeController) -> None:
        self._order, self._make_controller = order, make_controller
        self.envs = TaskEnvs(family, order.episodes + order.prompt_episodes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _TaskPlayer, (self.envs.family, self._order, self._make_controller)

    def __call__(self, task: int) -> list[Episode]:
        order, count = self._order, len(self.envs.running)
        seeds = [derive_seed(order.seed, "data", task, number) for number in range(count)]
        rollouts = roll_out(self.envs, [task] * count, seeds, self._make_controller(task, seeds))
        return [replace(r.episode, is_prompt=number >= order.episodes) for number, r in enumerate(rollouts)]


def _fingerprint(episodes: Sequence[Episode]) -> str:
    return digest_of(*(rows for each in episodes for rows in (each.observations, each.actions, each.rewards)))


def generate(
    family: EnvFamily, order: Order, make_controller: MakeController, label: str, cores: int = 1
) -> EpisodeStore:
    """Play every task of the family. A task's episodes depend neither on the other tasks nor on `cores`."""
    if family.spec.agents:
        raise UserError(
            f"The env '{family.config.type}' has several agents, and no format stores those. Train online."
        )
    player, by_task = _TaskPlayer(family, order, make_controller), {}
    total = len(player.envs.running) * len(family.tasks)
    with player.envs, progress_bar(f"Making {label}", total) as bar:
        for task, played in shared_map(player, len(family.tasks), cores, _fingerprint):
            by_task[task] = played
            bar.update(len(played))
    episodes = [episode for task in sorted(by_task) for episode in by_task[task]]
    provenance = Provenance(
        f"The {label}",
        family=family.config.type,
        discrete=family.spec.discrete,
        observation_parts=family.spec.observation_parts,
        env_id=getattr(family.config, "id", None),
    )
    return EpisodeStore.from_episodes(episodes, provenance)


def behaviour_data(task: Task, quality: DataQuality, order: Order) -> EpisodeStore:
    """Return episodes of the family's behaviour policy, from the cache if they are there."""
    family = simulator_of(task, f"it cannot make {quality} data. Set dataset.path to such episodes.")
    family = family.with_whole_images()
    if quality == "mixed" and order.episodes:
        # A learner's logs come with no expert's demonstrations.
        order = replace(order, prompt_episodes=0)
    make_controller = _behaviour_controllers(family, quality, order.seed)
    name = family.config.type

    def write(path: Path) -> None:
        shutil.rmtree(path, ignore_errors=True)
        cores = cores_taken() if family.is_self_contained else 1
        # A helper has one thread, and more might round a network's actions otherwise.
        with threads_restored(meanwhile=1):
            store = generate(family, order, make_controller, f"{quality} {name} data", cores)
        native.write(store, path)

    path = cache_folder() / "datasets" / f"{name}-{quality}-{_cache_key(family, quality, order)}"
    return cached_at(path, "data", write, native.read)


def behaviour_rollouts(
    family: EnvFamily, quality: DataQuality, tasks: Sequence[int], count: int
) -> list[Rollout]:
    """Play `count` fresh episodes of the behaviour policy on each of these tasks alone."""
    family = family.with_whole_images()
    make_controller, rollouts = _behaviour_controllers(family, quality, derive_seed(0, "reference")), []
    with TaskEnvs(family, count) as envs:
        for task in tasks:
            seeds = [derive_seed(0, "reference", task, number) for number in range(count)]
            rollouts += roll_out(envs, [task] * count, seeds, make_controller(task, seeds))
    return rollouts


def _behaviours(family: EnvFamily, quality: DataQuality) -> dict[Quality, Behaviour]:
    """Return the policies that make such data, the worst first."""
    if quality != "mixed":
        return {quality: family.behaviour(quality)}
    behaviours: dict[Quality, Behaviour] = {"random": family.behaviour("random")}
    with suppress(UserError):
        behaviours["medium"] = family.behaviour("medium")
    return behaviours | {"expert": family.behaviour("expert")}


def _improving(behaviours: Sequence[Behaviour]) -> Behaviour:
    """Return a policy whose skill rises evenly over a batch's episodes, from the first of these to the last.

    An episode whose skill lies between two of them takes each action from one or the other.
    """

    def act(observations: np.ndarray, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        skills = np.linspace(len(behaviours) - 1, 0, len(observations))[::-1]
        levels = np.floor(skills + rng.random(len(skills))).astype(int)
        actions = [
            behaviours[level](observations[levels == level], parameters[levels == level], rng)
            for level in np.unique(levels)
        ]
        return np.concatenate(actions)[np.argsort(np.argsort(levels, kind="stable"))]

    return act


def _behaviour_controllers(family: EnvFamily, quality: DataQuality, seed: int) -> MakeController:
    behaviours = list(_behaviours(family, quality).values())
    behaviour = _improving(behaviours) if quality == "mixed" else behaviours[0]

    def make_controller(task: int, seeds: Sequence[int]) -> Controller:
        rng = np.random.default_rng(derive_seed(seed, "behaviour", task))
        parameters = family.parameters[[task] * len(seeds)]
        return lambda observations, _: behaviour(observations.copy(), parameters, rng)

    return make_controller


def _cache_key(family: EnvFamily, quality: DataQuality, order: Order) -> str:
    splits = {*SplitSettings.model_fields, "reference_scores"} - {"type"}
    identity = [
        native.PLAIN_VERSION,
        family.config.model_dump(mode="json", exclude=splits),
        family.parameters.tolist() if family.parameters.size else repr(family.tasks),
        {key: value for key, value in asdict(family.spec).items() if value or key not in _IF_SET},
        *map(family.data_version, _behaviours(family, quality)),
        asdict(order),
    ]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
