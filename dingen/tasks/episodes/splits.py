"""Tasks that have ids and names, and which of them are held out."""

import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from dingen.errors import UserError
from dingen.tasks.base import Split, SplitName, SplitSettings, Task
from dingen.utils.text import listed

_MOST_VALIDATION_TASKS = 5
_MOST_LISTED = 20
_NUMBERED = r"(?:(?:task|goal|env|id|t|{})[-_ #=:]*)?(\d+)"


class NamedTasks(Task):
    """Several tasks, of which whole ones are held out."""

    class Config(SplitSettings):
        """Settings of every task family."""

    test_tasks: Sequence[int]
    task_names: Sequence[str] = ()
    """A name for each task, which logs and configs may use in place of its id."""
    logged_names: Mapping[int, str] = {}
    """What the dataset calls its tasks, by id. The run sets it."""
    in_range_tasks: Sequence[int] = ()
    """The training tasks of the second split, if there is one."""
    out_of_range_tasks: Sequence[int] = ()
    """Its held-out tasks."""
    tests_on_training_tasks: ClassVar[bool] = False
    """Whether a task may be in both splits. Scores then say "seen tasks"."""

    def names(self) -> dict[int, str]:
        """Return the name of each task that has one. Tasks that are text are their own names."""
        declared = self.task_names or [task for task in getattr(self, "tasks", ()) if isinstance(task, str)]
        if self.task_names and len(set(declared)) != len(self.task_ids):
            raise UserError(
                f"The env '{self.config.type}' has {len(self.task_ids)} tasks, but {len(set(declared))} "
                "different task_names. Give each task one."
            )
        return dict(enumerate(declared if len(declared) == len(self.task_ids) else ())) | dict(
            self.logged_names
        )

    def task_named(self, name: str) -> int | None:
        """Return the id that a name stands for: a task's own name, its id, or a form such as task_3."""
        ids = {str(label): task for task, label in (*enumerate(self.task_names), *self.names().items())}
        return ids.get(name, self._number_in(name))

    def _takes_ids(self) -> bool:
        return True

    def _number_in(self, name: str) -> int | None:
        numbered = re.fullmatch(_NUMBERED.format(re.escape(self.config.type or "task")), name, re.IGNORECASE)
        return int(numbered[1]) if numbered else None

    def split(self, name: SplitName) -> Split:
        """Return the tasks to train on and those to score on."""
        beyond = self.config.out_of_range
        if beyond and not self.out_of_range_tasks:
            raise UserError(
                f"env.out_of_range is set, but the env '{self.config.type}' has no such split. "
                "Choose the tasks with env.train_tasks and env.test_tasks."
            )
        test = self._chosen("test_tasks", self.out_of_range_tasks if beyond else self.test_tasks)
        offered = self.in_range_tasks if beyond else self.task_ids
        train = self._chosen(
            "train_tasks", [t for t in offered if self.tests_on_training_tasks or t not in test]
        )
        if (both := sorted(set(train) & set(test))) and not self.tests_on_training_tasks:
            raise UserError(
                f"Tasks {both} are in both env.train_tasks and env.test_tasks, so the score would not be "
                "a held-out one. Take them out of one list."
            )
        if name != "validation":
            return Split(train, test if name == "test" else train)
        count = min(_MOST_VALIDATION_TASKS, max(1, len(train) // 4))
        aside = self._chosen("validation_tasks", evenly_spaced(train, count))
        if not set(aside) < set(train):
            raise UserError(
                f"env.validation_tasks is {list(aside)}. Choose some, but not all, of the training "
                f"tasks {list(train)}."
            )
        return Split(tuple(task for task in train if task not in aside), aside)

    def _chosen(self, key: str, default: Sequence[int]) -> tuple[int, ...]:
        given = getattr(self.config, key)
        ids = list(default) if given is None else [self.task_named(str(task)) for task in given]
        known = self.task_ids
        if not ids or not set(ids) <= set(known):
            choice = (
                f"ids from 0 to {len(known) - 1}" if isinstance(known, range) else f"ids of {list(known)}"
            )
            if names := list(self.names().values()):
                choice += f", or the names {listed(names, _MOST_LISTED)}"
            if not self._takes_ids():
                choice = f"of the names {listed(list(self.ids_by_name()), _MOST_LISTED)}"
            raise UserError(f"env.{key} is {given or ids}. Give one or more {choice}.")
        return tuple(sorted({task for task in ids if task is not None}))


def evenly_spaced(tasks: Sequence[int], count: int) -> list[int]:
    """Cut `tasks` into `count` equal runs, and return the middle one of each."""
    return [tasks[(2 * index + 1) * len(tasks) // (2 * count)] for index in range(count)]
