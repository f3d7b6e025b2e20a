"""The outcome of a run, as the Python API returns it and result.json holds it."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypeAlias

from dingen.run.folder import RunFolder

Status: TypeAlias = Literal["finished", "interrupted", "failed"]


@dataclass(frozen=True)
class Result:
    """How a run ended."""

    run_dir: Path
    status: Status
    seed: int
    score: float | None = None
    """The final policy's score. A run that did not finish has none."""
    scored_on: str = ""
    """What the score was measured on, such as "held-out tasks" or "seen tasks"."""
    normalised_score: float | None = None
    """The score between the env's reference scores, from 0 to 100, if it has any."""
    initial_score: float | None = None
    """The score before training."""
    per_task: dict[int, float] = field(default_factory=dict)
    table: list[dict[str, Any]] = field(default_factory=list)
    """The evaluator's rows."""
    train_iter: int = 0
    env_step: int = 0
    wall_seconds: float = 0.0
    """Time from loading the data to the last evaluation, summed over resumptions."""
    reason: str | None = None
    """Why it ended early, if it did."""
    by_episode: list[float] = field(default_factory=list)
    """Under the evaluator `adaptation`, the mean return of each episode of a trial. The last is the score."""
    task_names: dict[int, str] = field(default_factory=dict)
    """The name of each task that has one, by its id."""
    data_digest: str | None = None
    """A checksum of the data that the run read, which tells two versions of a file apart."""
    warnings: list[str] = field(default_factory=list)
    """The evaluator's reasons to doubt the score."""

    def to_dict(self) -> dict[str, Any]:
        """Return what is stored. The folder's own path is left out, so that the folder can move."""
        return {key: value for key, value in asdict(self).items() if key != "run_dir"}

    @classmethod
    def of(cls, folder: RunFolder, stored: dict[str, Any]) -> "Result":
        """Undo `to_dict` and JSON, which makes text of the tasks' ids."""
        by_task = {"per_task": stored["per_task"], "task_names": stored.get("task_names", {})}
        stored = stored | {key: {int(task): row[task] for task in row} for key, row in by_task.items()}
        return cls(folder.path, **{f.name: stored[f.name] for f in fields(cls) if f.name in stored})

    @classmethod
    def read(cls, folder: RunFolder) -> "Result | None":
        """Return the folder's result, or None if it has no readable one."""
        try:
            return cls.of(folder, json.loads(folder.result.read_bytes()))
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return None

    def rows(self) -> list[dict[str, Any]]:
        """Return the table to show."""
        return self.table or [{"task": task, "score": score} for task, score in self.per_task.items()]


def finished_result(folder: RunFolder) -> Result | None:
    """Return the result of the run in this folder, if it has finished."""
    result = Result.read(folder)
    return result if result and result.status == "finished" else None
