"""The settings and rules that let a meta-RL policy learn from logs of any quality and size."""

import math

from pydantic import Field

from dingen.config.base import Section
from dingen.data.store import EpisodeStore
from dingen.policies.updates import LearnConfig, Schedule

_USUAL_NUMBERS = 4_000_000
_LEAST_SHARE, _MOST_SHARE = 0.5, 1.25


class MarkSettings(Section):
    """Which columns are taken from the logs."""

    hide_task_marks: bool = True
    """Whether to hide the columns of the observation that rest at a value of each task's own, unless they
    help to predict actions. Training tasks would be told apart by them. The run names any that it hides."""


class LogSettings(MarkSettings):
    """Which columns and which episodes are taken from the logs."""

    return_margin: float | None = Field(0.1, ge=0)
    """Good episodes, which are the ones imitated, are each task's best fifth and those within this of their
    returns. The unit is the rewards' standard deviation times an episode's length. With null, all are."""


class AnnealedLearning(LearnConfig):
    """How the learner optimises a policy. The optimiser is AdamW."""

    learning_rate: float = Field(3e-3, gt=0)
    """The learning rate at the end of the warm-up."""
    schedule: Schedule = "cosine"
    """How the learning rate falls to zero between the warm-up and the end of a stage, if it does."""
    warmup_iter: int = Field(100, ge=0)
    """Iterations over which the learning rate rises linearly at the start of a stage."""


def length_for(episodes: EpisodeStore, usual: int) -> int:
    """Return `usual` iterations for logs of four million numbers, and a little more or less for others."""
    share = ((episodes.observations.size + episodes.actions.size) / _USUAL_NUMBERS) ** 0.125
    return 100 * math.ceil(usual * min(max(share, _LEAST_SHARE), _MOST_SHARE) / 100)
