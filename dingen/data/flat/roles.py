"""The names under which people store each part of a step."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dingen.errors import UserError, suggest

# Each role with its other names, the likeliest first. A final "s" makes no difference to any name.
_NAMES = {
    "observations": ("obs", "state"),
    "actions": ("act",),
    "rewards": ("rew",),
    "next_observations": ("next_obs", "next_state", "obs_next", "observation_next", "state_next", "new_obs"),
    "terminated": ("terminal", "termination", "is_terminal"),
    "truncated": ("timeout", "truncation", "time_out", "timelimit_truncated"),
    "done": ("dones_float", "is_done"),
    "episode_ends": ("episode_terminal", "is_last"),
    "episode_starts": ("is_first",),
    "episode": ("episode_id", "episode_index", "ep", "eps_id", "trajectory", "trajectory_id", "traj_id"),
    "task": ("task_id", "task_index", "task_name"),
    "env": ("env_id", "env_index", "worker", "worker_id"),
    "step": ("timestep", "time_step", "step_index", "t"),
    "time": ("timestamp", "time_stamp", "datetime"),
    "is_prompt": (),
}
ROLES = tuple(_NAMES)
_REQUIRED = ("observations", "actions")
VECTORS = ("observations", "actions", "next_observations")
END_FLAGS = ("terminated", "truncated", "done")
STEP_FLAGS = (*END_FLAGS, "episode_ends", "episode_starts")
FLAGS = (*STEP_FLAGS, "is_prompt")
LABELS = ("episode", "task", "env", "step", "time", "part")
# The key of the label "part", which numbers the files of one log.
PART_KEY = "the file's number"

# Role -> the names that the user gave it. No name means that the role is to be left unread.
ColumnMap = Mapping[str, Sequence[str]]


class NoStepsError(UserError):
    """A file in a known container that has no observations, actions or rewards, such as a task's goals."""


def plain_name(name: object) -> str:
    """Reduce a name to its letters and digits in lower case, with one underscore for all else between."""
    text = unicodedata.normalize(
        "NFKC", name.decode(errors="replace") if isinstance(name, bytes) else str(name)
    )
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", text).casefold()).strip("_")


def names_of(role: str) -> list[str]:
    """Return every plain name that is recognised for a role."""
    stems = (name.removesuffix("s") for name in (role, *_NAMES[role]))
    return [name for stem in stems for name in (stem + "s", stem) if name != "ob"]


def column_map(given: Mapping[str, str | Sequence[str] | None] | None, origin: str) -> ColumnMap:
    """Check a user's mapping. Its keys may be any name of a role, and its values one name or several."""
    mapping = {}
    for key, names in (given or {}).items():
        role = next((role for role in ROLES if plain_name(key) in names_of(role)), None)
        if role is None:
            raise UserError(f"{origin}: '{key}' is no part of a step. {suggest(key, ROLES)}")
        listed = names.split(",") if isinstance(names, str) else names or ()
        mapping[role] = [str(name).strip() for name in listed if str(name).strip()]
        if len(mapping[role]) > 1 and role not in VECTORS:
            raise UserError(f"{origin}: {key} is given {len(mapping[role])} columns. Give it one.")
    return mapping


def find_keys(keys: Iterable[Any], columns: ColumnMap, place: object) -> dict[str, list[Any]]:
    """Return the keys of a dict of arrays that play each role. Several are to be joined."""
    keys = list(keys)
    by_name = {plain_name(key): key for key in reversed(keys)}
    found: dict[str, list[Any]] = {}
    for role, names in columns.items():
        if absent := [name for name in names if plain_name(name) not in by_name]:
            raise UserError(
                f"{place} has no '{absent[0]}', which is to be its {role}. {suggest(absent[0], by_name)}"
            )
        found[role] = [by_name[plain_name(name)] for name in names]
    taken = [key for role_keys in found.values() for key in role_keys]
    for role in ROLES:
        if role not in columns:
            found[role] = [by_name[n] for n in names_of(role) if n in by_name and by_name[n] not in taken][:1]
    return filled_roles(found, keys, place)


def filled_roles(found: Mapping[str, list[Any]], present: Sequence[Any], place: object) -> dict[str, Any]:
    """Return the roles to read. Raises UserError if a required one is not among the names `present`."""
    found = {role: keys for role, keys in found.items() if keys and not (role == "time" and found["step"])}
    if missing := [role for role in _REQUIRED if role not in found]:
        listed = ", ".join(map(str, present[:20])) + (", ..." if len(present) > 20 else "")
        others = f" Do the same for {' and '.join(missing[1:])}." if missing[1:] else ""
        raise (UserError if found.keys() & {*_REQUIRED, "rewards"} else NoStepsError)(
            f"{place} has no '{missing[0]}', only {listed or 'nothing'}. Add it, or say which holds it with "
            f"{how_to_map(missing[0], 'NAME,NAME')}.{others}"
        )
    return found


def how_to_map(role: str, names: str = "NAME") -> str:
    """Return both ways to give a role its columns, for a message."""
    return f"-o dataset.columns.{role}={names} (in `dingen data`, --column {role}={names})"
