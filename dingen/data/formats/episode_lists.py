"""Formats that keep episodes apart themselves: a dict of arrays for each."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dingen.data.flat.columns import Column, joined
from dingen.data.flat.labels import exact_array, task_ids
from dingen.data.flat.links import are_alike
from dingen.data.flat.roles import find_keys
from dingen.data.formats.base import ReadOptions
from dingen.data.store import EpisodeStore, Provenance, as_arrays
from dingen.data.terminals import terminated_by
from dingen.envs.episode import Episode
from dingen.errors import UserError

_END_FLAGS = ("terminated", "truncated", "done")


def store_from_entries(
    entries: Iterable[Mapping[Any, Any]], provenance: Provenance, options: ReadOptions, exact: bool = False
) -> EpisodeStore:
    """Read one episode at a time. Each has T or T+1 observations, and flags for its steps or for itself."""
    reader = _EntryReader(provenance.origin, options)
    store = EpisodeStore.from_episodes(reader.episodes(entries), provenance)
    flags = {role: np.array([own.get(role, False) for own in reader.flags]) for role in reader.roles}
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
    def __init__(self, origin: str, options: ReadOptions) -> None:
        self._origin, self._options = origin, options
        self.flags: list[dict[str, bool]] = []
        self.roles: set[str] = set()
        self.tasks: list[Any] = []
        self.facts: dict[str, Any] = {}
        self.lost: list[str] = []
        self.flagged_early = self.disordered = 0

    def episodes(self, entries: Iterable[Mapping[Any, Any]]) -> Iterator[Episode]:
        first, layout, keys = None, None, {}
        for number, entry in enumerate(entries):
            place = f"{self._origin}, episode {number}"
            if layout != (layout := list(entry)):
                keys = find_keys(entry, self._options.columns, place)
            episode = as_arrays(self._episode(entry, keys, place), place, like=first)
            first = first or episode
            yield episode

    def _episode(self, entry: Mapping[Any, Any], keys: Mapping[str, list[Any]], place: str) -> Episode:
        seen, actions, rewards = (
            joined(entry, keys[role], place) for role in ("observations", "actions", "rewards")
        )
        observations, final = seen.read(), None
        if len(observations) == len(rewards) + 1:
            observations, final = observations[:-1], observations[-1]
        elif "next_observations" in keys and len(rewards):
            following = joined(entry, keys["next_observations"], place).read()
            if following.shape != observations.shape:
                raise UserError(
                    f"{place}: the next observations differ in shape from the observations. Match them."
                )
            final = following[-1]
            self.disordered += not are_alike(following[:-1], observations[1:]).all()
        self._read_flags(
            {role: entry[keys[role][0]] for role in _END_FLAGS if role in keys}, len(rewards), place
        )
        self.lost = self.lost or seen.warnings
        self.facts = {
            "discrete": actions.is_whole_number and self.facts.get("discrete", True),
            "observation_parts": seen.parts,
        }
        task, is_prompt = (_one_label(entry, keys.get(role)) for role in ("task", "is_prompt"))
        self.tasks.append(task)
        return Episode(observations, actions.read(), rewards.read(), 0, False, final, bool(is_prompt))

    def _read_flags(self, values: Mapping[str, Any], steps: int, place: str) -> None:
        last, is_early = {}, False
        for role, value in values.items():
            is_one = isinstance(value, int | float) or getattr(value, "shape", None) == ()
            flags = Column(np.reshape(value, 1) if is_one else value, role, place).flags()
            if not is_one and len(flags) != steps:
                raise UserError(
                    f"{place} has {steps} rewards but {len(flags)} end flags. Give each step one."
                )
            last[role], is_early = bool(flags[-1:].any()), is_early or bool(flags[:-1].any())
        self.flags.append(last)
        self.roles |= set(last)
        self.flagged_early += is_early


def _one_label(entry: Mapping[Any, Any], keys: list[Any] | None) -> Any:
    """Return a label that is given once, or again for each step. A task's parameters are no label: 0."""
    label = entry[keys[0]] if keys else None
    if isinstance(label, int | float | str | bytes):
        return label
    if isinstance(label, list) and not all(isinstance(own, int | float | str | bytes) for own in label):
        return 0
    values = np.unique(label).tolist() if isinstance(label, list | np.ndarray | np.generic) else []
    return values[0] if len(values) == 1 else 0
