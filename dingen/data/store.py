"""The columnar episode store that every format is read into."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, pairwise
from typing import Any, Literal, Self

import numpy as np

from dingen.envs.camera_rows import CameraRows, GrowingCameraRows
from dingen.envs.episode import Episode
from dingen.envs.nested import Parts
from dingen.errors import UserError
from dingen.utils.system.memory import GrowingArray, row_chunks, rows_at_once, take_rows

STEP_COLUMNS = ("observations", "actions", "rewards")
EPISODE_COLUMNS = ("task_ids", "terminated", "is_prompt", "final_observations", "lacks_final")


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
    end_flags: Literal["both", "done", "none"] = "both"
    """What the file says of how episodes ended: termination apart from truncation, one flag that may
    stand for either, or nothing. `load_dataset` settles the last two."""
    discrete: bool = False
    """Whether an action is one whole number."""
    observation_parts: Parts = ()
    """For dict or tuple observations: what was joined into the vector, in order."""
    task_names: tuple[str, ...] = ()
    """Where the file names its tasks in words, the name of each id."""
    env_id: str | None = None
    """The gymnasium environment that the data is from, if that is known."""
    reference_scores: tuple[float, float] | None = None
    """The returns that count as 0 and 100 in the normalised score, if the data has any."""
    env_options: Mapping[str, Any] = field(default_factory=dict)
    """The arguments that the environment was made with, as far as they are recorded and are plain values."""
    time_limit: int | None = None
    """The environment's time limit, if that is recorded."""


