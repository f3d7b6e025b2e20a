"""The columnar episode store that every format is read into."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from dingen.envs.episode import Episode
from dingen.errors import UserError

STEP_COLUMNS = ("observations", "actions", "rewards")
EPISODE_COLUMNS = ("task_ids", "terminated", "is_prompt", "final_observations")
_ROWS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Provenance:
    """Where a store came from, and what its reader had to decide."""

    origin: str = "the dataset"
    format: str = "memory"
    split_by: str = "list entries"
    """How the ends of episodes were found."""
    family: str | None = None
    """The task family that the files name, if they name one."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False, eq=False)
class EpisodeStore:
    """E episodes with N steps in all, as flat arrays. `store[e]` is one `Episode`."""

    observations: np.ndarray
    """[N, ...] float32"""
    actions: np.ndarray
    """[N, A] float32"""
    rewards: np.ndarray
    """[N] float32"""
    offsets: np.ndarray
    """[E + 1] int64. Episode e is rows `offsets[e]:offsets[e + 1]`."""
    task_ids: np.ndarray
    """[E] int64"""
    terminated: np.ndarray
    """[E] bool. An episode that did not terminate was truncated."""
    is_prompt: np.ndarray
    """[E] bool. Marks each task's separate set of demonstrations."""
    final_observations: np.ndarray | None = None
    """[E, ...] float32. What followed each episode's last action, if that is known."""
    provenance: Provenance = field(default_factory=Provenance)

    @classmethod
    def from_episodes(cls, episodes: Iterable[Episode], provenance: Provenance | None = None) -> Self:
        """Lay episodes end to end, checking that they agree in shape and hold finite numbers."""
        provenance = provenance or Provenance()
        checked: list[Episode] = []
        counts: dict[tuple[int, bool], int] = {}
        for episode in episodes:
            number = counts[episode.task, episode.is_prompt] = (
                counts.get((episode.task, episode.is_prompt), -1) + 1
            )
            place = _place(provenance.origin, episode.task, episode.is_prompt, number)
            checked.append(as_arrays(episode, place, like=checked[0] if checked else None))
        if not checked:
            raise UserError(f"{provenance.origin} holds no episodes. Use a dataset with at least one.")
        finals = [episode.final_observation for episode in checked if episode.final_observation is not None]
        store = cls(
            observations=np.concatenate([episode.observations for episode in checked]),
            actions=np.concatenate([episode.actions for episode in checked]),
            rewards=np.concatenate([episode.rewards for episode in checked]),
            offsets=_offsets([len(episode.rewards) for episode in checked]),
            task_ids=np.array([episode.task for episode in checked], dtype=np.int64),
            terminated=np.array([episode.terminated for episode in checked], dtype=bool),
            is_prompt=np.array([episode.is_prompt for episode in checked], dtype=bool),
            final_observations=np.stack(finals) if len(finals) == len(checked) else None,
            provenance=provenance,
        )
        store.check_finite()
        return store

    def __len__(self) -> int:
        return len(self.task_ids)

    def __getitem__(self, index: int) -> Episode:
        index = range(len(self))[index]
        rows = slice(self.offsets[index], self.offsets[index + 1])
        return Episode(
            self.observations[rows],
            self.actions[rows],
            self.rewards[rows],
            task=int(self.task_ids[index]),
            terminated=bool(self.terminated[index]),
            final_observation=None if self.final_observations is None else self.final_observations[index],
            is_prompt=bool(self.is_prompt[index]),
        )

    def __iter__(self) -> Iterator[Episode]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"EpisodeStore(tasks={len(self.tasks)}, episodes={len(self)}, steps={len(self.rewards)})"

    @property
    def tasks(self) -> list[int]:
        """The ids of the tasks present, in order."""
        return np.unique(self.task_ids).tolist()

    @property
    def lengths(self) -> np.ndarray:
        """Each episode's number of steps."""
        return np.diff(self.offsets)

    @property
    def returns(self) -> np.ndarray:
        """Each episode's undiscounted return, in float64."""
        return np.add.reduceat(self.rewards, self.offsets[:-1], dtype=np.float64)

    def training_episodes(self, tasks: Iterable[int]) -> Self:
        """Return what these tasks offer to train on: their prompt episodes only if they have no others."""
        return self._preferring(~self.is_prompt, tasks)

    def demonstrations(self, *tasks: int) -> Self:
        """Return these tasks' prompt episodes, or all episodes of a task that has none."""
        return self._preferring(self.is_prompt, tasks)

    def select(self, chosen: np.ndarray) -> Self:
        """Return a store with only the episodes that the boolean mask `chosen` [E] marks."""
        if chosen.all():
            return self
        rows = np.repeat(chosen, self.lengths)
        columns = {name: getattr(self, name)[rows] for name in STEP_COLUMNS}
        for name in EPISODE_COLUMNS:
            columns[name] = None if getattr(self, name) is None else getattr(self, name)[chosen]
        return replace(self, offsets=_offsets(self.lengths[chosen]), **columns)

    def check_finite(self) -> None:
        """Raise UserError at the first NaN or infinity, naming its task, episode and step."""
        for name in (*STEP_COLUMNS, "final_observations"):
            if (column := getattr(self, name)) is None or (row := _first_bad_row(column)) is None:
                continue
            if name in STEP_COLUMNS:
                index = int(np.searchsorted(self.offsets, row, side="right")) - 1
                step = row - self.offsets[index]
            else:
                index, step = row, self.lengths[row]
            task, is_prompt = self.task_ids[index], self.is_prompt[index]
            number = np.sum((self.task_ids[:index] == task) & (self.is_prompt[:index] == is_prompt))
            raise UserError(
                f"{_place(self.provenance.origin, task, is_prompt, number)}, step {step} (counted from 0): "
                f"{'NaN' if np.isnan(column[row]).any() else 'infinity'} in {name}. "
                "Repair or remove that episode."
            )

    def _preferring(self, preferred: np.ndarray, tasks: Iterable[int]) -> Self:
        has_preferred = np.isin(self.task_ids, self.task_ids[preferred])
        return self.select(np.isin(self.task_ids, list(tasks)) & (preferred | ~has_preferred))


