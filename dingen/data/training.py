"""The episodes that a policy learns from, and the check that they fit it."""

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from dingen.data.cameras.fitting import seen_as
from dingen.data.flat.roles import how_to_map
from dingen.data.store import EPISODE_COLUMNS, STEP_COLUMNS, EpisodeStore
from dingen.envs.camera_rows import columns_of
from dingen.envs.nested import Parts
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.utils.cache import digest_of

_log = logging.getLogger(__name__)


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


def fitted_to(store: EpisodeStore, spec: Spec, owner: str) -> EpisodeStore:
    """Return the store with the cameras of `spec`, which is `owner`'s. Raise UserError if shapes differ."""
    _check_shapes(store := seen_as(store, spec, owner), spec, owner)
    return store


def _check_shapes(store: EpisodeStore, spec: Spec, owner: str) -> None:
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
        values = columns_of(store.observations, column)
        if len(odd := values[values != values.round().clip(least, least + count - 1)]):
            raise UserError(
                f"{origin} has {odd[0]:g} in column {column} of its observations, but {owner} has the whole "
                f"numbers {least} to {least + count - 1} there. Use episodes from the same environment."
            )


def require_rewards(store: EpisodeStore, user: str, other_way: str) -> None:
    """Raise UserError if the episodes were logged with no rewards, which `user` needs."""
    if not store.has_rewards:
        raise UserError(
            f"{store.provenance.origin} has no 'rewards', which {user} needs. {other_way} If they have "
            f"another name, give it with {how_to_map('rewards')}."
        )


def _sizes(parts: Parts) -> list[tuple[str, int]]:
    return sorted((name, math.prod(shape)) for name, shape in parts)
