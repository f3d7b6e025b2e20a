"""A task family: related environments, and which of them are held out."""

from collections.abc import Mapping, Sequence

from dingen.config.schema import RunConfig
from dingen.data.store import EpisodeStore
from dingen.data.training import check_shapes
from dingen.envs.family import EnvFamily, Quality
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.registry import ENV_REGISTRY
from dingen.tasks.base import RunRequest
from dingen.tasks.episodes.dataset import Dataset, warn_of_bounds
from dingen.tasks.episodes.task import EpisodeTask
from dingen.tasks.episodes.task_names import family_id, with_family_ids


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
        return self._prepare_episodes(request, self.spec)

    def fitted_episodes(self, store: EpisodeStore, dataset: Dataset, quality: Quality | None) -> EpisodeStore:
        """Check the shapes, and match the logged tasks to the family's."""
        check_shapes(store, self.spec, f"the env '{self.config.type}'")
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
