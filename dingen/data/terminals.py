"""Telling a true end from a time limit, which many writers flag alike."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import numpy as np

from dingen.data.store import EpisodeStore

_GIVE_HORIZON = "give the time limit with --horizon N (dataset.horizon in a config)"


def terminated_by(
    flags: Mapping[str, np.ndarray], lengths: np.ndarray, exact: bool = False
) -> tuple[np.ndarray, Literal["both", "done", "none"], list[str]]:
    """From each episode's last flags by role, return which terminated, how sure that is, and warnings."""
    terminated, truncated, done = (flags.get(role) for role in ("terminated", "truncated", "done"))
    if terminated is None:
        if done is None:
            return np.zeros(len(lengths), dtype=bool), "none", []
        return (done, "done", []) if truncated is None else (done & ~truncated, "both", [])
    if truncated is None:
        return terminated, "done" if done is None else "both", []
    is_copy = truncated.sum() > 1 and (terminated & (lengths == lengths.max()))[truncated].all()
    if exact or not is_copy:
        return terminated, "both", []
    warning = "Every time limit is flagged as terminal too. Those episodes count as truncated."
    return terminated & ~truncated, "both", [warning]


def with_time_limits(store: EpisodeStore, horizon: int | None) -> EpisodeStore:
    """Settle how episodes ended where the file does not tell, and say what was decided."""
    kind, lengths = store.provenance.end_flags, store.lengths
    if kind == "both":
        return store
    store = store.described(end_flags="both")
    if kind == "none":
        # With no rewards there is no value to carry past an end.
        if horizon is None and not store.has_rewards:
            return store
        if horizon is None:
            return store.warned(
                "Nothing tells termination from truncation, so every episode counts as truncated. To count "
                f"the shorter ones as terminated, {_GIVE_HORIZON}."
            )
        if not (early := lengths < horizon).any():
            return store
        return replace(store, terminated=early).warned(
            f"No flag marks a termination. The {early.sum():,} episodes of fewer than {horizon} steps count "
            "as terminated."
        )
    limit = horizon or _likely_limit(store)
    if not (at_limit := store.terminated & (lengths == limit)).any():
        return store
    return replace(store, terminated=store.terminated & ~at_limit).warned(
        f"{at_limit.sum():,} of {len(store):,} episodes are flagged as terminal at step {limit}. That is "
        "taken as a time limit, so they count as truncated."
        + ("" if horizon else f" If it is none, {_GIVE_HORIZON}.")
    )


def _likely_limit(store: EpisodeStore) -> int:
    """Return the greatest length if every episode is flagged and no other length is as common, or else 0."""
    values, counts = np.unique(store.lengths, return_counts=True)
    is_mode = counts[-1] > counts[:-1].max(initial=1)
    return int(values[-1]) if store.terminated.all() and is_mode and values[-1] > 1 else 0
