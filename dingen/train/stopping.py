"""The `stop_at_score` hook."""

from dingen.registry import HOOK_REGISTRY
from dingen.run.evaluation import Evaluation
from dingen.train.loop import Hook, Training
from dingen.utils.figures import figure


@HOOK_REGISTRY.register("stop_at_score")
class StopAtScore(Hook):
    """Ends the run at the first evaluation that reaches a score, which then flatters the policy a little."""

    class Config(Hook.Config):
        """Settings of `stop_at_score`."""

        score: float
        """The score that is enough."""

    config: Config

    def on_evaluation(self, training: Training, evaluation: Evaluation) -> None:
        """The score before training does not count, so that a run always trains."""
        if training.train_iter and not training.finished and evaluation.score >= self.config.score:
            training.stop(f"The score reached {figure(self.config.score)}.")