@dataclass(frozen=True, repr=False, eq=False)
class EpisodeStore:
    """E episodes with N steps in all, as flat arrays. `store[e]` is one `Episode`."""

    observations: np.ndarray
    """[N, ...] float32. With cameras it may be `CameraRows`, which reads as such an array."""
    actions: np.ndarray
    """[N, A] float32. A discrete action is a row of one whole number."""
    rewards: np.ndarray
    """[N] float32. Where the data has none, all are NaN, so that no use of them passes unnoticed."""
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
    best_episodes: int | float = 1.0
    """How many of its episodes stand in for a task's missing prompt set: a count, or as a float a share."""
    lacks_final: np.ndarray | None = None
    """[E] bool, where only some final observations are known. The other rows hold the last observation."""

    @classmethod
    def from_episodes(cls, episodes: Iterable[Episode], provenance: Provenance | None = None) -> Self:
        """Lay episodes end to end, checking that they agree in shape and hold finite numbers."""
        provenance = provenance or Provenance()
        builder, first = StoreBuilder(), None
        numbers: dict[tuple[int, bool], Iterator[int]] = defaultdict(count)
        for episode in episodes:
            number = next(numbers[episode.task, episode.is_prompt])
            place = _place(provenance.origin, episode.task, episode.is_prompt, number)
            episode = as_arrays(episode, place, like=first)
            first = first or episode
            builder.add_episode(episode)
        if first is None:
            raise UserError(f"{provenance.origin} holds no episodes. Use a dataset with at least one.")
        store = cls(**builder.columns(), provenance=provenance)
        store.check_finite()
        return store

    def __len__(self) -> int:
        return len(self.task_ids)

    def __getitem__(self, index: int) -> Episode:
        index = range(len(self))[index]
        rows = slice(self.offsets[index], self.offsets[index + 1])
        finals, lacks = self.final_observations, self.lacks_final
        is_known = lacks is None or not lacks[index]
        return Episode(
            self.observations[rows],
            self.actions[rows],
            self.rewards[rows],
            task=int(self.task_ids[index]),
            terminated=bool(self.terminated[index]),
            final_observation=finals[index] if finals is not None and is_known else None,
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
    def has_rewards(self) -> bool:
        """Whether rewards were logged. Demonstrations often have none."""
        return not all(np.isnan(self.rewards[rows]).all() for rows in row_chunks(self.rewards.shape))

    @property
    def has_final(self) -> np.ndarray:
        """Whether each episode's final observation is known."""
        is_stored = np.full(len(self), self.final_observations is not None)
        return is_stored if self.lacks_final is None else is_stored & ~self.lacks_final

    def name_of(self, task: int) -> str:
        """Return what the data calls a task: its name, or else its id."""
        names = self.provenance.task_names
        return names[task] if 0 <= task < len(names) else str(task)

    @property
    def lengths(self) -> np.ndarray:
        """Each episode's number of steps."""
        return np.diff(self.offsets)

    @property
    def returns(self) -> np.ndarray:
        """Each episode's undiscounted return, in float64."""
        sums = [
            np.add.reduceat(self.rewards[rows], self.offsets[episodes] - rows.start, dtype=np.float64)
            for episodes, rows in self.chunks()
        ]
        return np.concatenate([np.zeros(0), *sums])

    @property
    def comparable_returns(self) -> np.ndarray:
        """Each episode's return, with a truncated one's scaled up to the length of its task's longest.

        Where rewards are costs, a fragment would otherwise beat every whole episode.
        """
        tasks, slots = np.unique(self.task_ids, return_inverse=True)
        longest = np.zeros(len(tasks))
        np.maximum.at(longest, slots, self.lengths)
        return self.returns * np.where(self.terminated, 1.0, longest[slots] / self.lengths)

    def chunks(self) -> Iterator[tuple[slice, slice]]:
        """Yield runs of whole episodes, of a few megabytes where episodes are shorter, with their rows."""
        marks = np.arange(0, self.offsets[-1], rows_at_once(self.observations.shape))
        for first, last in pairwise(np.unique([*np.searchsorted(self.offsets, marks), len(self)]).tolist()):
            yield slice(first, last), slice(int(self.offsets[first]), int(self.offsets[last]))

    def warned(self, *warnings: str) -> Self:
        """Return the store with further warnings."""
        return self.described(warnings=(*self.provenance.warnings, *warnings))

    def described(self, **facts: Any) -> Self:
        """Return the store with these fields of its provenance changed."""
        return replace(self, provenance=replace(self.provenance, **facts))

    def training_episodes(self, tasks: Iterable[int]) -> Self:
        """Return what these tasks offer to train on: their prompt episodes only if they have no others."""
        return self._preferring(~self.is_prompt, tasks)

    def demonstrations(self, *tasks: int) -> Self:
        """Return these tasks' prompt episodes. In a run, a task that has none gives its best episodes.

        A store from `load_dataset` gives all of that task's, and `best` chooses among them.
        """
        shown = self._preferring(self.is_prompt, tasks)
        chosen = shown.is_prompt | shown.is_among_best(self.best_episodes)
        return replace(shown.select(chosen), best_episodes=1.0)

    def best(self, amount: int | float) -> Self:
        """Return each task's episodes of highest return: a count such as 3, or a share such as 0.2."""
        if not self.has_rewards:
            raise UserError(f"{self.provenance.origin} has no rewards, so no episode is best. Use `select`.")
        return self.select(self.is_among_best(amount))

    def is_among_best(self, amount: int | float) -> np.ndarray:
        """Mark what `best` keeps [E]. That is at least one episode a task, and of equals the later."""
        order = np.lexsort((self.comparable_returns, self.task_ids))
        _, counts = np.unique(self.task_ids, return_counts=True)
        ranks = np.repeat(np.cumsum(counts), counts) - 1 - np.arange(len(self))
        kept = (amount * counts).round() if isinstance(amount, float) else np.full(len(counts), amount)
        return (ranks < np.repeat(kept.clip(min=1), counts))[np.argsort(order)]

    def select(self, chosen: np.ndarray) -> Self:
        """Return a store with only the episodes that the boolean mask `chosen` [E] marks."""
        if chosen.all():
            return self
        lengths, columns = self.lengths, dict[str, Any]()
        for name in STEP_COLUMNS:
            column = getattr(self, name)
            if isinstance(column, CameraRows):
                columns[name] = column.take_rows(np.repeat(chosen, lengths))
                continue
            kept = GrowingArray(column.shape[1:], int(lengths[chosen].sum()))
            for episodes, rows in self.chunks():
                kept.append(column[rows][np.repeat(chosen[episodes], lengths[episodes])])
            columns[name] = kept.finish()
        for name in EPISODE_COLUMNS:
            column = getattr(self, name)
            if column is not None:
                columns[name] = column.take_rows(chosen) if isinstance(column, CameraRows) else column[chosen]
        return replace(self, offsets=offsets_of(lengths[chosen]), **columns)

    def check_finite(self) -> None:
        """Raise UserError at the first NaN or infinity, naming its task, episode and step."""
        for name in (*STEP_COLUMNS, "final_observations"):
            if name == "rewards" and not self.has_rewards:
                continue
            if (column := getattr(self, name)) is None or (row := first_bad_row(column)) is None:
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
                f"{name_of_bad_value(column[row])} in {name}. "
                "Repair or remove that episode."
            )

    def _preferring(self, preferred: np.ndarray, tasks: Iterable[int]) -> Self:
        has_preferred = np.isin(self.task_ids, self.task_ids[preferred])
        return self.select(np.isin(self.task_ids, list(tasks)) & (preferred | ~has_preferred))


