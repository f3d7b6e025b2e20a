"""A task family: related environments, and which of them are held out."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from dingen.config.schema import RunConfig
from dingen.data.cameras.fitting import seen_as
from dingen.data.flat.roles import column_map, plain_name
from dingen.data.store import EpisodeStore
from dingen.data.training import fitted_to
from dingen.envs.family import EnvFamily, Quality
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.registry import ENV_REGISTRY
from dingen.tasks.base import RunRequest
from dingen.tasks.episodes.dataset import Dataset, warn_of_bounds
from dingen.tasks.episodes.generate import behaviour_rollouts
from dingen.tasks.episodes.task import EpisodeTask
from dingen.tasks.episodes.task_names import family_id, with_family_ids
from dingen.tasks.episodes.viewing import announce_cameras, viewing_of
from dingen.utils.cache import cached

# A reference policy plays about so many steps, but within these bounds on the episodes of each task.
_REFERENCE_STEPS = 10_000
_REFERENCE_EPISODES = 2, 20

_log = logging.getLogger(__name__)


class TaskFamily(EnvFamily, EpisodeTask):
    """Environments with the same spaces, one for each entry of `tasks`.

    A subclass sets `tasks`, `test_tasks` and `episode_length`, and writes `make_env`.
    """

    @property
    def task_ids(self) -> Sequence[int]:
        """The id of every task, which is its position."""
        return range(len(self.tasks))

    def prepare_run(self, request: RunRequest) -> Spec:
        """Let the config's splits use the names that `dataset.task_ids` gives."""
        if isinstance(ids := getattr(request.config.dataset, "task_ids", None), Mapping):
            self.logged_names = {task: name for name, task in ids.items()}
        announce_cameras(request, self.with_whole_images().spec.cameras)
        self.view_images(viewing_of(request))
        if getattr(request.config.dataset, "path", None):
            _check_order_of_parts(getattr(request.config.dataset, "columns", None), self.spec)
        return self._prepare_episodes(request, self.spec)

    def fitted_episodes(self, store: EpisodeStore, dataset: Dataset, quality: Quality | None) -> EpisodeStore:
        """Check the shapes, and match the logged tasks to the family's."""
        owner, whole = f"the env '{self.config.type}'", self.with_whole_images().spec
        if self.spec.cameras and store.observations.shape[1:] == whole.observation_shape:
            # Flat rows do not say where their images are, until they are cut as the env's own are.
            store = seen_as(store, whole, owner)
        store = fitted_to(store, self.spec, owner)
        store = self._pooled_episodes(store)
        # The family's own episodes have its ids already.
        is_logged = quality is None or store.provenance.task_names
        store = with_family_ids(store, self, getattr(dataset.config, "task_ids", None) if is_logged else None)
        _check_tasks(store, self)
        warn_of_bounds(store, self.spec)
        return store

    def _pooled_episodes(self, store: EpisodeStore) -> EpisodeStore:
        return store

    def scored_on(self, request: RunRequest, trained_tasks: Sequence[int], unit: str = "tasks") -> str:
        """A run on logs numbered its tasks itself, so when it is scored here their names count."""
        if request.source is None:
            named = {
                family_id(name, self) for name, task in request.earlier.ids.items() if task in trained_tasks
            }
            ids = [task for task in named if task is not None]
            trained_tasks = ids if len(ids) == len(trained_tasks) else trained_tasks
        return super().scored_on(request, trained_tasks, unit)

    def collect_episodes(self, config: RunConfig) -> EpisodeStore:
        """Return what `-m collect` writes."""
        from dingen.tasks.control.collecting import collected

        return collected(config, self)

    def behaviour_returns(self, tasks: Sequence[int]) -> dict[Quality, float]:
        """Return the mean return on these tasks of the random policy, and of the expert if there is one."""
        qualities: list[Quality] = [] if self.spec.agents else ["random"]
        with suppress(UserError):
            self.behaviour("expert")
            qualities.append("expert")
        # An edit to the family's file may change its rewards.
        source = ""
        with suppress(OSError, TypeError):
            source = Path(inspect.getfile(self.make_env)).read_text("utf-8", "replace")
        key = [self.config.model_dump(mode="json"), list(tasks), repr([self.tasks[t] for t in tasks]), source]
        return {
            quality: cached(
                "references",
                [*key, quality, self.data_version(quality)],
                partial(_write_return, self, quality, tasks),
                lambda path: float(path.read_text()),
            )
            for quality in qualities
        }


def _write_return(family: TaskFamily, quality: Quality, tasks: Sequence[int], path: Path) -> None:
    _log.info("Playing the %s policy of %s, to set beside the scores.", quality, family.config.type)
    count = int(np.clip(_REFERENCE_STEPS // (len(tasks) * family.episode_length), *_REFERENCE_EPISODES))
    played = behaviour_rollouts(family, quality, tasks, count)
    path.write_text(repr(float(np.mean([rollout.episode.rewards.sum() for rollout in played]))))


def _check_order_of_parts(columns: object, spec: Spec) -> None:
    """Listed keys make one plain vector, whose shape would fit the env's in any order."""
    listed = column_map(columns if isinstance(columns, Mapping) else None, "dataset.columns")
    keys, parts = listed.get("observations", []), [name for name, _ in spec.observation_parts]
    found, wanted = [plain_name(key) for key in keys], [plain_name(name) for name in parts]
    if found != wanted and sorted(found) == sorted(wanted):
        raise UserError(
            f"dataset.columns lists the observations as {', '.join(keys)}, but the env's parts are joined as "
            f"{', '.join(parts)}. Train with them listed in that order."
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
