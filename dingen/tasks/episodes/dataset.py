"""The base class of datasets of episodes, and loading one."""

import logging

import numpy as np

from dingen.data.store import EpisodeStore
from dingen.data.training import digest_of_store
from dingen.envs.family import Quality
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.tasks.dataset import TaskData
from dingen.tasks.episodes.generate import Order, behaviour_data

_log = logging.getLogger(__name__)


class Dataset(TaskData):
    """Supplies the episodes of all tasks. The task, not the dataset, keeps held-out tasks apart."""

    def load(self) -> EpisodeStore:
        """Return every episode, for instance through `EpisodeStore.from_episodes`."""
        raise self.not_written("load")

    def fingerprint(self) -> str:
        """Return text that changes when the data does."""
        return digest_of_store(self.load())

    def load_quality(self, quality: Quality) -> EpisodeStore:
        """Return demonstrations of another quality, of all tasks. By default the family makes them."""
        return behaviour_data(self.family, quality, Order(episodes=0, prompt_episodes=5, seed=0))

    def further_qualities(self) -> list[Quality]:
        """List the qualities whose demonstrations join those of the training tasks."""
        return []


def load_checked(dataset: Dataset, quality: Quality | None = None) -> EpisodeStore:
    """Load the dataset, or its demonstrations of a `quality`. They must be finite and fit the family."""
    return dataset.family.fitted_episodes(load_finite(dataset, quality), dataset, quality)


def load_finite(dataset: Dataset, quality: Quality | None = None) -> EpisodeStore:
    """Load the episodes as they are, and pass on their reader's warnings."""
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


def warn_of_bounds(store: EpisodeStore, spec: Spec) -> None:
    """Say if logged actions will be clipped."""
    beyond = np.maximum(store.actions.max(0) - spec.action_high, spec.action_low - store.actions.min(0)).max()
    if beyond > 1e-4:
        _log.warning(
            "%s: Actions lie up to %.3g outside the env's bounds, and are clipped.",
            store.provenance.origin,
            beyond,
        )
