"""Formats that keep episodes apart themselves: a dict of arrays for each."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dingen.data.flat.columns import Column, joined
from dingen.data.flat.labels import exact_array, task_ids
from dingen.data.flat.links import are_alike
from dingen.data.flat.roles import END_FLAGS, find_keys, how_to_map
from dingen.data.formats.base import ReadOptions
from dingen.data.store import EpisodeStore, Provenance, StoreBuilder, as_arrays, no_rewards, offsets_of
from dingen.data.terminals import terminated_by
from dingen.envs.episode import Episode
from dingen.errors import UserError
from dingen.utils.system.memory import take_rows

# The last that an entry has gives its number of steps.
_LAID_OUT = ("observations", "next_observations", "actions", "rewards")
_LONGEST_RUN, _SMALL_ARRAY = 512, 1 << 14


def store_from_entries(
    entries: Iterable[Mapping[Any, Any]], provenance: Provenance, options: ReadOptions, exact: bool = False
) -> EpisodeStore:
    """Read a few episodes at a time. Each has T or T+1 observations, and flags for each step or one."""
    reader = _EntryReader(provenance.origin, options)
    reader.read(entries)
    if not reader.tasks:
        raise UserError(f"{provenance.origin} holds no episodes. Use a dataset with at least one.")
    store = EpisodeStore(**reader.builder.columns(), provenance=provenance)
    flags = {role: np.concatenate([by_role[role] for by_role in reader.flags]) for role in reader.roles}
    terminated, end_flags, warnings = terminated_by(flags, store.lengths, exact)
    if reader.flagged_early:
        warnings.append(
            f"{reader.flagged_early:,} episodes have an end flag before their last step. "
            "Only the last is read."
        )
    if reader.disordered:
        warnings.append(
            f"In {reader.disordered:,} episodes a next observation is not the following step's observation. "
            "The following step's is used. Check for missing or disordered steps."
        )
    tasks, names = task_ids(exact_array(reader.tasks))
    store = replace(store, terminated=terminated, task_ids=tasks).warned(*warnings, *reader.lost)
    return store.described(end_flags=end_flags, task_names=names, **reader.facts)


class _EntryReader:
    """Reads runs of short entries that are laid out alike in one go, since each call has a fixed cost."""

    def __init__(self, origin: str, options: ReadOptions) -> None:
        self._origin, self._options = origin, options
        self._first: Episode | None = None
        self.builder = StoreBuilder()
        self.flags: list[dict[str, np.ndarray]] = []
        """For each run, its episodes' last flags by role."""
        self.roles: set[str] = set()
        self.tasks: list[Any] = []
        self.facts: dict[str, Any] = {}
        self.lost: list[str] = []
        self.flagged_early = self.disordered = 0

    def read(self, entries: Iterable[Mapping[Any, Any]]) -> None:
        run: list[Mapping[Any, Any]] = []
        names, keys, layout = None, dict[str, list[Any]](), None
        for number, entry in enumerate(entries):
            if list(entry) != names:
                self._read_run(run, keys)
                names, keys = list(entry), find_keys(entry, self._options.columns, self._place(number))
            if layout != (layout := _layout(entry, keys)) or len(run) == _LONGEST_RUN:
                self._read_run(run, keys)
            run.append(entry)
            if layout is None:
                self._read_run(run, keys)
        self._read_run(run, keys)

    def _place(self, number: int) -> str:
        return f"{self._origin}, episode {number}"

    def _read_run(self, run: list[Mapping[Any, Any]], keys: Mapping[str, list[Any]]) -> None:
        """Read these entries, and empty the list."""
        try:
            if run:
                self._add(run, keys, self._place(len(self.tasks)))
        except UserError:
            # Read one by one, they name the episode at fault.
            for entry in run:
                self._add([entry], keys, self._place(len(self.tasks)))
        run.clear()

    def _add(self, run: Sequence[Mapping[Any, Any]], keys: Mapping[str, list[Any]], place: str) -> None:
        def column(role: str) -> Column:
            if len(run) == 1:
                return joined(run[0], keys[role], place)
            return joined(
                {key: np.concatenate([episode[key] for episode in run]) for key in keys[role]},
                keys[role],
                place,
            )

        seen, actions = column("observations"), column("actions")
        rewards = column("rewards").read() if "rewards" in keys else no_rewards(len(actions))
        counted = keys.get("rewards", keys["actions"])[0]
        lengths = [len(episode[counted]) for episode in run] if len(run) > 1 else [len(rewards)]
        offsets, observations, finals, disordered = offsets_of(lengths), seen.observations(), None, 0
        if len(observations) == len(rewards) + len(run):
            extra = offsets[1:] + np.arange(len(run))
            inner = np.delete(np.arange(len(observations)), extra)
            observations, finals = take_rows(observations, inner), observations[extra]
        elif "next_observations" in keys and len(rewards):
            following = column("next_observations").read()
            if following.shape != observations.shape:
                raise UserError(
                    f"{place}: the next observations differ in shape from the observations. Match them."
                )
            finals = following[np.minimum(offsets[1:], len(following)) - 1]
            disordered = _count_inner(np.append(~are_alike(following[:-1], observations[1:]), False), offsets)
        steps = as_arrays(Episode(observations, actions.read(), rewards), place, like=self._first)
        if self._first and np.isnan(self._first.rewards[0]) == ("rewards" in keys):
            raise UserError(
                f"{place} has {'' if 'rewards' in keys else 'no '}'rewards', unlike the episodes before it. "
                f"Give them to all, or leave them unread with {how_to_map('rewards', '')}."
            )
        flags = {role: _flags(run, keys[role][0], role, offsets, place) for role in END_FLAGS if role in keys}
        labels = {
            role: [_one_label(episode, keys.get(role)) for episode in run] for role in ("task", "is_prompt")
        }
        unset = np.zeros(len(run), dtype=np.int64)
        is_prompt = np.array(list(map(bool, labels["is_prompt"])))
        self.builder.add_store(
            EpisodeStore(
                steps.observations, steps.actions, steps.rewards, offsets, unset, unset, is_prompt, finals
            )
        )
        self._first, self.lost = self._first or steps, self.lost or seen.warnings
        self.tasks += labels["task"]
        self.flags.append(
            {role: flags[role][offsets[1:] - 1] if role in flags else unset > 0 for role in END_FLAGS}
        )
        self.roles |= set(flags)
        self.flagged_early += _count_inner(np.any(list(flags.values()), axis=0), offsets) if flags else 0
        self.disordered += disordered
        self.facts = {
            "discrete": actions.is_whole_number and self.facts.get("discrete", True),
            "observation_parts": seen.parts,
        }


