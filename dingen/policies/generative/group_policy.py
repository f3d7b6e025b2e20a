"""The base class of policies that answer prompts, and learn from how each answer compares in its group."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from pydantic import Field
from torch import Tensor

from dingen.config.base import ComponentConfig, part
from dingen.tasks.prompted.dataset import Prompt
from dingen.data.windows import Batch
from dingen.envs.spec import Spec
from dingen.policies.base import Policy
from dingen.policies.updates import LearnConfig
from dingen.registry import ADVANTAGE_REGISTRY
from dingen.tasks.prompted.reward import Responses
from dingen.rl.group_advantages import GroupAdvantage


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
    """The rate at the end of the warm-up."""
    max_grad_norm: float | None = Field(1.0, gt=0)
    """Longer gradients are scaled down to this norm."""


class GroupPolicy(Policy):
    """A policy that the `groups` collector feeds. A subclass writes `generate`, `log_probs` and `loss`.

    A minibatch has what `generate` kept, and `advantages` [B, G]. `counted` [B] is false on a row that is
    only there so that every rank has one. A stale batch also has `behaviour_log_probs`, and then lacks
    `log_probs` if those are the present weights' own.
    """

    class Config(Policy.Config):
        """Settings of every policy that learns from groups."""

        advantage: ComponentConfig = part(ADVANTAGE_REGISTRY, "grpo", GroupAdvantage)
        """How a response is compared with its group: grpo, dr_grpo, leave_one_out or mapo."""
        learn: GroupLearnConfig = Field(default_factory=GroupLearnConfig)
        """How it is optimised."""

    config: Config
    online = True
    default_collector = "groups"

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self.advantage: GroupAdvantage = ADVANTAGE_REGISTRY.build(config.advantage)

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode: with dropout, the ratio would differ from 1 before any update."""
        return super().train(False)

    def generate(
        self, prompts: Sequence[Prompt], seeds: Sequence[int], count: int, greedy: int = 0
    ) -> Generated:
        """Return `count` responses to each prompt, from its seed. The first `greedy` use no noise."""
        raise self.not_written("generate")

    def log_probs(self, batch: Batch) -> Tensor:
        """Return what the present weights give for a minibatch's `log_probs`."""
        raise self.not_written("log_probs")
