"""The `pusht` evaluator: the protocol by which Push-T's scores are published."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import Field

from dingen import EVALUATOR_REGISTRY, Chart, Evaluation, Policy, Series, UserError
from dingen.envs.rollout import Rollout
from dingen.tasks.control.meta import MetaEvaluator
from dizoo.pusht.family import PushT

_DEMONSTRATIONS = 206
_SEEN_STARTS = (
    f"The published demonstrations began from the seeds 0 to {_DEMONSTRATIONS - 1}, so these starts are not "
    "fresh. Set evaluator.first_seed=200000."
)


@EVALUATOR_REGISTRY.register("pusht")
class PushTProtocol(MetaEvaluator):
    """An episode's best coverage, where 95% counts as 1, as a mean over fixed starts."""

    class Config(MetaEvaluator.Config):
        """Settings of `pusht`."""

        episodes_per_task: int = Field(50, ge=1)
        """Whole episodes played, each from its own start."""
        first_seed: int = Field(100_000, ge=0)
        """The seed of the first start. The others follow it. Tune on other starts, such as 200000's, which
        a sweep takes by itself."""

    config: Config

    @classmethod
    def settings_of_trials(cls, config: Config) -> dict[str, Any]:
        """Move the starts past the test's."""
        return {"first_seed": config.first_seed + max(config.episodes_per_task, 100_000)}

    def check(self, policy: Policy) -> None:
        """Refuse any other env."""
        if not isinstance(self.family, PushT):
            raise UserError("The evaluator 'pusht' scores only the env 'pusht'. Leave evaluator.type out.")
        super().check(policy)

    def _seeds_of_starts(self, seeds: Sequence[int]) -> Sequence[int]:
        return range(self.config.first_seed, self.config.first_seed + len(seeds))

    def summarise(self, rollouts: dict[int, list[Rollout]], first_returns: np.ndarray | None) -> Evaluation:
        """Score each episode by its best step."""
        played = rollouts[0]
        scores = sorted(float(each.readings.max()) for each in played if each.readings is not None)
        score, success = float(np.mean(scores)), float(np.mean([bool(each.succeeded) for each in played]))
        length = float(np.mean([len(each.episode.actions) for each in played]))
        row = {"episodes": len(played), "coverage": score, "success": success, "length": length}
        series = Series("policy", np.linspace(0, 100, len(scores)).tolist(), scores)
        chart = Chart("Best coverage of single episodes", "percentile", "coverage, of 95%", [series])
        warnings = [_SEEN_STARTS] if self.config.first_seed < _DEMONSTRATIONS else []
        return Evaluation(score, {0: score}, [row], [chart], measures={"success": success}, warnings=warnings)
