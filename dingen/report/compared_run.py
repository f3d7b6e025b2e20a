"""One run, as a comparison sees it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dingen.run.folder import RunFolder
from dingen.run.result import Result


@dataclass(frozen=True)
class Run:
    """One seed of one method on one dataset. A run that did not finish has no result."""

    folder: RunFolder
    method: str
    dataset: str
    settings: Mapping[str, Any]
    result: Result | None

    def curve(self) -> dict[int, float]:
        """Return its score at each iteration where it was evaluated."""
        start = {} if not self.result or self.result.initial_score is None else {0: self.result.initial_score}
        return start | {
            line["train_iter"]: line["score"] for line in self.folder.read_metrics() if "score" in line
        }
