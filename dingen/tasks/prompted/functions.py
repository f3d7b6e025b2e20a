"""Rewards that are plain functions."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from dingen.errors import UserError, suggest
from dingen.prompts import Prompt, Responses
from dingen.registry import REWARD_REGISTRY
from dingen.tasks.prompted.reward import Reward, Scores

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
        self._parameters = names = {
            name: parameter.default is parameter.empty
            for name, parameter in inspect.signature(type(self).function).parameters.items()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }
        """Whether each must be given."""
        self.compares = "first" in names and "second" in names
        """Whether it is a pairwise judge."""
        self.medium = "images" if "images" in names else "text" if "lengths" in names else None

    def check(self, prompts: Sequence[Prompt], images: Any = None) -> None:
        """Refuse an argument that nothing can fill."""
        self._columns = {name for prompt in prompts for name in prompt.columns}
        for name, is_required in self._parameters.items():
            if name not in {*_ARGUMENTS, *self._columns} and is_required:
                raise UserError(
                    f"The reward '{self.config.type}' takes '{name}', which is no column of the prompts. "
                    f"{suggest(name, {*_ARGUMENTS, *self._columns})}"
                )
        if "answers" in self._parameters:
            self.require_answers(prompts)

    def __call__(self, batch: Responses) -> Sequence[float] | Scores:
        """Call the function."""
        arguments = {
            name: _as_argument(_ARGUMENTS[name](batch))
            if name in _ARGUMENTS
            else [p.columns.get(name) for p in batch.prompts]
            for name in self._parameters
            if name in _ARGUMENTS or name in self._columns
        }
        return type(self).function(**arguments)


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
