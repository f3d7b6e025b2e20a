"""What a policy tells the learner: its losses, what they train, and with which settings."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self, TypeAlias

import torch
from pydantic import Field
from torch import Tensor, nn

from dingen.config.base import Section
from dingen.data.windows import Batch
from dingen.errors import UserError

Schedule: TypeAlias = Literal["constant", "cosine", "linear"]


@dataclass(frozen=True)
class Loss:
    """A sum and the number of its terms, so that the mean is right however a batch is divided."""

    total: Tensor
    count: Tensor | int
    metrics: Mapping[str, Tensor] = field(default_factory=dict)
    """Further means over the same terms, to be logged."""

    @classmethod
    def mean(cls, terms: Tensor, mask: Tensor | None = None, **metrics: Tensor) -> Self:
        """Return the mean of `terms`, over the entries where `mask` (of the same shape) is true."""
        if mask is None:
            return cls(terms.sum(), terms.numel(), metrics)
        return cls(terms.masked_fill(~mask, 0.0).sum(), mask.sum(), metrics)


@dataclass(frozen=True)
class Target:
    """A target network: after each update, `copy` moves the Polyak rate τ of the way to `source`."""

    copy: nn.Module
    source: nn.Module
    rate: float


@dataclass(frozen=True)
class Update:
    """One optimiser step: a loss, and the parameters that it trains. No others get a gradient."""

    name: str
    loss: Callable[[Batch], Loss]
    parameters: Iterable[nn.Parameter]
    every: int = 1
    """It runs on one training iteration in this many."""
    learning_rate: float | None = None
    """Replaces `learn.learning_rate` for this update."""
    targets: Sequence[Target] = ()
    start: int = 0
    """It sits out this many iterations of its stage, and its learning-rate schedule begins after them."""
    limits: Mapping[str, float] = field(default_factory=dict)
    """Once one of its metrics is above its limit here, the iteration's further minibatches are left out."""
    whole_batch: bool = False
    """Set it if one sample's term depends on the others, as through a mean over the batch. The loss then
    gets the undivided batch, whatever `learn.micro_batch_size`, and on every rank."""
    schedule: Schedule | None = None
    """Replaces `learn.schedule` for this update."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "parameters", list(self.parameters))
        if not self.parameters:
            raise UserError(f"The update '{self.name}' has no parameters to train. Give it a network's.")


@dataclass(frozen=True)
class Stage:
    """A part of a run, with its own updates and its own learning-rate schedule."""

    name: str
    updates: Sequence[Update]
    share: float = 1.0
    """Its length relative to the other stages."""


class LearnConfig(Section):
    """How the learner optimises a policy. The optimiser is AdamW."""

    batch_size: int = Field(64, ge=1)
    """Samples in one training iteration."""
    micro_batch_size: int | None = Field(None, ge=1)
    """Samples computed at once. A smaller number saves memory and gives the same gradient."""
    cpu_micro_batch_size: int | None = Field(None, ge=1)
    """The same for a CPU alone, where pieces that fit its cache are quicker. micro_batch_size comes first."""
    learning_rate: float = Field(1e-3, gt=0)
    """The learning rate at the end of the warm-up."""
    schedule: Schedule = "constant"
    """How the learning rate falls to zero between the warm-up and the end of a stage, if it does."""
    warmup_iter: int = Field(0, ge=0)
    """Iterations over which the learning rate rises linearly at the start of a stage."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's decoupled weight decay."""
    max_grad_norm: float | None = Field(None, gt=0)
    """Gradient clipping: longer gradients are scaled down to this norm."""
    ema_decay: float | None = Field(None, gt=0, lt=1)
    """If set, an exponential moving average (EMA) of the weights with this decay is evaluated and acts."""
    ema_warmup_iter: int = Field(0, ge=0)
    """Iterations in which the EMA is a plain copy, so that it keeps nothing of the random start."""

    def micro_batch_on(self, device: torch.device) -> int | None:
        """Return how many samples are computed at once on this device, or None for all."""
        return self.micro_batch_size or (self.cpu_micro_batch_size if device.type == "cpu" else None)
