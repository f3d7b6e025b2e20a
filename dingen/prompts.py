"""What a generative model is asked, and what it answers. Tasks, policies and models all speak of these."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from dingen.utils.text import printable

_SHOWN_CHARACTERS = 80


@dataclass(frozen=True)
class TextSpec:
    """The spec of a text task. It is empty, since a language model brings its own vocabulary and shapes."""


@dataclass(frozen=True)
class ImageSpec:
    """The spec of an image task: the shape [C, H, W] of an image, and the names of any classes."""

    observation_shape: tuple[int, ...]
    classes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Prompt:
    """One thing to ask."""

    text: str
    """The user's turn."""
    answer: str | None = None
    prefill: str = ""
    """The start of the reply, which is given and not generated."""
    earlier_turns: tuple[Mapping[str, str], ...] = ()
    """What comes before the user's turn, each with its `role` and `content`."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The whole row of its file, for reward functions."""
    origin: str = ""
    """Its file and line."""

    @property
    def identity(self) -> str:
        """What two prompts share if they ask the same."""
        return " ".join(" ".join([*(turn["content"] for turn in self.earlier_turns), self.text]).split())

    def __str__(self) -> str:
        shown = printable(self.text[:_SHOWN_CHARACTERS]) + "..." * (len(self.text) > _SHOWN_CHARACTERS)
        return f'the prompt "{shown}"' + (f" ({self.origin})" if self.origin else "")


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
            [column[at] for at in places] if len(column) else [] for column in columns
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


def plain_text(text: str) -> str:
    """Return a caption or a prompt with single spaces, and with accents in one form."""
    return unicodedata.normalize("NFC", " ".join(text.split()))
