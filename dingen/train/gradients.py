"""The gradient of one update's mean loss over the global batch, however that is divided."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext

import torch
from torch import Tensor

from dingen.data.windows import Batch
from dingen.errors import UserError
from dingen.policies.algorithm import Algorithm
from dingen.policies.updates import Loss, Update
from dingen.train.execution import Execution
from dingen.train.shared_noise import SharedNoise
from dingen.utils.seeds import derive_seed
from dingen.utils.system.devices import generator_of, seed_torch


class Gradients:
    """Fills the `grad` of an update's parameters, and returns its metrics. All ranks get the same."""

    def __init__(self, policy: Algorithm, update: Update, execution: Execution) -> None:
        self._policy, self._name, self._execution = policy, update.name, execution
        self._parameters = list(update.parameters)
        self._whole_batch = update.whole_batch
        self.noise: SharedNoise | None = None
        # Compiled code draws in its own way, and a graph cannot set a generator.
        if not (update.whole_batch or execution.compile or execution.graph_updates):
            self.noise = SharedNoise(self._loss, policy, policy.device)
        self._compute: Callable[[Batch], Loss] = update.loss
        if execution.compile:
            self._compute = torch.compile(update.loss, dynamic=False)

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        """Take the global batch, of which this rank computes its share."""
        for parameter in self._parameters:
            parameter.grad = None
        size, world = len(next(iter(batch.values()))), self._execution.world
        share, step = world.share(size), self._policy.config.learn.micro_batch_size or size
        if self._whole_batch:
            # Ranks still add up what they find, so that rounding cannot take their weights apart.
            share, step = slice(0, size), size
        if world.size == 1 and step >= size:
            loss = self._loss(batch)
            mean = loss.total / _divisor(loss.count)
            mean.backward(inputs=self._parameters)
            return {name: value.detach() for name, value in {"loss": mean, **loss.metrics}.items()}
        count: Tensor | int = 0
        sums: dict[str, Tensor] = {}
        parts = [
            slice(start, min(start + step, share.stop)) for start in range(share.start, share.stop, step)
        ]
        for piece in self._pieces(batch, parts):
            with self.noise.cutting() if self.noise else nullcontext():
                loss = self._loss(piece)
            loss.total.backward(inputs=self._parameters)
            count = count + loss.count
            totals = {"loss": loss.total} | {name: mean * loss.count for name, mean in loss.metrics.items()}
            sums = {name: sums.get(name, 0.0) + total.detach().float() for name, total in totals.items()}
        if world.size > 1:
            count, sums = self._over_all_ranks(count, sums)
        divisor = _divisor(count)
        torch._foreach_div_([p.grad for p in self._parameters if p.grad is not None], divisor)
        return {name: total / divisor for name, total in sums.items()}

    def _loss(self, batch: Batch) -> Loss:
        try:
            if self._execution.bf16:
                with torch.autocast(self._policy.device.type, torch.bfloat16, cache_enabled=False):
                    loss = self._compute(batch)
            else:
                loss = self._compute(batch)
        except Exception as error:
            error.add_note(f"The batch has {', '.join(f'{key} {list(batch[key].shape)}' for key in batch)}.")
            raise
        if not isinstance(loss, Loss):
            raise UserError(
                f"The loss '{self._name}' of the policy '{self._policy.config.type}' returned a "
                f"{type(loss).__name__}. Return dingen.Loss.mean(terms)."
            )
        return loss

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


def _divisor(count: Tensor | int) -> Tensor | int:
    """A batch that is all padding gives no gradient, not 0/0."""
    return count.clamp(min=1).float() if isinstance(count, Tensor) else max(count, 1)
