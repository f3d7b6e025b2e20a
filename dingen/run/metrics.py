"""Averaging a run's numbers between log steps, and writing them to metrics.jsonl and TensorBoard."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from tensorboardX import SummaryWriter
from torch import Tensor

from dingen.errors import TrainingError
from dingen.run.folder import RunFolder
from dingen.utils.files import write_text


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
        for name, records in self._pending.items():
            values = [value for _, value in records]
            tensors = [value.reshape(()) for value in values if isinstance(value, Tensor)]
            numbers = (
                torch.stack(tensors).tolist() if len(tensors) == len(values) else list(map(float, values))
            )
            pair = self._sums.setdefault(name, [0.0, 0])
            for (train_iter, _), number in zip(records, numbers, strict=True):
                if name == "loss" and not math.isfinite(number):
                    raise TrainingError(
                        f"The loss became {number} at iteration {train_iter}. Lower "
                        "policy.learn.learning_rate or set policy.learn.max_grad_norm."
                    )
                pair[0] += number
                pair[1] += 1
        self._pending.clear()
        return self._sums

    def take_means(self) -> dict[str, float | None]:
        """Return the means and start afresh. One that is not finite is None, since JSON has no NaN."""
        sums, self._sums = self.state(), {}
        return {
            name: total / count if math.isfinite(total) else None for name, (total, count) in sums.items()
        }


class MetricsLog:
    """Appends lines to a run's logs, after dropping those past the iteration that it resumes from."""

    def __init__(self, folder: RunFolder, train_iter: int) -> None:
        kept = [line for line in folder.read_metrics() if line["train_iter"] <= train_iter]
        write_text(folder.metrics, "".join(json.dumps(line) + "\n" for line in kept))
        self._path = folder.metrics
        self._board = SummaryWriter(str(folder.tensorboard), purge_step=train_iter + 1, flush_secs=10)

    def write(self, line: Mapping[str, Any]) -> None:
        """Write one log step."""
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        for name, value in line.items():
            if name != "train_iter" and isinstance(value, int | float):
                self._board.add_scalar(name, value, line["train_iter"])

    def close(self) -> None:
        """Flush TensorBoard's events."""
        self._board.close()
