"""The base class of evaluators."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

from dingen.cluster.world import ALONE, World
from dingen.config.base import Component
from dingen.data.store import EpisodeStore
from dingen.errors import UserError
from dingen.run.evaluation import Evaluation
from dingen.tasks.base import SplitName


class Evaluator(Component):
    """Scores a policy on some tasks of a family, and leaves the policy as it was."""

    kind = "evaluator"

    class Config(Component.Config):
        """Settings of every evaluator."""

        split: SplitName = "test"
        """The tasks to score on: test, train, or validation (training tasks set aside for tuning)."""
        context: Literal["dataset", "expert", "medium", "random", "own"] = "dataset"
        """What shows the policy its task: the dataset's demonstrations, episodes of that quality, or its
        own first episode, which is played with no demonstration and is not scored."""

    needs_episodes: ClassVar[bool] = False
    """Whether it needs the scored tasks' episodes even for a policy that is shown none."""
    scores_logs: ClassVar[bool] = False
    """Whether it scores the dataset's episodes, and plays none."""
    shows_demonstrations: ClassVar[bool] = True
    """Whether a policy that takes demonstrations is given some."""
    medium: ClassVar[str] = "episodes"
    """The `medium` of the tasks that it scores."""
    world: World = ALONE
    """Every rank calls `evaluate`, and rank 0's answer counts. `world.share_out` divides the work."""

    def __init__(self, config: Config, family: Any, tasks: Sequence[int], data: EpisodeStore | None) -> None:
        self.config = config
        self.family = family
        self.tasks = list(tasks)
        self.data = data
        """The episodes of those tasks that `context` asks for, if the run has any."""

    def check(self, policy: Any) -> None:
        """Raise UserError, before any training, if this policy could not be evaluated."""

    @classmethod
    def settings_of_trials(cls, config: Any) -> dict[str, Any]:
        """Return the settings that keep a sweep's trials from the test's episodes, if no other seed would."""
        return {}

    def require_episodes(self, fix: str) -> None:
        """Raise UserError, ending in `fix`, unless `data` has episodes of every scored task."""
        if absent := sorted(set(self.tasks) - set(self.data.tasks if self.data else ())):
            origin = "The dataset" if self.data is None else self.data.provenance.origin
            raise UserError(
                f"{origin} has no episodes of the tasks {absent}, which are to be scored and need a "
                f"demonstration. {fix}"
            )

    def evaluate(self, policy: Any, seed: int) -> Evaluation:
        """Score the policy, which is in eval mode with gradients off."""
        raise self.not_written("evaluate")

    @property
    def makes_clips(self) -> bool:
        """Whether `clips` is to be called, which is on rank 0 alone and after the final evaluation."""
        return False

    def clips(self) -> Iterator[tuple[int, bytes]]:
        """Yield each task with a GIF of its last evaluation. Raise UserError if they cannot be drawn."""
        raise self.not_written("clips")
