"""The base class of evaluators."""

from collections.abc import Sequence

from dingen.config.base import Component
from dingen.data.store import EpisodeStore
from dingen.envs.family import SplitName, TaskFamily
from dingen.evaluators.evaluation import Evaluation
from dingen.policies.base import Policy


class Evaluator(Component):
    """Scores a policy on some tasks of a family, and leaves the policy as it was."""

    kind = "evaluator"

    class Config(Component.Config):
        """Settings of every evaluator."""

        split: SplitName = "test"
        """The tasks to score on: test, train, or validation (training tasks set aside for tuning)."""

    def __init__(
        self, config: Config, family: TaskFamily, tasks: Sequence[int], data: EpisodeStore | None
    ) -> None:
        self.config = config
        self.family = family
        self.tasks = list(tasks)
        self.data = data
        """The episodes of those tasks, if the run has a dataset."""

    def check(self, policy: Policy) -> None:
        """Raise UserError, before any training, if this policy could not be evaluated."""

    def evaluate(self, policy: Policy, seed: int) -> Evaluation:
        """Score the policy, which is in eval mode with gradients off."""
        raise self.not_written("evaluate")
