"""The `episodes` evaluator: mean return and normalised score on a single task."""

import numpy as np
from pydantic import Field

from dingen.envs.rollout import Rollout
from dingen.registry import EVALUATOR_REGISTRY
from dingen.run.evaluation import Chart, Evaluation, Series
from dingen.tasks.control.meta import MetaEvaluator

_MOST_POINTS = 200


def normalised_score(score: float, worst: float, best: float) -> float:
    """Return where `score` lies between the two reference returns, from 0 to 100 as papers give it."""
    return 100 * (score - worst) / (best - worst)


@EVALUATOR_REGISTRY.register("episodes")
class EpisodesEvaluator(MetaEvaluator):
    """Mean return of fresh episodes, beside the data's, with the normalised score where there is one."""

    class Config(MetaEvaluator.Config):
        """Settings of `episodes`."""

        episodes_per_task: int = Field(10, ge=1)
        """Whole episodes played, each from its own start."""

    def summarise(self, rollouts: dict[int, list[Rollout]], first_returns: np.ndarray | None) -> Evaluation:
        """Pool the episodes of all tasks into one row."""
        by_task = {task: [r.episode.rewards.sum() for r in played] for task, played in rollouts.items()}
        returns = np.concatenate(list(by_task.values()))
        lengths = [len(r.episode.rewards) for played in rollouts.values() for r in played]
        evaluation = Evaluation(
            returns.mean(), {task: np.mean(task_returns) for task, task_returns in by_task.items()}
        )
        row: dict[str, float | int | str] = {
            "episodes": len(returns),
            "return": evaluation.score,
            "std": float(returns.std()),
            "length": float(np.mean(lengths)),
        }
        series = [_quantiles("policy", returns)]
        if self.data and self.data.has_rewards:
            logged = self.data.returns
            row["mean of the data"] = float(logged.mean())
            series.append(_quantiles("data", logged))
        if references := getattr(self.family.config, "reference_scores", None):
            evaluation.normalised_score = row["normalised"] = normalised_score(evaluation.score, *references)
        evaluation.table = [row]
        evaluation.charts = [Chart("Returns of single episodes", "percentile", "return", series)]
        return evaluation


def _quantiles(label: str, returns: np.ndarray) -> Series:
    percents = np.linspace(0, 100, min(max(len(returns), 2), _MOST_POINTS))
    return Series(label, percents.tolist(), np.percentile(returns, percents).tolist())
