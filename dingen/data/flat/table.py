"""Tables with a row for each step: which columns play which role, and rows that hold only a final state."""

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from dingen.data.flat.cells import as_labels, as_numbers
from dingen.data.flat.columns import Column
from dingen.data.flat.roles import (
    END_FLAGS,
    FLAGS,
    LABELS,
    ROLES,
    VECTORS,
    ColumnMap,
    filled_roles,
    how_to_map,
    names_of,
    plain_name,
)
from dingen.data.flat.steps import store_from_steps
from dingen.data.store import EpisodeStore, Provenance, name_of_bad_value
from dingen.envs.nested import is_nested, leaves
from dingen.errors import UserError, suggest
from dingen.utils.text import listed

_INDEX = re.compile(r"|index|idx|row|unnamed_\d+|index_level_\d+")
_PREFIXES = sorted(((name, role) for role in VECTORS for name in names_of(role)), key=lambda p: -len(p[0]))
_VECTOR_NAME = re.compile(rf"({'|'.join(prefix for prefix, _ in _PREFIXES)})(\d+|_.+|)")
_ROLE_OF_PREFIX = dict(_PREFIXES)
_MOST_LISTED = 30
_SCALARS = {name: role for role in reversed(ROLES) if role not in VECTORS for name in names_of(role)}


@dataclass(frozen=True)
class Table:
    """A file's columns by role. An empty cell is NaN."""

    place: str
    arrays: dict[str, Any]
    names: dict[str, list[str]]
    """The columns that play each role."""
    locate: Callable[[int], str]
    """Names a row for a message, with its file."""
    warnings: Sequence[str] = ()

    @property
    def rows(self) -> int:
        """The number of its rows."""
        return next((len(leaf) for _, leaf in leaves(self.arrays)), 0)


def recognised_count(header: Sequence[str], columns: ColumnMap) -> int:
    """Count the roles that these names seem to fill, to tell a header from a title."""
    names = [plain_name(name) for name in header]
    roles = {_SCALARS.get(name) or _vector_name(name)[0] for name in names}
    roles |= {
        role for role, patterns in columns.items() if any(_matching(pattern, names) for pattern in patterns)
    }
    return len(roles - {None})


def find_columns(
    header: Sequence[str], columns: ColumnMap, place: str
) -> tuple[dict[str, list[int]], list[str]]:
    """Return the positions of the columns that play each role, and warnings."""
    names, warnings = [plain_name(name) for name in header], list[str]()
    found: dict[str, list[int]] = {role: [] for role in columns}
    for role, patterns in columns.items():
        for pattern in patterns:
            if not (matches := _matching(pattern, names)):
                choice = suggest(pattern, filter(None, header))
                raise UserError(f"{place} has no column '{pattern}', which is to be its {role}. {choice}")
            found[role] += matches
    taken = {index for indices in found.values() for index in indices}
    free = {index: name for index, name in enumerate(names) if index not in taken}
    for role in (role for role in ROLES if role not in columns):
        if role in VECTORS:
            found[role] = _vector_columns(role, free, header, place, warnings)
        else:
            found[role] = [index for alias in names_of(role) for index in free if free[index] == alias][:1]
    found = filled_roles(found, [name for name in header if name], place)
    used = {index for indices in found.values() for index in indices}
    counts = Counter(names)
    if twice := [index for index in used if counts[names[index]] > 1 and [index] != found.get("time")]:
        raise UserError(f"{place} has two columns named '{header[twice[0]]}'. Rename or remove one.")
    if unused := [header[i] for i, name in enumerate(names) if i not in used and not _INDEX.fullmatch(name)]:
        warnings.append(f"These columns are not used: {listed(unused, _MOST_LISTED)}.")
    return found, warnings


def _matching(pattern: str, names: Sequence[str]) -> list[int]:
    plain = "*".join(map(plain_name, pattern.split("*")))
    if "*" not in plain:
        return [index for index, name in enumerate(names) if plain and name == plain]
    return [index for index, name in enumerate(names) if plain and fnmatch.fnmatchcase(name, plain)]


@lru_cache(1 << 18)
def _vector_name(name: str) -> tuple[str | None, str, str]:
    """Part a name such as next_obs_3 into its role, its prefix and the rest."""
    match = _VECTOR_NAME.fullmatch(name)
    return (_ROLE_OF_PREFIX[match[1]], match[1], match[2].lstrip("_")) if match else (None, "", "")


