"""The `prompts` env: no simulator, but prompts to answer and rewards that judge the answers."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from dingen.config.base import ComponentConfig, Part, config_error
from dingen.utils.cache import digest_of
from dingen.tasks.episodes.dataset import Dataset
from dingen.tasks.images.store import Images
from dingen.tasks.prompted.dataset import Prompt, PromptDataset, set_aside
from dingen.envs.family import Medium, Split, SplitName, TaskFamily
from dingen.envs.spec import Spec
from dingen.errors import UserError, suggest
from dingen.registry import ENV_REGISTRY, REWARD_REGISTRY
from dingen.tasks.prompted.reward import Responses, Reward
from dingen.tasks.prompted.checking import checked_scores
from dingen.tasks.prompted.functions import FunctionReward, reward_section


class Judgement(NamedTuple):
    """Each of N responses' weighted sum of rewards, its success, and each reward's own values."""

    rewards: np.ndarray
    successes: np.ndarray
    parts: dict[str, np.ndarray]


@ENV_REGISTRY.register("prompts")
class PromptTask(TaskFamily):
    """Answering the dataset's prompts, for a weighted sum of rewards."""

    class Config(TaskFamily.Config):
        """Settings of `prompts`."""

        rewards: dict[str, Annotated[Any, Part(REWARD_REGISTRY, None)]] = Field(
            default_factory=lambda: {"numeric_answer": dict[str, Any]()}, min_length=1
        )
        """Each reward's name (`dingen -q reward`) with its settings, or with a function of your own."""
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
            # Stored configs spell these keys out, so their defaults pass.
            for key, field in TaskFamily.Config.model_fields.items():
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
    tasks = ((),)
    test_tasks = (0,)
    tests_on_training_tasks = True
    medium: ClassVar[Medium] = "text"
    default_evaluator = "answers"
    default_dataset = "prompts"
    training_prompts: list[Prompt]
    scored_prompts: list[Prompt]

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        # A policy's shapes come from its model, so this only fills their place.
        self.spec = Spec((1,), (0.0,), (1.0,), 1)
        self.rewards: dict[str, Reward] = {
            name: REWARD_REGISTRY.build(own) for name, own in config.rewards.items()
        }

    def read(self, dataset: Dataset, split: SplitName, trained_for: Spec | None = None) -> None:
        """Take the prompts to train on and to score, and let the rewards check them."""
        if not isinstance(dataset, PromptDataset):
            raise UserError(
                f"dataset.type is '{dataset.config.type}', which holds no prompts. Set it to prompts."
            )
        train, test = dataset.prompts()
        self.check_rewards([*train, *test])
        if split == "validation":
            train, test = set_aside(train, None, "validation")
        self.training_prompts, self.scored_prompts = train, train[: len(test)] if split == "train" else test

    def check_rewards(self, prompts: list[Prompt], images: Images | None = None) -> None:
        """Refuse a reward that cannot judge the responses to these prompts."""
        for name, reward in self.rewards.items():
            if reward.medium not in (None, self.medium):
                raise UserError(
                    f"The reward '{name}' judges {reward.medium}, and not {self.medium}. Remove it."
                )
            if isinstance(reward, FunctionReward) and reward.compares:
                raise UserError(f"The reward '{name}' compares pairs. Give it as win_rate=dict(judge=...).")
            reward.check(prompts, images)

    def fingerprint(self) -> str:
        """Return text that changes when the training data does."""
        return digest_of([(own.identity, own.answer, own.prefill) for own in self.training_prompts])

    def split(self, name: SplitName) -> Split:
        """There is one task. It is the prompts that are split."""
        return Split((0,), (0,))

    def scored_on(self, split: SplitName) -> str:
        """Say what a score is measured on."""
        return {"test": "held-out prompts", "validation": "validation prompts", "train": "seen prompts"}[
            split
        ]

    def judge(self, batch: Responses) -> Judgement:
        """Call every reward once."""
        scores = {name: checked_scores(name, reward, batch) for name, reward in self.rewards.items()}
        total = np.sum([self.rewards[name].config.weight * own for name, (own, _) in scores.items()], axis=0)
        deciding = self.config.success or next(iter(scores))
        return Judgement(total, scores[deciding][1], {name: own for name, (own, _) in scores.items()})
