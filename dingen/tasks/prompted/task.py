"""The base class of tasks that have prompts to answer, and rewards that judge the answers."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from dingen.config.base import ComponentConfig, Part, config_error
from dingen.errors import UserError, suggest
from dingen.prompts import Prompt, Responses
from dingen.registry import REWARD_REGISTRY
from dingen.tasks.base import RunRequest, SplitSettings, Task
from dingen.tasks.evaluator import Evaluator
from dingen.tasks.prompted.functions import FunctionReward, reward_section
from dingen.tasks.prompted.reward import Reward, checked_scores
from dingen.utils.cache import digest_of


class Judgement(NamedTuple):
    """Each of N responses' weighted sum of rewards, its success, and each reward's own values."""

    rewards: np.ndarray
    successes: np.ndarray
    parts: dict[str, np.ndarray]


class PromptTask(Task):
    """Answering the dataset's prompts, for a weighted sum of rewards."""

    class Config(SplitSettings):
        """Settings of every task with prompts."""

        rewards: dict[str, Annotated[Any, Part(REWARD_REGISTRY, None)]] = Field(default_factory=dict)
        """Each reward's name (`dingen -q reward`) with its settings, or with a function of your own. If there
        are any, their sum is the score."""
        success: str | None = None
        """The reward that decides whether a response is right, for accuracy and MAPO. By default the
        first."""

        @field_validator("rewards", mode="before")
        @classmethod
        def _by_name(cls, rewards: Any) -> Any:
            if not isinstance(rewards, Mapping):
                return rewards
            return {name: reward_section(name, given) for name, given in rewards.items()}

        @model_validator(mode="after")
        def _splits_no_tasks(self) -> Self:
            # Release 1 had these keys here too, and its configs spell them out, so their defaults pass.
            for key, field in SplitSettings.model_fields.items():
                if key not in ComponentConfig.model_fields and getattr(self, key) != field.default:
                    raise config_error(
                        key,
                        f"is for a family of tasks, and '{self.type}' has only one. Remove it. The dataset's "
                        "settings choose what is held out, and evaluator.split what is scored.",
                    )
            return self

        @model_validator(mode="after")
        def _success_is_a_reward(self) -> Self:
            if self.success not in (None, *self.rewards):
                raise config_error(
                    "success", f"is none of env.rewards. {suggest(str(self.success), self.rewards)}"
                )
            return self

    config: Config
    scored_unit = "prompts"
    training_prompts: list[Prompt]
    scored_prompts: list[Prompt]

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.rewards: dict[str, Reward] = {
            name: REWARD_REGISTRY.build(section) for name, section in config.rewards.items()
        }

    def build_evaluator(self, request: RunRequest, policy: Any) -> Evaluator:
        """First let the policy refuse a prompt that it cannot take."""
        policy.check([*self.training_prompts, *self.scored_prompts])
        return super().build_evaluator(request, policy)

    def check_rewards(self, prompts: list[Prompt], images: Any = None) -> None:
        """Refuse a reward that cannot judge the responses to these prompts."""
        for name, reward in self.rewards.items():
            if reward.medium not in (None, self.medium):
                raise UserError(
                    f"The reward '{name}' judges {reward.medium}, and not {self.medium}. Remove it."
                )
            if isinstance(reward, FunctionReward) and reward.compares:
                raise UserError(f"The reward '{name}' compares pairs. Give it as win_rate=dict(judge=...).")
            reward.check(prompts, images)

    def training_fingerprint(self) -> str:
        """Return text that changes when the training data does."""
        return digest_of(
            [(prompt.identity, prompt.answer, prompt.prefill) for prompt in self.training_prompts]
        )

    def judge(self, batch: Responses) -> Judgement:
        """Call every reward once."""
        scores = {name: checked_scores(name, reward, batch) for name, reward in self.rewards.items()}
        total = np.sum(
            [self.rewards[name].config.weight * values for name, (values, _) in scores.items()], axis=0
        )
        deciding = self.config.success or next(iter(scores))
        return Judgement(total, scores[deciding][1], {name: values for name, (values, _) in scores.items()})
