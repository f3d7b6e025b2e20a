"""The base class of rewards, and rewards that are plain functions."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from dingen.config.base import Component
from dingen.data.prompts import Prompt
from dingen.errors import UserError, suggest


@dataclass(frozen=True)
class Responses:
    """N things that a model has generated, each with its prompt."""

    prompts: Sequence[Prompt]
    responses: Sequence[Any]
    """Text, without the prefill and the stop token."""
    lengths: Sequence[int]
    """Tokens generated, with the stop token."""

    def only(self, index: int) -> Self:
        """Return one of them."""
        return replace(self, **{name: [own[index]] for name, own in vars(self).items()})


class Scores(NamedTuple):
    """N rewards, with which of them count as a success. Plain numbers succeed from 1 up."""

    rewards: Sequence[float]
    successes: Sequence[bool]


class Reward(Component):
    """Scores a batch of responses."""

    kind = "reward"

    class Config(Component.Config):
        """Settings of every reward."""

        weight: float = 1.0
        """What it is multiplied by in the sum of the rewards."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Raise UserError, before any training, if a prompt lacks what this reward needs."""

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
}


class FunctionReward(Reward):
    """Calls a function with a list for each argument that it names: those above, or a column of the file."""

    function: ClassVar[Callable[..., Any]]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "type[FunctionReward]":
        """Return the class that stands for a function in the registry."""
        name = getattr(function, "__name__", type(function).__name__)
        members = {"function": staticmethod(function), "__doc__": function.__doc__ or "A user's function."}
        return type(name, (cls,), members | {"__module__": getattr(function, "__module__", __name__)})

    def check(self, prompts: Sequence[Prompt]) -> None:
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
            name: list(_ARGUMENTS[name](batch))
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
