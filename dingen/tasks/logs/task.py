"""The `logs` env: tasks that are known only from their logged episodes."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dingen.data.actions import MOST_CHOICES, are_choices, are_whole
from dingen.data.cameras.fitting import cameras_in, with_images_shrunk
from dingen.data.finding.folders import members_of
from dingen.data.flat.cells import whole_number
from dingen.data.flat.labels import match_names
from dingen.data.store import EpisodeStore
from dingen.data.training import TrainingData, fitted_to, is_same_data
from dingen.envs.cameras import height_axis
from dingen.envs.family import Quality, Viewing, simulator_of
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.registry import COLLECTOR_REGISTRY, ENV_REGISTRY, POLICY_REGISTRY
from dingen.tasks.base import EarlierTasks, RunRequest
from dingen.tasks.episodes.dataset import Dataset, load_finite, warn_of_bounds
from dingen.tasks.episodes.splits import evenly_spaced
from dingen.tasks.episodes.task import EpisodeTask, require_episodes
from dingen.tasks.episodes.task_names import ids_as_before, renumbered
from dingen.tasks.episodes.viewing import announce_cameras, viewing_of

_TASKS_PER_TEST_TASK = 5

_log = logging.getLogger(__name__)


@ENV_REGISTRY.register("logs")
class LoggedTasks(EpisodeTask):
    """Tasks with no simulator. The dataset gives the tasks and shapes, and every fifth task is held out."""

    class Config(EpisodeTask.Config):
        """Settings of `logs`."""

        action_low: float | list[float] | None = None
        """The least action, for all entries or for each. By default, the least in the training tasks."""
        action_high: float | list[float] | None = None
        """The greatest action, likewise."""
        discrete: bool | None = None
        """Whether actions that are whole numbers are separate choices, or amounts. By default they are
        choices if they span 64 values or fewer, or count from 0 or 1 and use most values."""

    config: Config
    spec: Spec
    default_evaluator = "action_error"
    holds_out_episodes = False
    """Whether the tasks are only parts of one task's episodes."""
    _ids: Sequence[int] = ()
    _goes_by_rank = False
    viewing: Viewing | None = None

    def prepare_run(self, request: RunRequest) -> Spec:
        """Load the episodes, which give the tasks and the spec."""
        require_episodes(request.dataset)
        if request.source and COLLECTOR_REGISTRY.get(request.source.type).is_online:
            name = request.config.policy.type
            simulator_of(self, f"'{name}' cannot collect. Choose an offline policy, with no collector.")
        self.viewing = viewing_of(request)
        store = with_images_shrunk(load_finite(request.dataset), (self.viewing or Viewing()).image_size)
        announce_cameras(request, cameras_in(store))
        if self.viewing and not request.trained_for:
            _warn_of_float_images(store)
        store = fitted_to(self._read(store, request), self.spec, "the trained policy")
        if self.config.action_low is not None or self.config.action_high is not None:
            warn_of_bounds(store, self.spec)
        spec = self._prepare_episodes(request, self.spec)
        self.run_episodes.store = store
        return spec

    def _read(self, store: EpisodeStore, request: RunRequest) -> EpisodeStore:
        """Take the tasks from `store`, and the spec from its training tasks unless a checkpoint has one.

        Returns the store, in which a task that the checkpoint knows by name has the id that it had there.
        """
        earlier = request.earlier
        self._goes_by_rank = getattr(request.config.dataset, "task_ids", None) == "sorted"
        if len(store.tasks) == 1 and (request.source or not earlier.ids):
            store, earlier = self._dealt(store), EarlierTasks()
        else:
            store = _named_by_its_file(store, earlier)
            ids = ids_as_before(store, earlier.ids)
            names = {task_id: store.name_of(task) for task, task_id in ids.items()}
            names |= {task: name for name, task in earlier.ids.items()}
            self.logged_names = {task: name for task, name in sorted(names.items()) if name != str(task)}
            store = renumbered(store, ids)
        self._ids = store.tasks if request.source else sorted({*store.tasks, *earlier.ids.values()})
        self.test_tasks = _held_out(store.tasks, earlier, request)
        self.spec = request.trained_for or self._spec_of(store, request)
        if request.trained_for and request.fine_tunes and not request.trained_for.discrete:
            self.spec = self._widened(request.trained_for, store, request)
        self.episode_length = self.spec.episode_length
        return store

    def _dealt(self, store: EpisodeStore) -> EpisodeStore:
        """Deal a single task's episodes into five parts that stand in for tasks."""
        if len(store) < 2 * _TASKS_PER_TEST_TASK:
            raise UserError(
                f"{store.provenance.origin} has only task {store.name_of(store.tasks[0])}, with {len(store)} "
                f"episodes, so none can be held out. Add episodes, up to {2 * _TASKS_PER_TEST_TASK} or more, "
                "or other tasks."
            )
        self.holds_out_episodes = True
        return replace(store, task_ids=np.arange(len(store)) % _TASKS_PER_TEST_TASK).described(task_names=())

    @property
    def task_ids(self) -> Sequence[int]:
        """The ids that the dataset has. They may have gaps."""
        return self._ids

    def task_named(self, name: str) -> int | None:
        """Return the task of that name or number. A plain number that names none may be an id."""
        ids, number = self.ids_by_name(), self._number_in(name)
        if not self.logged_names or (self._goes_by_rank and name.isdecimal() and int(name) in self.task_ids):
            return number
        matches = list(match_names([name], ids).values())
        matches = matches or [
            known for known in ids if number is not None and self._number_in(known) == number
        ]
        if len(matches) != 1:
            return number if name.isdecimal() and not matches and self._takes_ids() else None
        if name.isdecimal() and number in self.task_ids and number != ids[matches[0]] and name != matches[0]:
            _log.warning(
                "Task %s is taken to be %s. To count by rank, set dataset.task_ids=sorted.", name, matches[0]
            )
        return ids[matches[0]]

    def _takes_ids(self) -> bool:
        """Among names that are small whole numbers, an id would pass for a name."""
        names = [whole_number(name).removeprefix("-") for name in self.ids_by_name()]
        numbered = sum(number is not None and number < 10**5 for number in map(self._number_in, names))
        return self._goes_by_rank or not self.logged_names or 2 * numbered <= len(names)

    def fitted_episodes(self, store: EpisodeStore, dataset: Dataset, quality: Quality | None) -> EpisodeStore:
        """Check the shapes of further demonstrations."""
        return fitted_to(store, self.spec, f"the env '{self.config.type}'")

    def scored_on(self, request: RunRequest, trained_tasks: Sequence[int], unit: str = "tasks") -> str:
        """A checkpoint with no task names vouches only for the very data that it was trained on."""
        label = super().scored_on(request, trained_tasks, "episodes" if self.holds_out_episodes else unit)
        earlier, store = request.earlier, self.run_episodes.store
        goes_by_rank = self.holds_out_episodes or self.logged_names or earlier.test
        if request.source or label.startswith("seen") or earlier.ids or not goes_by_rank:
            return label
        assert store is not None
        trained = tuple(task for task in trained_tasks if task in store.tasks)
        if trained and is_same_data(TrainingData.of(store, trained).fingerprint(), earlier.data_fingerprint):
            return label
        return f"{label.split()[-1]} of other data, which may have been seen"

    def ids_by_name(self) -> dict[str, int]:
        """Parts of one task's episodes have no names."""
        return {} if self.holds_out_episodes else super().ids_by_name()

    def _spec_of(self, store: EpisodeStore, request: RunRequest) -> Spec:
        training = np.isin(store.task_ids, self.split(request.split).train)
        actions = store.actions[np.repeat(training, store.lengths)]
        if actions.ndim != 2:
            raise UserError(
                f"{store.provenance.origin} has actions of shape {actions.shape[1:]}. Flatten them."
            )
        low, high = self._bound("action_low", actions.min(0)), self._bound("action_high", actions.max(0))
        if any(least > greatest for least, greatest in zip(low, high, strict=True)):
            raise UserError(f"env.action_low is {list(low)}, above env.action_high, {list(high)}. Lower it.")
        # Whole numbers between bounds that the user has given are an amount that may have fractions.
        is_whole = self.config.action_low is None and self.config.action_high is None and are_whole(store)
        is_discrete = self._is_discrete(store, is_whole, request)
        if is_discrete:
            low, high = tuple(store.actions.min(0).tolist()), tuple(store.actions.max(0).tolist())
        longest, parts = int(store.lengths[training].max()), store.provenance.observation_parts
        spec = Spec(store.observations.shape[1:], low, high, longest, 0, is_discrete, parts)
        if self.viewing and (cameras := cameras_in(store)):
            spec = replace(spec, cameras=cameras, image_features=self.viewing.features)
        if is_discrete and spec.action_size > MOST_CHOICES:
            raise UserError(
                f"The actions of {store.provenance.origin} make {spec.action_size:,} choices, and the limit "
                f"is {MOST_CHOICES:,}. Number them from 0, or set env.discrete=false if they are amounts."
            )
        return replace(spec, whole_actions=is_whole and not is_discrete)

    def _is_discrete(self, store: EpisodeStore, is_whole: bool, request: RunRequest) -> bool:
        if self.config.discrete and not is_whole:
            raise UserError(
                "env.discrete is set, but the actions have fractions, or env.action_low or env.action_high "
                "is set too. Leave one out."
            )
        if self.config.discrete is not None:
            return self.config.discrete
        if is_whole and store.actions.shape[1] > 1:
            policy = POLICY_REGISTRY.get(request.config.policy.type)
            return policy.takes_discrete_actions and policy.joins_choices and are_choices(store.actions)
        return is_whole and store.provenance.discrete

    def _widened(self, trained_for: Spec, store: EpisodeStore, request: RunRequest) -> Spec:
        """Return a checkpoint's spec with bounds that also hold these logs' actions."""
        if store.actions.shape[1:] != trained_for.action_shape:
            return trained_for
        training = np.isin(store.task_ids, self.split(request.split).train)
        actions = store.actions[np.repeat(training, store.lengths)]
        least, most = actions.min(0), actions.max(0)
        low, high = np.minimum(least, trained_for.action_low), np.maximum(most, trained_for.action_high)
        # Actions that have mostly moved elsewhere would lie at the very edge of bounds that held both.
        has_moved = (high - low > 2 * np.subtract(trained_for.action_high, trained_for.action_low)) & (
            most > least
        )
        return replace(
            trained_for,
            action_low=self._bound("action_low", np.where(has_moved, least, low)),
            action_high=self._bound("action_high", np.where(has_moved, most, high)),
            whole_actions=trained_for.whole_actions and are_whole(store),
        )

    def _bound(self, key: str, logged: np.ndarray) -> tuple[float, ...]:
        given = getattr(self.config, key)
        if isinstance(given, list) and len(given) != len(logged):
            raise UserError(
                f"env.{key} has {len(given)} entries, but the logged actions have {len(logged)}. "
                "Give one number, or one for each."
            )
        return tuple(np.broadcast_to(logged if given is None else given, logged.shape).tolist())


