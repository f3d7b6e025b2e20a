"""The base class of datasets, and the checks that their episodes pass before training."""

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from gymnasium.envs.registration import parse_env_id

from dingen.config.base import Component
from dingen.utils.cache import digest_of
from dingen.tasks.episodes.generate import Order, behaviour_data
from dingen.tasks.logs.task import LoggedTasks, Use
from dingen.data.store import EPISODE_COLUMNS, STEP_COLUMNS, EpisodeStore
from dingen.tasks.episodes.task_names import with_family_ids
from dingen.envs.family import Quality, TaskFamily
from dingen.envs.nested import Parts
from dingen.tasks.control.single import SingleTask
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.registry import ENV_REGISTRY

_log = logging.getLogger(__name__)


class Dataset(Component):
    """Supplies the episodes of all tasks. The pipeline, not the dataset, keeps held-out tasks apart."""

    kind = "dataset"

    def __init__(self, config: Component.Config, family: TaskFamily) -> None:
        self.config = config
        self.family = family

    def load(self) -> EpisodeStore:
        """Return every episode, for instance through `EpisodeStore.from_episodes`."""
        raise self.not_written("load")

    def fingerprint(self) -> str:
        """Return text that changes when the data does."""
        store = self.load()
        return digest_of(*(getattr(store, column) for column in ("offsets", "task_ids", *STEP_COLUMNS)))

    def load_quality(self, quality: Quality) -> EpisodeStore:
        """Return demonstrations of another quality, of all tasks. By default the family makes them."""
        return behaviour_data(self.family, quality, Order(episodes=0, prompt_episodes=5, seed=0))

    def further_qualities(self) -> list[Quality]:
        """List the qualities whose demonstrations join those of the training tasks."""
        return []


@dataclass(frozen=True)
class TrainingData:
    """All that a policy may learn from. It has no step of a held-out task."""

    episodes: EpisodeStore
    demonstrations: EpisodeStore
    """The same tasks' episodes for prompts and contexts."""

    @classmethod
    def of(
        cls, store: EpisodeStore, tasks: tuple[int, ...], further: Sequence[EpisodeStore] = ()
    ) -> "TrainingData":
        """Take the training tasks out of `store`, and their demonstrations out of `further` too."""
        absent = sorted(set(tasks) - set(store.tasks))
        if len(absent) == len(tasks):
            raise UserError(
                f"{store.provenance.origin} has only the tasks {store.tasks}, and none is a training task. "
                "Add episodes of training tasks, or change env.test_tasks."
            )
        if absent:
            _log.warning("%s has no episodes of the training tasks %s.", store.provenance.origin, absent)
        episodes, demonstrations = store.training_episodes(tasks), store.demonstrations(*tasks)
        if further:
            others = (other.demonstrations(*episodes.tasks) for other in further)
            demonstrations = EpisodeStore.from_episodes(chain(demonstrations, *others), store.provenance)
        return cls(episodes, demonstrations)

    def fingerprint(self) -> str:
        """Return text that changes with the data. Release 1 stored only what comes before the colon."""
        stores, digest = (self.episodes, self.demonstrations), hashlib.sha256()
        for store in stores:
            for column in (store.task_ids, store.offsets, store.rewards):
                digest.update(np.ascontiguousarray(column).data)
        return f"{digest.hexdigest()}:{digest_of(*map(digest_of_store, stores))}"


def is_same_data(first: str, second: str) -> bool:
    """Compare two fingerprints, as far as both go."""
    return all(one == other for one, other in zip(first.split(":"), second.split(":"), strict=False))


def digest_of_store(store: EpisodeStore) -> str:
    """Return a checksum of all that is learned from or scored against, whichever format held it."""
    return digest_of(store.offsets, *(getattr(store, name) for name in (*STEP_COLUMNS, *EPISODE_COLUMNS)))


def load_checked(dataset: Dataset, quality: Quality | None = None) -> EpisodeStore:
    """Load the dataset, or its demonstrations of a `quality`. They must be finite and fit the family."""
    store, family = _loaded(dataset, quality), dataset.family
    check_shapes(store, family.spec, f"the env '{family.config.type}'")
    if isinstance(family, SingleTask):
        store = _as_one_task(store, family)
    if isinstance(family, LoggedTasks):
        return store
    # The family's own episodes have its ids already.
    is_logged = quality is None or store.provenance.task_names
    store = with_family_ids(store, family, getattr(dataset.config, "task_ids", None) if is_logged else None)
    _check_tasks(store, family)
    _warn_of_bounds(store, family.spec)
    return store


def load_logs(dataset: Dataset, use: Use) -> EpisodeStore:
    """Load a dataset whose family has no simulator, and describe the family by it."""
    store, family = _loaded(dataset, None), dataset.family
    assert isinstance(family, LoggedTasks)
    store = family.read(store, use)
    check_shapes(store, family.spec, "the trained policy")
    if family.config.action_low is not None or family.config.action_high is not None:
        _warn_of_bounds(store, family.spec)
    return store


