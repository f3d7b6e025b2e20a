"""Dividing a model's weights, gradients and optimiser state among the ranks, by torch's FSDP2.

A block's weights are gathered only while it runs, and every rank must take part in that. In an update all run
the same blocks in the same order. While they sample, each has its own work, so they agree block by block.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from dingen.cluster.world import World
from dingen.errors import UserError
from dingen.policies.algorithm import Algorithm

Value = TypeVar("Value")

_NO_BLOCK = -1


def shardable_models(policy: Algorithm) -> list[Any]:
    """Return the policy's models that say how they are divided, or raise UserError if it has none."""
    if not (models := [module for module in policy.modules() if hasattr(module, "blocks_to_shard")]):
        raise UserError(
            f"pipeline.shard does not suit the policy '{policy.config.type}': it has no model that can be "
            "sharded, as grpo's causal_lm can. Set it to false."
        )
    return models


class _Root(nn.Module):
    """FSDP needs a `forward` around all use of a model, which a policy does not have."""

    def __init__(self, policy: Algorithm) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class Shards:
    """Shards a policy in place, and moves it to `device`. From then on it runs only through this."""

    def __init__(
        self, policy: Algorithm, world: World, device: torch.device, gathers_to_sample: bool
    ) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        self._world, self._gathers_to_sample = world, gathers_to_sample
        self._takes_turns = False
        self.is_at_rest = True
        """False while the ranks work apart, and for good if that has failed on this one."""
        self._blocks: list[Any] = [b for model in shardable_models(policy) for b in model.blocks_to_shard()]
        mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, device.type)  # type: ignore[arg-type]
        for number, block in enumerate(self._blocks):
            fully_shard(block, mesh=mesh, reshard_after_forward=True)
            block.register_forward_pre_hook(partial(self._await_turn, number), prepend=True)
        # The rest, such as the embedding and the output layer, is gathered for a whole call.
        self._root: Any = fully_shard(_Root(policy), mesh=mesh, reshard_after_forward=True)

    def in_step(self, work: Callable[[], Value]) -> Value:
        """Return what `work` gives, which must be tensors. On every rank it must run the same blocks."""
        return self._root(work)

    @torch.no_grad()
    def apart(self, work: Callable[[], Value]) -> Value:
        """Return what `work` gives, with no gradient. Each rank's may run the model as often as it likes."""
        outcome: list[Value] = []
        around = self._with_all_gathered if self._gathers_to_sample else self._taking_turns
        self.is_at_rest = False
        self._root(lambda: outcome.append(around(work)))
        self.is_at_rest = True
        return outcome[0]

    def _with_all_gathered(self, work: Callable[[], Value]) -> Value:
        for block in self._blocks:
            block.set_reshard_after_forward(False)
            block.unshard()
        outcome = work()
        for block in self._blocks:
            block.set_reshard_after_forward(True)
            block.reshard()
        return outcome

    def _taking_turns(self, work: Callable[[], Value]) -> Value:
        self._takes_turns = True
        try:
            # A rank that went on to share its results would leave the others without its shards.
            with self._world.before_each_exchange(partial(self._await_turn, _NO_BLOCK)):
                outcome = work()
            self._await_turn(_NO_BLOCK)
        finally:
            self._takes_turns = False
        return outcome

    def _await_turn(self, number: int, *_: object) -> None:
        """Lend this rank's shards to the others until all agree on this block, or none wants any."""
        while self._takes_turns and (agreed := self._world.agreed(number)) != number:
            self._blocks[agreed].unshard()
            self._blocks[agreed].reshard()


def local_part(tensor: Tensor) -> Tensor:
    """Return what this rank holds of a tensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def gathered(tensor: Tensor) -> Tensor:
    """Return a tensor whole. If it is sharded, every rank must call this."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def divided_like(tensor: Tensor, whole: Tensor) -> Tensor:
    """Return a copy of `whole`, of which this rank holds the part that it does of `tensor`."""
    if not hasattr(tensor, "placements") or whole.shape != tensor.shape:
        return whole.clone()
    from torch.distributed.tensor import distribute_tensor

    placements: Sequence[Any] = tensor.placements
    return distribute_tensor(whole, tensor.device_mesh, placements, src_data_rank=None).clone()  # type: ignore[attr-defined]
