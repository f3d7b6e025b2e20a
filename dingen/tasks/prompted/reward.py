"""The base class of rewards, and calling one so that a failure names it and the prompt."""

import traceback
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from dingen.config.base import Component
from dingen.errors import UserError
from dingen.prompts import Prompt, Responses

_ROUNDING = 1e-6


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
            f"The reward '{name}' raised {type(error).__name__}: {error} ({place.filename}, line "
            f"{place.lineno}) on {_culprit(reward, batch)}. Make it return a number for every response."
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