class StoreBuilder:
    """Lays episodes or whole stores end to end without holding any twice. Their shapes must agree."""

    def __init__(self) -> None:
        self._rows: dict[str, GrowingArray | GrowingCameraRows] = {}
        self._facts: dict[str, list[Any]] = {
            name: [] for name in ("lengths", "task_ids", "terminated", "is_prompt", "has_final")
        }

    def add_episode(self, episode: Episode) -> None:
        """Append an episode that has passed `as_arrays`."""
        final = episode.final_observation
        self._add(episode, episode.observations[-1:] if final is None else final[None])
        facts = len(episode.rewards), episode.task, episode.terminated, episode.is_prompt, final is not None
        for column, fact in zip(self._facts.values(), facts, strict=True):
            column.append(fact)

    def add_store(self, store: EpisodeStore) -> None:
        """Append every episode of a store."""
        finals = store.final_observations
        self._add(store, take_rows(store.observations, store.offsets[1:] - 1) if finals is None else finals)
        for name, column in self._facts.items():
            column += getattr(store, name).tolist()

    def columns(self) -> dict[str, Any]:
        """Return the arrays of an `EpisodeStore`."""
        has_final = np.array(self._facts["has_final"], dtype=bool)
        rows: dict[str, Any] = {name: column.finish() for name, column in self._rows.items()}
        return rows | {
            "offsets": offsets_of(self._facts["lengths"]),
            "task_ids": np.array(self._facts["task_ids"], dtype=np.int64),
            "terminated": np.array(self._facts["terminated"], dtype=bool),
            "is_prompt": np.array(self._facts["is_prompt"], dtype=bool),
            "final_observations": rows["final_observations"] if has_final.any() else None,
            "lacks_final": ~has_final if has_final.any() and not has_final.all() else None,
        }

    def _add(self, steps: Episode | EpisodeStore, finals: np.ndarray) -> None:
        arrays = {name: getattr(steps, name) for name in STEP_COLUMNS} | {"final_observations": finals}
        if not self._rows and isinstance(seen := steps.observations, CameraRows):
            self._rows = {
                name: GrowingCameraRows(seen.layout) for name in ("observations", "final_observations")
            }
        for name, rows in arrays.items():
            if name not in self._rows:
                self._rows[name] = GrowingArray(rows.shape[1:])
            self._rows[name].append(rows)


def as_arrays(episode: Episode, place: str, like: Episode | None = None) -> Episode:
    """Return the episode with float32 arrays of matching lengths, and of the same shapes as `like`."""
    arrays: dict[str, Any] = {}
    for name in (*STEP_COLUMNS, "final_observation"):
        if isinstance(getattr(episode, name), CameraRows):
            arrays[name] = getattr(episode, name)
        elif name in STEP_COLUMNS or episode.final_observation is not None:
            try:
                with np.errstate(over="raise"):
                    arrays[name] = np.atleast_1d(np.asarray(getattr(episode, name), dtype=np.float32))
            except FloatingPointError:
                value = name_of_bad_value(np.asarray(getattr(episode, name), dtype=np.float64))
                raise UserError(f"{place}: {value} in {name}. Repair or remove that episode.") from None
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
    final = arrays.get("final_observation")
    if final is not None and final.shape != arrays["observations"].shape[1:]:
        raise UserError(f"{place}: the next observations differ in shape from the observations. Match them.")
    return replace(episode, **arrays)


def _place(origin: str, task: int, is_prompt: bool, number: int) -> str:
    return f"{origin}, task {task}, {'prompt ' if is_prompt else ''}episode {number}"


def no_rewards(steps: int) -> np.ndarray:
    """Return the rewards of steps that were logged with none."""
    return np.full(steps, np.nan, dtype=np.float32)


def offsets_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return where episodes of these lengths begin when laid end to end, and where the last ends."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def first_bad_row(column: np.ndarray) -> int | None:
    """Return the first row that holds a NaN or an infinity."""
    column = column.vectors if isinstance(column, CameraRows) else column
    for rows in row_chunks(column.shape):
        if not (finite := np.isfinite(column[rows])).all():
            return rows.start + int(np.argwhere(~finite)[0, 0])
    return None


def name_of_bad_value(row: np.ndarray) -> str:
    """Say what in a row float32 cannot hold."""
    if np.isnan(row).any():
        return "NaN"
    if np.isinf(row).any():
        return "infinity"
    return f"{np.ravel(row)[np.abs(row).argmax()]:g}, which is beyond float32's largest number, 3.4e38,"