def _layout(entry: Mapping[Any, Any], keys: Mapping[str, list[Any]]) -> list[Any] | None:
    """Describe a small entry of plain arrays, apart from its length. Any other is read alone."""
    values = [entry[key] for role in _LAID_OUT for key in keys.get(role, ())]
    if not all(
        type(array) is np.ndarray and array.ndim and 0 < array.size <= _SMALL_ARRAY for array in values
    ):
        return None
    flags = [entry[keys[role][0]] for role in END_FLAGS if role in keys]
    if not all(type(flag) is np.ndarray or is_scalar(flag) for flag in flags):
        return None
    steps = len(values[-1])
    return [
        is_scalar(array) or (array.dtype, array.shape[1:], len(array) - steps) for array in (*values, *flags)
    ]


def is_scalar(value: Any) -> bool:
    """Tell one number from a sequence of them."""
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


def _flags(
    run: Sequence[Mapping[Any, Any]], key: Any, role: str, offsets: np.ndarray, place: str
) -> np.ndarray:
    """Return a flag for each step. One that is given for a whole episode goes on its last."""
    values = [entry[key] for entry in run]
    if is_scalar(values[0]):
        flags = np.zeros(offsets[-1], dtype=bool)
        flags[offsets[1:] - 1] = Column(np.array(values), role, place).flags()
        return flags
    flags = Column(np.concatenate(values) if len(run) > 1 else values[0], role, place).flags()
    if len(flags) != offsets[-1]:
        raise UserError(f"{place} has {offsets[-1]} steps but {len(flags)} end flags. Give each step one.")
    return flags


def _count_inner(marks: np.ndarray, offsets: np.ndarray) -> int:
    """Count the episodes that have a mark [N] before their last step."""
    rows = np.setdiff1d(np.flatnonzero(marks), offsets[1:] - 1)
    return len(np.unique(np.searchsorted(offsets, rows, side="right")))


def _one_label(entry: Mapping[Any, Any], keys: list[Any] | None) -> Any:
    """Return a label that is given once, or again for each step. A task's parameters are no label: 0."""
    label = entry[keys[0]] if keys else None
    if isinstance(label, int | float | str | bytes):
        return label
    if isinstance(label, list) and not all(isinstance(part, int | float | str | bytes) for part in label):
        return 0
    values = np.unique(label).tolist() if isinstance(label, list | np.ndarray | np.generic) else []
    return values[0] if len(values) == 1 else 0
