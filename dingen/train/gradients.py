"""The gradient of one update's mean loss over the global batch, however that is divided."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from dingen.data.windows import Batch
from dingen.errors import reason_of
from dingen.policies.algorithm import Algorithm
from dingen.policies.updates import Loss, Update
from dingen.train.execution import Execution
from dingen.train.quick_loss import QuickLoss
from dingen.train.sharding import Shards, local_part
from dingen.train.shared_noise import SharedNoise
from dingen.utils.seeds import derive_seed
from dingen.utils.system.devices import generator_of, seed_torch


class Gradients:
    """Fills the `grad` of an update's parameters, and returns its metrics. All ranks get the same."""

    def __init__(self, policy: Algorithm, update: Update, execution: Execution) -> None:
        self._policy, self._execution = policy, execution
        self._loss = QuickLoss(policy, update, execution)
        self._parameters = list(update.parameters)
        self._whole_batch = update.whole_batch
        self._is_alone = execution.world.size == 1
        self.noise: SharedNoise | None = None
        # The draws of compiled code cannot be watched, and a graph cannot set a generator.
        if not (update.whole_batch or execution.compile or execution.graph_updates):
            self.noise = SharedNoise(self._loss, policy, policy.device)

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        """Take the global batch, of which this rank computes its share."""
        parts = self._parts(batch)
        if not self._loss.shortcuts:
            return self._fill(batch, parts)
        if parts:
            self._loss.prove(batch, parts[0])
        try:
            return self._fill(batch, parts)
        except Exception as error:
            # A batch of a new shape is compiled afresh, which may fail at any step.
            if not self._loss.shortcuts:
                raise
            cause = reason_of(error)
        with self._loss.retried(cause):
            return self._fill(batch, parts)

    def _parts(self, batch: Batch) -> list[slice]:
        """Return the rows of each of this rank's micro-batches."""
        size, world = len(next(iter(batch.values()))), self._execution.world
        share, step = world.share(size), self._policy.config.learn.micro_batch_on(self._policy.device) or size
        if self._whole_batch:
            # Ranks still add up what they find, so that rounding cannot take their weights apart.
            share, step = slice(0, size), size
        return [slice(start, min(start + step, share.stop)) for start in range(share.start, share.stop, step)]

    def _fill(self, batch: Batch, parts: list[slice]) -> dict[str, Tensor]:
        for parameter in self._parameters:
            parameter.grad = None
        if self._is_alone and len(parts) == 1:
            loss = self._loss(batch)
            mean = loss.total / _divisor(loss.count)
            mean.backward(inputs=self._parameters)
            return {name: value.detach() for name, value in {"loss": mean, **loss.metrics}.items()}
        count: Tensor | int = 0
        sums: dict[str, Tensor] = {}
        for loss in self._backward_passes(batch, parts):
            count = count + loss.count
            sums = {name: sums.get(name, 0.0) + total for name, total in _totals(loss).items()}
        if not self._is_alone:
            count, sums = self._over_all_ranks(count, sums)
        divisor = _divisor(count)
        torch._foreach_div_(self._local_gradients(), divisor)
        return {name: total / divisor for name, total in sums.items()}

    def _backward_passes(self, batch: Batch, parts: list[slice]) -> Iterator[Loss]:
        """Add the gradient of each micro-batch's summed loss, and yield that loss."""
        for piece in self._pieces(batch, parts):
            with self.noise.cutting() if self.noise else nullcontext():
                loss = self._loss(piece)
            loss.total.backward(inputs=self._parameters)
            yield loss

    def _local_gradients(self) -> list[Tensor]:
        return [local_part(p.grad) for p in self._parameters if p.grad is not None]

    def _pieces(self, batch: Batch, parts: list[slice]) -> Iterator[Batch]:
        if self.noise:
            return self.noise.pieces(batch, parts)
        world, device = self._execution.world, self._policy.device
        if world.size > 1 and not self._whole_batch:
            seed_torch(derive_seed(generator_of(device).initial_seed(), world.rank), device)
        return ({key: column[rows] for key, column in batch.items()} for rows in parts)

    def _over_all_ranks(
        self, count: Tensor | int, sums: dict[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Add up gradients, counts and metrics in one message. A gradient that is missing counts as zero."""
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        figures = [torch.zeros_like(sums["loss"]) + count, *sums.values()]
        flat = torch.cat([part.reshape(-1) for part in (*gradients, *figures)])
        self._execution.world.add_up(flat)
        *summed, totals = flat.split([*(gradient.numel() for gradient in gradients), len(figures)])
        for parameter, gradient in zip(self._parameters, summed, strict=True):
            parameter.grad = gradient.view_as(parameter).to(parameter.dtype)
        return totals[0], dict(zip(sums, totals[1:], strict=True))


class ShardedGradients(Gradients):
    """The same for a policy that is divided among the ranks, where each gets its shards' gradients."""

    def __init__(self, policy: Algorithm, update: Update, execution: Execution, shards: Shards) -> None:
        super().__init__(policy, update, execution)
        self._shards, self.noise, self._is_alone = shards, None, False

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        """Try no shortcut first, since a rank that took a pass again would be out of step."""
        return self._fill(batch, self._parts(batch))

    def _backward_passes(self, batch: Batch, parts: list[slice]) -> Iterator[Loss]:
        """Take as many passes as the busiest rank. The spare ones count for nothing."""
        (passes,) = self._execution.world.greatest(len(parts))
        for number, piece in enumerate(self._pieces(batch, [*parts, *[slice(1)] * (passes - len(parts))])):
            loss, weight = self._piece_loss(piece), int(number < len(parts))
            loss = replace(loss, total=weight * loss.total, count=weight * loss.count)
            loss.total.backward()
            yield loss

    def _over_all_ranks(
        self, count: Tensor | int, sums: dict[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """FSDP has taken the gradients' mean over ranks, so only the figures are sent."""
        figures = torch.stack([torch.zeros_like(sums["loss"]) + count, *sums.values()])
        self._execution.world.add_up(figures)
        torch._foreach_mul_(self._local_gradients(), self._execution.world.size)
        return figures[0], dict(zip(sums, figures[1:], strict=True))

    def _piece_loss(self, piece: Batch) -> Loss:
        found: list[Loss] = []

        def total() -> Tensor:
            found.append(self._loss(piece))
            return found[0].total

        # FSDP gathers for the backward pass when the gradient reaches the tensor that it has handed back.
        hooked = self._shards.in_step(total)
        return replace(found[0], total=hooked)


def _totals(loss: Loss) -> dict[str, Tensor]:
    totals = {"loss": loss.total} | {name: mean * loss.count for name, mean in loss.metrics.items()}
    return {name: total.detach().float() for name, total in totals.items()}


def _divisor(count: Tensor | int) -> Tensor | int:
    """A batch that is all padding gives no gradient, not 0/0."""
    return count.clamp(min=1).float() if isinstance(count, Tensor) else max(count, 1)