def _vector_columns(
    role: str, names: Mapping[int, str], header: Sequence[str], place: str, warnings: list[str]
) -> list[int]:
    parsed = {index: _vector_name(name) for index, name in names.items()}
    families = [
        {index: rest for index, (_, stem, rest) in parsed.items() if stem == prefix}
        for prefix in names_of(role)
    ]
    for family in families:
        if numbered := sorted((int(rest), index) for index, rest in family.items() if rest.isdecimal()):
            numbers, first = {number for number, _ in numbered}, min(numbered[0][0], 1)
            if gaps := [n for n in range(first, first + len(numbers)) if n not in numbers]:
                raise UserError(
                    f"{place} has the column '{header[numbered[-1][1]]}' but none with the number {gaps[0]}. "
                    f"Add it, or list the columns with {how_to_map(role, 'NAME,NAME')}."
                )
            return [index for _, index in numbered]
        if bare := [index for index, rest in family.items() if not rest]:
            return bare[:1]
    named = list(next((family for family in families if family), {}))
    if named:
        warnings.append(
            f"The {role} are these columns, in this order: {', '.join(header[i] for i in named)}."
        )
    return named


def store_from_table(table: Table, horizon: int | None) -> EpisodeStore:
    """Find the episodes in a table."""
    place, arrays, found, locate = table.place, dict(table.arrays), table.names, table.locate
    warnings = list(table.warnings)
    if not table.rows:
        raise UserError(f"{place} holds no steps: it has a header and no rows. Use a file with an episode.")
    for role in (role for role in LABELS if role in arrays and arrays[role].dtype.kind == "U"):
        cells, name = arrays[role], found[role][0]
        if role != "time" and len(blank := np.flatnonzero(cells == "")):
            raise UserError(f"{locate(blank[0])}: {name} is empty. Fill it in.")
        arrays[role] = (
            as_numbers(cells) if role in ("step", "time") else as_labels(cells, name, place, warnings)
        )
    as_typed = {}
    if "task" in arrays and table.arrays["task"].dtype.kind == "U":
        numbers, firsts = np.unique(arrays["task"], return_index=True)
        as_typed = dict(zip(map(str, numbers.tolist()), table.arrays["task"][firsts].tolist(), strict=True))
    provenance = Provenance(place, warnings=tuple(warnings))
    is_final = _final_rows(arrays, table.rows)
    for role, values in arrays.items():
        if not is_nested(values) and values.dtype.kind == "f" and role not in (*FLAGS, "time"):
            cells = values.reshape(len(values), -1)
            bad = ~np.isfinite(cells) | (np.abs(cells) > np.finfo(np.float32).max)
            bad[is_final & (role != "observations")] = False
            if bad.any():
                row, column = np.argwhere(bad)[0]
                name = found[role][column if len(found[role]) == bad.shape[1] else 0]
                cell = cells[row, column]
                problem = (
                    f"{name_of_bad_value(cell)} so it cannot be stored. Correct it"
                    if np.isfinite(cell)
                    else "empty, NaN or infinite. Fill it in"
                )
                raise UserError(f"{locate(row)}: {name} is {problem}, or remove that episode.")
    names = {role: indices[0] if role not in VECTORS else role for role, indices in found.items()}
    if is_final.any():
        seen = Column(arrays["observations"], "observations", place)
        provenance = replace(provenance, observation_parts=seen.parts)
        arrays["observations"] = seen.read()
        provenance = replace(provenance, warnings=(*provenance.warnings, *seen.warnings))
        arrays["next_observations"] = np.roll(arrays["observations"], -1, axis=0)
        arrays["episode_ends"] = np.roll(is_final, -1)
        for role in arrays.keys() & END_FLAGS:
            arrays[role] = arrays[role] | np.roll(arrays[role] & is_final, -1)
        arrays = {role: values[~is_final] for role, values in arrays.items()}
        names |= {"next_observations": "next_observations", "episode_ends": "rows with no action"}
    actions = arrays["actions"]
    if not is_nested(actions) and actions[0].size == 1:
        is_bare = not any(character.isdigit() for character in found["actions"][0])
        provenance = replace(provenance, discrete=is_bare and bool((actions == actions.round()).all()))
    keys = {role: [name] for role, name in names.items()}
    store = store_from_steps({names[role]: arrays[role] for role in arrays}, keys, provenance, horizon)
    return store.described(task_names=tuple(as_typed.get(name, name) for name in store.provenance.task_names))


def _final_rows(arrays: Mapping[str, Any], rows: int) -> np.ndarray:
    """Mark the rows that only give an episode's last observation, if every episode ends in one."""
    none = np.zeros(rows, dtype=bool)
    if is_nested(arrays["actions"]):
        return none
    outcomes = (arrays[role].reshape(rows, -1) for role in ("rewards", "actions") if role in arrays)
    is_final = np.logical_and.reduce([np.isnan(column).all(1) for column in outcomes])
    if not is_final[-1] or is_final[0] or (is_final[1:] & is_final[:-1]).any():
        return none
    if "episode" in arrays:
        changes = arrays["episode"][1:] != arrays["episode"][:-1]
        return is_final if (changes == is_final[:-1]).all() else none
    flagged = none.copy()
    for role in arrays.keys() & END_FLAGS:
        flagged |= arrays[role]
    closing = (flagged | np.roll(flagged, 1))[is_final]
    is_inner = flagged & ~is_final & ~np.roll(is_final, -1)
    return is_final if not flagged.any() or (closing[:-1].all() and not is_inner.any()) else none
