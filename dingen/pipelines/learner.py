"""The learner: the one owner of optimisers, schedules, clipping, accumulation and averaging."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from dingen.data.windows import Batch
from dingen.errors import UserError
from dingen.pipelines.adamw import AdamW
from dingen.policies.base import Policy
from dingen.policies.updates import LearnConfig, Loss, Stage, Update


def rate_factor(config: LearnConfig, done: int, length: int) -> float:
    """Return the share of the learning rate to use after `done` of a stage's `length` iterations."""
    if done < config.warmup_iter:
        return (done + 1) / config.warmup_iter
    progress = (done - config.warmup_iter) / (length - config.warmup_iter)
    if config.schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1 - progress if config.schedule == "linear" else 1.0


class Learner:
    """Runs the updates of one stage."""

    def __init__(self, policy: Policy, stage: Stage, length: int) -> None:
        self._policy = policy
        self._config = config = policy.config.learn
        self._updates = stage.updates
        self._length = length
        self._optimisers = {
            update.name: AdamW(update.parameters, config.weight_decay) for update in stage.updates
        }
        self._targets: dict[str, list[tuple[list[Tensor], list[Tensor], float]]] = {
            update.name: [([*t.copy.parameters()], [*t.source.parameters()], t.rate) for t in update.targets]
            for update in stage.updates
        }
        trained = {id(parameter) for update in stage.updates for parameter in update.parameters}
        self._trained = {name: value for name, value in policy.named_parameters() if id(value) in trained}
        self._averages = {
            name: value.detach().clone() for name, value in self._trained.items() if config.ema_decay
        }

    def step(self, batch: Batch, done: int) -> dict[str, Tensor | float]:
        """Run the updates due after `done` iterations of the stage, and return what to log."""
        if not self._policy.training:
            self._policy.train()
        factor = rate_factor(self._config, done, self._length)
        several = len(self._updates) > 1
        metrics: dict[str, Tensor | float] = {"loss": 0.0}
        for update in self._updates:
            if (done + 1) % update.every == 0:
                own = self._run(update, batch, (update.learning_rate or self._config.learning_rate) * factor)
                metrics["loss"] += own["loss"]
                metrics |= {
                    f"{update.name}/{name}" if several else name: value for name, value in own.items()
                }
        if self._config.ema_decay:
            _move(list(self._averages.values()), list(self._trained.values()), 1 - self._config.ema_decay)
        return metrics | {"learning_rate": self._config.learning_rate * factor}

    def _run(self, update: Update, batch: Batch, rate: float) -> dict[str, Tensor]:
        for parameter in update.parameters:
            parameter.grad = None
        pieces = list(self._pieces(batch))
        metrics = self._whole(update, batch) if len(pieces) == 1 else self._accumulated(update, pieces)
        if self._config.max_grad_norm is not None:
            metrics["grad_norm"] = torch.nn.utils.clip_grad_norm_(
                update.parameters, self._config.max_grad_norm, foreach=True
            )
        self._optimisers[update.name].step(rate)
        for followers, leaders, target_rate in self._targets[update.name]:
            _move(followers, leaders, target_rate)
        return metrics

    def _whole(self, update: Update, batch: Batch) -> dict[str, Tensor]:
        loss = self._loss(update, batch)
        mean = loss.total / _divisor(loss.count)
        mean.backward(inputs=list(update.parameters))
        return {name: value.detach() for name, value in {"loss": mean, **loss.metrics}.items()}

    def _accumulated(self, update: Update, pieces: list[Batch]) -> dict[str, Tensor]:
        count: Tensor | int = 0
        sums: dict[str, Tensor] = {}
        for piece in pieces:
            loss = self._loss(update, piece)
            loss.total.backward(inputs=list(update.parameters))
            count = count + loss.count
            totals = {"loss": loss.total} | {name: mean * loss.count for name, mean in loss.metrics.items()}
            sums = {name: sums.get(name, 0.0) + total.detach() for name, total in totals.items()}
        divisor = _divisor(count)
        torch._foreach_div_([p.grad for p in update.parameters if p.grad is not None], divisor)
        return {name: total / divisor for name, total in sums.items()}

    def _loss(self, update: Update, batch: Batch) -> Loss:
        loss = update.loss(batch)
        if not isinstance(loss, Loss):
            raise UserError(
                f"The loss '{update.name}' of the policy '{self._policy.config.type}' returned a "
                f"{type(loss).__name__}. Return dingen.Loss.mean(terms)."
            )
        return loss

    def _pieces(self, batch: Batch) -> Iterator[Batch]:
        size = len(next(iter(batch.values())))
        step = self._config.micro_batch_size or size
        for start in range(0, size, step):
            yield batch if step >= size else {key: rows[start : start + step] for key, rows in batch.items()}

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Give the policy its averaged weights for a while, if it keeps any."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def finish(self) -> None:
        """End the stage, leaving the policy with its averaged weights."""
        self._swap()
        self._averages = {}

    @torch.no_grad()
    def _swap(self) -> None:
        for name, average in self._averages.items():
            self._averages[name] = self._trained[name].clone()
            self._trained[name].copy_(average)

    def state_dict(self) -> dict[str, Tensor]:
        """Return all that a checkpoint needs beside the weights that act, which are the averaged ones."""
        state: dict[str, Tensor] = {f"unaveraged/{name}": self._trained[name] for name in self._averages}
        for name, optimiser in self._optimisers.items():
            state |= {f"optimiser/{name}/{key}": value for key, value in optimiser.state_dict().items()}
        return state

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Undo `state_dict`, in a learner built on the checkpoint's acting weights."""
        for name in self._averages:
            self._trained[name].copy_(state[f"unaveraged/{name}"])
        for name, optimiser in self._optimisers.items():
            optimiser.load_state_dict({key.removeprefix(f"optimiser/{name}/"): state[key] for key in state})


def _divisor(count: Tensor | int) -> Tensor | int:
    """A batch that is all padding gives no gradient, not 0/0."""
    return count.clamp(min=1).float() if isinstance(count, Tensor) else max(count, 1)


@torch.no_grad()
def _move(followers: list[Tensor], leaders: list[Tensor], rate: float) -> None:
    torch._foreach_lerp_(followers, leaders, rate)
