"""What the algorithms share that answer prompts, and learn from how each answer compares in its group."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from pydantic import Field
from torch import Tensor

from dingen.config.base import ComponentConfig, Section, part
from dingen.data.windows import Batch
from dingen.policies.updates import LearnConfig
from dingen.prompts import Prompt, Responses
from dingen.registry import ADVANTAGE_REGISTRY
from dingen.rl.group_advantages import GroupAdvantage
from dingen.rl.surrogate import Surrogate, clipped_surrogate


class Generated(NamedTuple):
    """G responses to each of P prompts."""

    responses: Responses
    """For the rewards. Number p * G + g is response g to prompt p."""
    kept: Batch
    """What the loss will need, with `log_probs` among it. Each is [P, ...], of a shape that no prompt
    changes."""


class GroupLearnConfig(LearnConfig):
    """How the learner optimises a policy on groups. A sample is a prompt with all its responses."""

    batch_size: int = Field(8, ge=1)
    """Prompts in one update."""
    micro_batch_size: int | None = Field(None, ge=1)
    """Prompts computed at once. A smaller number saves memory and gives the same gradient."""
    learning_rate: float = Field(1e-6, gt=0)
    """The learning rate at the end of the warm-up."""
    max_grad_norm: float | None = Field(1.0, gt=0)
    """Gradient clipping: longer gradients are scaled down to this norm."""


class GroupSettings(Section):
    """The settings of every algorithm that learns from groups."""

    advantage: ComponentConfig = part(ADVANTAGE_REGISTRY, "grpo", GroupAdvantage)
    """How a response is compared with its group: grpo, dr_grpo, leave_one_out or mapo."""


def group_surrogate(
    batch: Batch, log_probs: Tensor, advantages: Tensor, clip: float, upper_clip: float | None = None
) -> Surrogate:
    """Return the clipped surrogate, in which a response's advantage [B, G] serves all its steps [B, G, K]."""
    old, behaviour = batch.get("log_probs", log_probs.detach()), batch.get("behaviour_log_probs")
    return clipped_surrogate(log_probs, old, advantages[..., None], clip, behaviour, upper_clip)


class GroupPolicy(Protocol):
    """What the `groups` collector needs of an algorithm. It stays in eval mode, so that ratios start at 1.

    A minibatch has what `generate` kept, and `advantages` [B, G]. `counted` [B] is false on a row that is
    only there so that every rank has one. A stale batch also has `behaviour_log_probs`, and then lacks
    `log_probs` if those are the present weights' own.
    """

    config: Any
    advantage: GroupAdvantage

    @property
    def device(self) -> torch.device:
        """Where its weights are."""

    def generate(
        self, prompts: Sequence[Prompt], seeds: Sequence[int], count: int, greedy: int = 0
    ) -> Generated:
        """Return `count` responses to each prompt, from its seed. The first `greedy` use no noise."""

    def log_probs(self, batch: Batch) -> Tensor:
        """Return what the present weights give for a minibatch's `log_probs`."""
