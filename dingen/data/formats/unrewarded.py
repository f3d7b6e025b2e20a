"""Telling a list of episodes from a list of steps where there are no rewards, whose shape would show it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dingen.data.flat.columns import joined
from dingen.data.flat.roles import STEP_FLAGS, find_keys
from dingen.data.formats.base import ReadOptions
from dingen.envs.nested import leaves
from dingen.errors import UserError

_MOST_ENTRIES = 2000


def are_episodes(entries: Sequence[Mapping[Any, Any]], options: ReadOptions) -> bool:
    """Go by an axis of time that observations and actions share, then by labels and flags, then by types."""
    # What is wrong with the entries is said when they are read.
    with suppress(UserError, KeyError, TypeError, ValueError):
        entries, keys = entries[:_MOST_ENTRIES], find_keys(entries[0], options.columns, "")
        seen, taken = ([joined(e, keys[role], "") for e in entries] for role in ("observations", "actions"))
        if len(lengths := set(map(len, taken))) > 1:
            return True
        if lengths == {1} or len(seen[0]) - len(taken[0]) not in (0, 1):
            return False
        axes = {
            role: max(np.ndim(leaf) for key in role_keys for _, leaf in leaves(entries[0][key]))
            for role, role_keys in keys.items()
        }
        if axes["actions"] > 1 or any(axes.get(role) for role in (*STEP_FLAGS, "step", "episode")):
            return True
        if "episode" in keys:
            return len({str(entry[keys["episode"][0]]) for entry in entries}) == len(entries) > 1
        if flags := [
            [bool(entry[keys[role][0]]) for entry in entries] for role in STEP_FLAGS if role in keys
        ]:
            return bool(np.any(flags, axis=0).mean() > 0.5)
        # One image may have as many channels as its action has entries.
        return "step" not in keys and (axes["observations"] == 2 or taken[0].is_whole_number)
    return False
