"""Averaging a run's numbers between log steps."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from dingen.errors import TrainingError


class Meter:
    """Means since the last log step. Tensors are read late, so that a step never waits for its device."""

    def __init__(self, state: Mapping[str, list[float]] | None = None) -> None:
        self._sums = {name: list(pair) for name, pair in (state or {}).items()}
        self._pending: dict[str, list[tuple[int, Tensor | float]]] = defaultdict(list)

    def add(self, train_iter: int, name: str, value: Tensor | float) -> None:
        """Record one value."""
        self._pending[name].append((train_iter, value.detach() if isinstance(value, Tensor) else value))

    def state(self) -> dict[str, list[float]]:
        """Return each name's sum and count. Raises TrainingError if the loss has stopped being finite."""
        failures: list[tuple[int, bool, int, str, float]] = []
        for name, records in self._pending.items():
            values = [value for _, value in records]
            tensors = [value.reshape(()) for value in values if isinstance(value, Tensor)]
            numbers = (
                torch.stack(tensors).tolist() if len(tensors) == len(values) else list(map(float, values))
            )
            pair = self._sums.setdefault(name, [0.0, 0])
            for (train_iter, _), number in zip(records, numbers, strict=True):
                if name.rpartition("/")[2] == "loss" and not math.isfinite(number):
                    failures.append((train_iter, name == "loss", len(failures), name, number))
                pair[0] += number
                pair[1] += 1
        if failures:
            # Of several updates, the first to fail is the cause, and the sum of their losses only follows.
            train_iter, _, _, name, number = min(failures)
            raise TrainingError(
                f"The {name.replace('/', ' ')} became {number} at iteration {train_iter}. Lower "
                "policy.learn.learning_rate or set policy.learn.max_grad_norm."
            )
        self._pending.clear()
        return self._sums

    def take_means(self) -> dict[str, float | None]:
        """Return the means and start afresh. One that is not finite is None, since JSON has no NaN."""
        sums, self._sums = self.state(), {}
        return {
            name: total / count if math.isfinite(total) else None for name, (total, count) in sums.items()
        }
