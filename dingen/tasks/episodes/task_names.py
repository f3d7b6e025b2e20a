"""From the names that logs give their tasks to the ids that a family, or an earlier run, knows them by."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import Literal, TypeAlias

import numpy as np

from dingen.data.flat.labels import match_names
from dingen.data.store import EpisodeStore
from dingen.errors import UserError
from dingen.tasks.episodes.splits import NamedTasks
from dingen.utils.text import listed

TaskIds: TypeAlias = Mapping[str, int] | Literal["sorted"] | None

_log = logging.getLogger(__name__)


def renumbered(store: EpisodeStore, ids: Mapping[int, int]) -> EpisodeStore:
    """Return the store with other task ids. Its names, which go by the old ones, are dropped."""
    tasks, slots = np.unique(store.task_ids, return_inverse=True)
    new = np.array([ids[task] for task in tasks.tolist()], dtype=np.int64)
    return replace(store, task_ids=new[slots]).described(task_names=())


def ids_as_before(store: EpisodeStore, earlier: Mapping[str, int]) -> dict[int, int]:
    """Map the store's ids to those that an earlier run had. A new task keeps its own, if that is free."""
    names = {store.name_of(task): task for task in store.tasks}
    matches = match_names(names, earlier)
    # A folder's goal3.csv is task 3 while all files are named so, and task goal3 beside any other.
    unmatched = [name for name in earlier if name not in matches.values()]
    by_number = {(_file_number(name), name.isdecimal()): name for name in unmatched if _file_number(name)}
    for name in names:
        if name not in matches and (match := by_number.pop((_file_number(name), not name.isdecimal()), None)):
            matches[name] = match
    ids = {names[name]: earlier[match] for name, match in matches.items()}
    taken = set(earlier.values())
    ids |= {task: task for task in store.tasks if task not in ids and task not in taken}
    free = count(max([*taken, *ids.values()]) + 1)
    return {task: ids[task] if task in ids else next(free) for task in store.tasks}


def _file_number(name: str) -> str | None:
    match = re.search(r"task[_-]?0*(\d+)", name, re.I) or re.fullmatch(
        r"(?:.*[a-z][-_ ]?)?0*(\d+)\D*", name, re.I
    )
    return match[1] if match else None


def with_family_ids(store: EpisodeStore, family: NamedTasks, given: TaskIds) -> EpisodeStore:
    """Give each task that the store names the id of that task in the family, and tell it their names."""
    if not store.provenance.task_names and not isinstance(given, Mapping):
        return store
    names, origin = {task: store.name_of(task) for task in store.tasks}, store.provenance.origin
    if given == "sorted":
        _log.info("The tasks are numbered in the order of their names: %s.", listed(list(names.values())))
        ids = {task: task for task in names}
    else:
        mapped = {name: (given or {})[key] for name, key in match_names(names.values(), given or {}).items()}
        found = {task: mapped.get(name, family_id(name, family)) for task, name in names.items()}
        ids = {task: task_id for task, task_id in found.items() if task_id is not None}
    if unknown := [name for task, name in names.items() if task not in ids]:
        known_names = f" Its names are {listed(list(family.task_names))}." if family.task_names else ""
        raise UserError(
            f"{origin} names its tasks {listed(unknown)}, and the env '{family.config.type}' has no such "
            f"tasks.{known_names} Say which each is, as in -o 'dataset.task_ids={{{unknown[0]}: 0}}', or set "
            "dataset.task_ids=sorted to number them in the order of their names."
        )
    if not given and len(set(ids.values())) < len(ids):
        twins = [names[task] for task, task_id in ids.items() if list(ids.values()).count(task_id) > 1]
        raise UserError(
            f"{origin} has the tasks {listed(twins)}, whose numbers are not all different. Say which is "
            "which with dataset.task_ids."
        )
    family.logged_names = {ids[task]: name for task, name in names.items()} | dict(family.logged_names)
    return renumbered(store, ids)


def family_id(name: str, family: NamedTasks) -> int | None:
    """Return the family's id for a logged name. A file's name counts without its suffixes too."""
    task = family.task_named(name)
    return family.task_named(re.sub(r"(\.[a-z]\w*)+$", "", name, flags=re.I)) if task is None else task
