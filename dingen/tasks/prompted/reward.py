"""The base class of rewards, and what they are given."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from dingen.config.base import Component
from dingen.tasks.images.store import Images
from dingen.tasks.prompted.dataset import Prompt
from dingen.envs.family import Medium
from dingen.errors import UserError


class Decoded(str):
    """A language model's response with its special tokens, which also knows two other readings of itself."""

    untagged: str
    """The response without its special tokens."""
    closing_tag: str
    """The stop token that ended it, if that is a tag which was added to the vocabulary."""

    @classmethod
    def of(cls, text: str, untagged: str, closing_tag: str) -> Self:
        """Return the text with those readings."""
        decoded = cls(text)
        decoded.untagged, decoded.closing_tag = untagged, closing_tag
        return decoded


@dataclass(frozen=True)
class Responses:
    """N things that a model has generated, each with its prompt."""

    prompts: Sequence[Prompt]
    responses: Sequence[Any]
    """Text, with any special tokens but without the prefill and the stop token. Or images, each a tensor
    [C, H, W] in [0, 1]."""
    lengths: Sequence[int] = ()
    """For text, the tokens generated, with the stop token."""
    group_size: int = 1
    """Each run of this many responses is to one prompt."""
    rivals: Sequence[Any] = ()
    """For a pairwise judge, the response that each is compared with."""

    @property
    def images(self) -> Tensor:
        """The images as [N, C, H, W]."""
        return torch.stack(list(self.responses))

    def select(self, places: Iterable[int]) -> "Responses":
        """Return some of them, each as a group of its own."""
        places, columns = list(places), (self.prompts, self.responses, self.lengths, self.rivals)
        prompts, responses, lengths, rivals = (
            [own[at] for at in places] if len(own) else [] for own in columns
        )
        return Responses(prompts, responses, lengths, 1, rivals)  # type: ignore[arg-type]

    def versus(self, first: Iterable[int], second: Iterable[int]) -> "Responses":
        """Return the `first`, with the `second` as their rivals."""
        return replace(self.select(first), rivals=self.select(second).responses)

    def describe(self, index: int) -> str:
        """Name one of them in a message."""
        response, prompt = self.responses[index], self.prompts[index]
        return (
            f"the response {response!r:.80} to {prompt}"
            if isinstance(response, str)
            else f"an image for {prompt}"
        )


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

    medium: Medium | None = None
    """What it can judge, if not anything."""
    is_relative: ClassVar[bool] = False
    """Whether a value only says how a response compares with the rest of its group."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def check(self, prompts: Sequence[Prompt], images: Images | None = None) -> None:
        """Raise UserError, before any training, if a prompt lacks what this reward needs.

        `images` are the real ones for training, if there are any.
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
