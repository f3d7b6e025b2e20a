"""The base class of rewards, and what they are given."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from dingen.config.base import Component
from dingen.errors import UserError
from dingen.prompts import Prompt, Responses


class Scores(NamedTuple):
    """N rewards, with which of them count as a success. Plain numbers go by `success_from`."""

    rewards: Sequence[float]
    successes: Sequence[bool]


class Reward(Component):
    """Scores a batch of responses."""

    kind = "reward"

    class Config(Component.Config):
        """Settings of every reward."""

        weight: float = 1.0
        """What it is multiplied by in the sum of the rewards."""
        success_from: float = 1.0
        """The least value that counts as a success, for accuracy and MAPO, unless it says so itself."""

    medium: str | None = None
    """"text" or "images", unless it can judge both."""
    is_relative: ClassVar[bool] = False
    """Whether a value only says how a response compares with the rest of its group."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def check(self, prompts: Sequence[Prompt], images: Any = None) -> None:
        """Raise UserError, before any training, if a prompt lacks what this reward needs.

        `images` are the real `Images` for training, if there are any.
        """

    def __call__(self, batch: Responses) -> Sequence[float] | Scores:
        """Return a number for each response."""
        raise self.not_written("__call__")

    def require_answers(self, prompts: Sequence[Prompt]) -> None:
        """Raise UserError unless every prompt has an answer."""
        if prompt := next((prompt for prompt in prompts if prompt.answer is None), None):
            raise UserError(
                f"The reward '{self.config.type}' needs answers, and {prompt} has none. Add it, or name the "
                "column of answers in dataset.columns.answer."
            )
