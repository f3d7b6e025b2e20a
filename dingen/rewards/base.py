"""The base class of rewards, and rewards that are plain functions."""

import inspect
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dingen.config.base import Component
from dingen.data.images.store import Images
from dingen.data.prompts import Prompt
from dingen.envs.family import Medium
from dingen.errors import UserError, suggest
from dingen.registry import REWARD_REGISTRY

_ROUNDING = 1e-6


@dataclass(frozen=True)
class Responses:
    """N things that a model has generated, each with its prompt."""

    prompts: Sequence[Prompt]
    responses: Sequence[Any]
    """Text, without the prefill and the stop token. Or images, each a tensor [C, H, W] in [0, 1]."""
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


_ARGUMENTS: dict[str, Callable[[Responses], Any]] = {
    "responses": lambda batch: batch.responses,
    "completions": lambda batch: batch.responses,
    "prompts": lambda batch: [prompt.text for prompt in batch.prompts],
    "answers": lambda batch: [prompt.answer for prompt in batch.prompts],
    "lengths": lambda batch: batch.lengths,
    "images": lambda batch: batch.responses,
    "first": lambda batch: batch.responses,
    "second": lambda batch: batch.rivals,
}


def _as_argument(values: Sequence[Any]) -> list[Any] | Tensor:
    return torch.stack(list(values)).cpu() if isinstance(values[0], Tensor) else list(values)


class FunctionReward(Reward):
    """Calls a function with a list for each argument that it names: those above, or a column of the file.

    Images come as one tensor on the CPU.
    """

    function: ClassVar[Callable[..., Any]]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "type[FunctionReward]":
        """Return the class that stands for a function in the registry."""
        name = getattr(function, "__name__", type(function).__name__)
        members = {"function": staticmethod(function), "__doc__": function.__doc__ or "A user's function."}
        return type(name, (cls,), members | {"__module__": getattr(function, "__module__", __name__)})

    def __init__(self, config: Reward.Config) -> None:
        super().__init__(config)
        names = self._parameters()
        self.compares = "first" in names and "second" in names
        """Whether it is a pairwise judge."""
        self.medium = "images" if "images" in names else "text" if "lengths" in names else None

    def check(self, prompts: Sequence[Prompt], images: Images | None = None) -> None:
        """Refuse an argument that nothing can fill."""
        self._columns = {name for prompt in prompts for name in prompt.columns}
        for name, parameter in self._parameters().items():
            if name not in {*_ARGUMENTS, *self._columns} and parameter.default is parameter.empty:
                raise UserError(
                    f"The reward '{self.config.type}' takes '{name}', which is no column of the prompts. "
                    f"{suggest(name, {*_ARGUMENTS, *self._columns})}"
                )
        if "answers" in self._parameters():
            self.require_answers(prompts)

    def __call__(self, batch: Responses) -> Sequence[float] | Scores:
        """Call the function."""
        arguments = {
            name: _as_argument(_ARGUMENTS[name](batch))
            if name in _ARGUMENTS
            else [p.columns.get(name) for p in batch.prompts]
            for name in self._parameters()
            if name in _ARGUMENTS or name in self._columns
        }
        return type(self).function(**arguments)

    def _parameters(self) -> dict[str, inspect.Parameter]:
        found = inspect.signature(type(self).function).parameters
        return {
            name: own for name, own in found.items() if own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)
        }


def reward_section(name: str, given: Any) -> Any:
    """Let a reward's type default to its name, and register a function that stands for its settings."""
    if given is None or callable(given):
        given = {"type": given}
    if not isinstance(given, Mapping):
        return given
    if callable(given.get("type")):
        REWARD_REGISTRY.register(name)(given["type"])
        return {**given, "type": name}
    return {**given, "type": given.get("type") or name}


def checked_scores(
    name: str, reward: Reward, batch: Responses, bounds: tuple[float, float] = (-np.inf, np.inf)
) -> tuple[np.ndarray, np.ndarray]:
    """Return a reward's values and successes, or raise UserError that names it and the prompt."""
    try:
        answer = reward(batch)
    except UserError:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"The reward '{name}' raised {type(error).__name__}: {error} ({place.filename}, "
            f"line {place.lineno}) "
            f"on {_culprit(reward, batch)}. Make it return a number for every response."
        ) from error
    try:
        answer = answer.tolist() if isinstance(answer, Tensor) else answer
        values = np.asarray(answer.rewards if isinstance(answer, Scores) else answer, dtype=np.float64)
        least = reward.config.success_from - _ROUNDING
        successes = np.asarray(answer.successes, bool) if isinstance(answer, Scores) else values >= least
    except (TypeError, ValueError):
        values = successes = np.zeros(())
    if (count := len(batch.prompts),) != values.shape or values.shape != successes.shape:
        found = f"{len(values)} values" if values.ndim == 1 and len(values) != count else f"{answer!r:.80}"
        raise UserError(
            f"The reward '{name}' returned {found} for {count} responses, the first to {batch.prompts[0]}. "
            "Return a list with one number for each."
        )
    if not (is_finite := np.isfinite(values) & (values == values.clip(*bounds))).all():
        index = int(is_finite.argmin())
        wanted = f"number from {bounds[0]} to {bounds[1]}" if np.isfinite(bounds).all() else "finite number"
        raise UserError(
            f"The reward '{name}' gave {values[index]} for {batch.describe(index)}. Return a {wanted} for "
            "each, and not None."
        )
    return values, successes


def _culprit(reward: Reward, batch: Responses) -> str:
    for index in range(len(batch.prompts)):
        try:
            reward(batch.select([index]))
        except Exception:
            return batch.describe(index)
    return f"a batch that began with {batch.prompts[0]}"
