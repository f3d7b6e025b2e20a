"""Receding-horizon control, for any policy that generates plans."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from dingen.policies.actor import Actor
from dingen.utils.seeds import derive_seed

# (observations [M, ...], their environments' indices [M], noise [M, ...])
# -> actions [M, H, A], observations [M, H, ...] if it plans those too
Planner: TypeAlias = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor | None]]


class PlanningActor(Actor):
    """Executes the first `replan_every` actions of a plan, then plans again from what it observes.

    Each environment draws its noise from its own generator, so no plan depends on the batch.
    """

    def __init__(
        self,
        device: torch.device,
        planner: Planner,
        seeds: Sequence[int],
        noise_shape: tuple[int, ...],
        replan_every: int,
    ) -> None:
        super().__init__(device)
        self._planner = planner
        self._seeds = seeds
        self._noise_shape = noise_shape
        self._replan_every, self.has_memory = replan_every, replan_every > 1
        self._generators = [_generator(seed) for seed in seeds]
        self._executed = np.full(len(seeds), replan_every)
        self._actions: Tensor | None = None
        self._new_states: Tensor | None = None

    def act(self, observations: Tensor, rewards: Tensor) -> Tensor:
        """Plan for the environments that are due, and return each one's next action."""
        due = np.flatnonzero(self._executed >= self._replan_every)
        self._new_states = None
        if len(due):
            draws = [self._generators[index].standard_normal(self._noise_shape, np.float32) for index in due]
            which, noise = (torch.as_tensor(rows, device=self.device) for rows in (due, np.stack(draws)))
            actions, states = self._planner(observations[which], which, noise)
            if self._actions is None or len(due) == len(observations):
                self._actions, self._new_states = actions, states
            else:
                self._actions = self._actions.index_copy(0, which, actions)
            self._executed[due] = 0
        assert self._actions is not None
        places = torch.tensor(self._executed, device=self.device)
        self._executed += 1
        return self._actions.take_along_dim(places[:, None, None], dim=1)[:, 0]

    def new_plans(self) -> Tensor | None:
        """Return the planned observations, if the last `act` made a plan for every environment."""
        return self._new_states

    def end_episode(self, which: Tensor, observations: Tensor, rewards: Tensor) -> None:
        """Drop those environments' plans. Their noise goes on, so that no episode repeats the last."""
        self._executed[which.cpu().numpy()] = self._replan_every

    def reset(self, which: Tensor) -> None:
        """Drop those environments' plans, and start their noise afresh."""
        for index in which.nonzero().flatten().tolist():
            self._executed[index] = self._replan_every
            self._generators[index] = _generator(self._seeds[index])


def _generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, "plans"))