def _loaded(dataset: Dataset, quality: Quality | None) -> EpisodeStore:
    store = dataset.load_quality(quality) if quality else dataset.load()
    if not isinstance(store, EpisodeStore):
        raise UserError(
            f"The dataset '{dataset.config.type}' loaded a {type(store).__name__}. "
            "Return EpisodeStore.from_episodes(...) from its `load`."
        )
    store.check_finite()
    for warning in store.provenance.warnings:
        _log.warning("%s: %s", store.provenance.origin, warning)
    return store


def _as_one_task(store: EpisodeStore, family: SingleTask) -> EpisodeStore:
    origin, logged_in, own = store.provenance.origin, store.provenance.env_id, family.config.id
    # HalfCheetah and Walker2d have the same shapes, so only the name tells them apart.
    if logged_in and own and logged_in != own:
        if parse_env_id(logged_in)[1] != parse_env_id(own)[1] and "id" not in family.config.model_fields_set:
            raise UserError(
                f"{origin} is from {logged_in}, but the env '{family.config.type}' is {own}. Use a config "
                "for that environment, or set env.id if this is meant."
            )
        _log.warning("%s is from %s, and the policy is scored in %s.", origin, logged_in, own)
    if len(store.tasks) > 1:
        _log.warning("%s has %d tasks. The env has one, so they are pooled.", origin, len(store.tasks))
    _warn_of_other_settings(store, family)
    store = replace(store, task_ids=np.zeros_like(store.task_ids)).described(task_names=())
    return store.described(family=None) if logged_in else store


def _warn_of_other_settings(store: EpisodeStore, family: SingleTask) -> None:
    recorded, own = store.provenance, family.config.options
    changes = [
        f"env.options.{key}={value}" for key, value in recorded.env_options.items() if own.get(key) != value
    ]
    if recorded.time_limit not in (None, family.episode_length):
        changes.append(f"env.episode_length={recorded.time_limit}")
    if changes:
        _log.warning(
            "%s was recorded with other settings than the policy is scored with. To match it, set %s.",
            recorded.origin,
            ", ".join(changes),
        )


def _check_tasks(store: EpisodeStore, family: TaskFamily) -> None:
    name, origin, named = family.config.type, store.provenance.origin, store.provenance.family
    # A family derived from another, say with other held-out tasks, may use its parent's data.
    if named in ENV_REGISTRY.names() and not isinstance(family, ENV_REGISTRY.get(named)):
        raise UserError(
            f"{origin} holds {named} data, but env.type is '{name}'. Change one to fit the other."
        )
    if unknown := [task for task in store.tasks if not 0 <= task < len(family.tasks)]:
        raise UserError(
            f"{origin} has the tasks {unknown}, but the env '{name}' has only 0 to {len(family.tasks) - 1}. "
            "Renumber or remove them."
        )


def check_shapes(store: EpisodeStore, spec: Spec, owner: str) -> None:
    """Raise UserError unless observations and actions have the shapes of `spec`, which is `owner`'s."""
    origin, parts = store.provenance.origin, store.provenance.observation_parts
    if parts and spec.observation_parts and _sizes(parts) != _sizes(spec.observation_parts):
        raise UserError(
            f"{origin} has observations with the parts {dict(parts)}, but {owner} has "
            f"{dict(spec.observation_parts)}. Use episodes from the same environment."
        )
    for name, expected in (("observations", spec.observation_shape), ("actions", spec.action_shape)):
        if (shape := getattr(store, name).shape[1:]) != expected:
            raise UserError(
                f"{store.provenance.origin} has {name} of shape {shape}, but {owner} has {expected}. "
                "Use episodes from the same environment, and check any dataset.columns."
            )
    for _, rows in store.chunks() if spec.discrete else ():
        actions, low, high = store.actions[rows], spec.action_low, spec.action_high
        for row, entry in np.argwhere(actions != actions.round().clip(low, high))[:1]:
            raise UserError(
                f"{origin} has the action {actions[row, entry]:g}, but {owner} takes the whole numbers "
                f"{low[entry]:g} to {high[entry]:g}. Use episodes from the same environment."
            )
    for column, least, count in spec.categories:
        values = store.observations.reshape(len(store.rewards), -1)[:, column]
        if len(odd := values[values != values.round().clip(least, least + count - 1)]):
            raise UserError(
                f"{origin} has {odd[0]:g} in column {column} of its observations, but {owner} has the whole "
                f"numbers {least} to {least + count - 1} there. Use episodes from the same environment."
            )


def _sizes(parts: Parts) -> list[tuple[str, int]]:
    return sorted((name, math.prod(shape)) for name, shape in parts)


def _warn_of_bounds(store: EpisodeStore, spec: Spec) -> None:
    beyond = np.maximum(store.actions.max(0) - spec.action_high, spec.action_low - store.actions.min(0)).max()
    if beyond > 1e-4:
        _log.warning(
            "%s: Actions lie up to %.3g outside the env's bounds, and are clipped.",
            store.provenance.origin,
            beyond,
        )
