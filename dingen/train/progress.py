"""How far a run has come, and where each of its stages ends."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from dingen.errors import UserError
from dingen.policies.updates import Stage


@dataclass
class Progress:
    """How far a run has come. A checkpoint keeps it as JSON."""

    stage_ends: list[int]
    trained_tasks: list[int]
    data_fingerprint: str
    train_iter: int = 0
    stage: int = 0
    initial_score: float | None = None
    initial_evaluation: dict[str, Any] = field(default_factory=dict)
    """What the report sets beside the final evaluation: `examples`, and of images `pictures` and `table`."""
    stop_reason: str | None = None
    wall_seconds: float = 0.0
    meter: dict[str, list[float]] = field(default_factory=dict)
    hooks: dict[str, Any] = field(default_factory=dict)
    task_ids: dict[str, int] = field(default_factory=dict)
    """Each task's id by its name, so that other logs can be matched to them."""
    test_tasks: list[int] = field(default_factory=list)


def stage_ends(stages: Sequence[Stage], total: int) -> list[int]:
    """Share `total` iterations among the stages, in proportion, and return where each ends."""
    if total < len(stages):
        raise UserError(f"pipeline.train_iter is {total}, but the policy has {len(stages)} stages. Raise it.")
    shares = list(accumulate(stage.share for stage in stages))
    ends = [0]
    for index, share in enumerate(shares, start=1):
        ends.append(min(max(round(total * share / shares[-1]), ends[-1] + 1), total - (len(stages) - index)))
    return ends[1:]