def _warn_of_float_images(store: EpisodeStore) -> None:
    for name, shape in store.provenance.observation_parts or [("", store.observations.shape[1:])]:
        if len(shape) > 2 and height_axis(shape) is not None and name not in cameras_in(store):
            _log.warning(
                "%s has the shape of an image, %s, but is taken as plain numbers. To have it encoded, save "
                "it as uint8 from 0 to 255.",
                name or "The observation",
                shape,
            )


def _named_by_its_file(store: EpisodeStore, earlier: EarlierTasks) -> EpisodeStore:
    """A lone file gives no task name, but it may be one of the folder that a checkpoint learned from."""
    if store.tasks != [0] or store.provenance.task_names or "0" in earlier.ids:
        return store
    origin = Path(store.provenance.origin)
    for path in [origin, *(members_of(origin) if origin.is_dir() else ())]:
        named = store.described(task_names=(path.name,))
        if ids_as_before(named, earlier.ids)[0] in earlier.ids.values():
            return named
    return store


def _held_out(tasks: Sequence[int], earlier: EarlierTasks, request: RunRequest) -> list[int]:
    """Return every fifth task. After a checkpoint, they are its held-out tasks and those that are new."""
    kept = [task for task in tasks if task in earlier.test]
    new = sorted(set(tasks) - set(earlier.ids.values()))
    if earlier.ids and not request.source:
        kept += new
    elif earlier.ids and (request.fine_tunes or not kept):
        kept += evenly_spaced(new, max(len(new) // _TASKS_PER_TEST_TASK, bool(new) and not kept))
    is_usable = earlier.ids and kept and (len(kept) < len(tasks) or not request.source)
    return kept if is_usable else evenly_spaced(tasks, max(1, len(tasks) // _TASKS_PER_TEST_TASK))