def as_arrays(episode: Episode, place: str, like: Episode | None = None) -> Episode:
    """Return the episode with float32 arrays of matching lengths, and of the same shapes as `like`."""
    arrays = {}
    for name in (*STEP_COLUMNS, "final_observation"):
        if name in STEP_COLUMNS or episode.final_observation is not None:
            try:
                with np.errstate(over="ignore"):
                    arrays[name] = np.atleast_1d(np.asarray(getattr(episode, name), dtype=np.float32))
            except (TypeError, ValueError) as error:
                raise UserError(f"{place}: {name} is not an array of numbers. Make it one.") from error
    lengths = {name: len(arrays[name]) for name in STEP_COLUMNS}
    steps = lengths["rewards"]
    if set(lengths.values()) != {steps} or not steps:
        found = ", ".join(f"{length} {name}" for name, length in lengths.items())
        raise UserError(f"{place} has {found}. Give it one or more steps, with one of each for a step.")
    if arrays["rewards"].size != steps:
        raise UserError(f"{place}: rewards has shape {arrays['rewards'].shape}. Give one reward a step.")
    arrays["rewards"] = arrays["rewards"].reshape(steps)
    for name in ("observations", "actions"):
        if arrays[name].ndim == 1:
            arrays[name] = arrays[name][:, None]
        if like and (shape := arrays[name].shape[1:]) != (expected := getattr(like, name).shape[1:]):
            raise UserError(
                f"{place}: {name} have shape {shape}, but earlier episodes have {expected}. "
                "Keep each environment's data apart."
            )
    if (
        "final_observation" in arrays
        and arrays["final_observation"].shape != arrays["observations"].shape[1:]
    ):
        raise UserError(f"{place}: the next observations differ in shape from the observations. Match them.")
    return replace(episode, **arrays)  # type: ignore[arg-type]


def _place(origin: str, task: int, is_prompt: bool, number: int) -> str:
    return f"{origin}, task {task}, {'prompt ' if is_prompt else ''}episode {number}"


def _offsets(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def _first_bad_row(column: np.ndarray) -> int | None:
    for start in range(0, len(column), _ROWS_AT_ONCE):
        finite = np.isfinite(column[start : start + _ROWS_AT_ONCE])
        if not finite.all():
            return start + int(np.argwhere(~finite)[0, 0])
    return None
