"""Calling a reward, and naming it with the prompt if it fails."""

import traceback

import numpy as np
from torch import Tensor

from dingen.errors import UserError
from dingen.prompts import Responses
from dingen.tasks.prompted.reward import Reward, Scores

_ROUNDING = 1e-6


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
