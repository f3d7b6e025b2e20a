"""The `prompts` env: no simulator, but prompts to answer and rewards that judge the answers."""

import traceback
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from dingen.config.base import Part, config_error
from dingen.data.dataset import Dataset
from dingen.data.prompts import Prompt, PromptDataset, set_aside
from dingen.envs.family import Split, SplitName, TaskFamily
from dingen.envs.spec import Spec
from dingen.errors import UserError, suggest
from dingen.registry import ENV_REGISTRY, REWARD_REGISTRY
from dingen.rewards.base import Responses, Reward, Scores

_SUCCESS_FROM = 1 - 1e-6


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
            return {name: _section(name, given) for name, given in rewards.items()}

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

    def read(self, dataset: Dataset, split: SplitName) -> None:
        """Take the prompts to train on and to score, and let the rewards check them."""
        if not isinstance(dataset, PromptDataset):
            raise UserError(
                f"dataset.type is '{dataset.config.type}', which holds no prompts. Set it to prompts."
            )
        train, test = dataset.prompts()
        for reward in self.rewards.values():
            reward.check([*train, *test])
        if split == "validation":
            train, test = set_aside(train, None, "validation")
        self.training_prompts, self.scored_prompts = train, train[: len(test)] if split == "train" else test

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
        scores = {name: _checked(name, reward, batch) for name, reward in self.rewards.items()}
        total = np.sum([self.rewards[name].config.weight * own for name, (own, _) in scores.items()], axis=0)
        deciding = self.config.success or next(iter(scores))
        return Judgement(total, scores[deciding][1], {name: own for name, (own, _) in scores.items()})


def _section(name: str, given: Any) -> Any:
    """Let a reward's type default to its name, and register a function that stands for its settings."""
    if given is None or callable(given):
        given = {"type": given}
    if not isinstance(given, Mapping):
        return given
    if callable(given.get("type")):
        REWARD_REGISTRY.register(name)(given["type"])
        return {**given, "type": name}
    return {**given, "type": given.get("type") or name}


def _checked(name: str, reward: Reward, batch: Responses) -> tuple[np.ndarray, np.ndarray]:
    try:
        answer = reward(batch)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"The reward '{name}' raised {type(error).__name__}: {error} ({place.filename}, "
            f"line {place.lineno}) "
            f"on {_culprit(reward, batch)}. Make it return a number for every response."
        ) from error
    try:
        values = np.asarray(answer.rewards if isinstance(answer, Scores) else answer, dtype=np.float64)
        successes = (
            np.asarray(answer.successes, bool) if isinstance(answer, Scores) else values >= _SUCCESS_FROM
        )
    except (TypeError, ValueError):
        values = successes = np.zeros(())
    if (count := len(batch.prompts),) != values.shape or values.shape != successes.shape:
        found = f"{len(values)} values" if values.ndim == 1 and len(values) != count else f"{answer!r:.80}"
        raise UserError(
            f"The reward '{name}' returned {found} for {count} responses, the first to {batch.prompts[0]}. "
            "Return a list with one number for each."
        )
    if not (is_finite := np.isfinite(values)).all():
        index = int(is_finite.argmin())
        raise UserError(
            f"The reward '{name}' gave {values[index]} for the response {batch.responses[index]!r:.80} to "
            f"{batch.prompts[index]}. Return a finite number for each, and not None."
        )
    return values, successes


def _culprit(reward: Reward, batch: Responses) -> str:
    for index, prompt in enumerate(batch.prompts):
        try:
            reward(batch.only(index))
        except Exception:
            return f"the response {batch.responses[index]!r:.80} to {prompt}"
    return f"a batch that began with {batch.prompts[0]}"
