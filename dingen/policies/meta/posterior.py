"""Inferring a task by the likelihood of its transitions, and the actor of `belief`, which acts on that."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dingen.data.windows import Batch
from dingen.policies.actor import Briefing
from dingen.policies.context_actor import ContextActor
from dingen.policies.meta.task_learning import TaskLearning
from dingen.utils.seeds import derive_seed

_NEIGHBOURHOOD = 0.25


class TaskPosterior:
    """Scores every candidate task on every transition of N trials, whoever chose the actions."""

    def __init__(self, tasks: TaskLearning, count: int) -> None:
        self._tasks = tasks
        self.candidates = tasks.candidates()
        self._variance = self.candidates.var(0).sum().clamp(min=1e-12)
        self._surprise = self.candidates.new_zeros(count, len(self.candidates))
        self._steps = self.candidates.new_zeros(count, 1)

    def observe(self, steps: Batch) -> None:
        """Add each candidate's negative log-likelihood of raw transitions [N, K, ...]."""
        self._surprise += self._tasks.surprise(steps, self.candidates)
        self._steps += steps["mask"].sum(1, keepdim=True)

    def forget(self, which: Tensor) -> None:
        """Make every candidate as likely as any other, in the trials that `which` [N] marks."""
        self._surprise[which], self._steps[which] = 0.0, 0.0

    def logits(self) -> Tensor:
        """Return the candidates' unnormalised log-probabilities [N, C]."""
        # The model's errors on neighbouring steps are alike, so n steps count as the square root of n.
        return -self._surprise / self._steps.clamp(min=1).sqrt()

    def mean_near(self, vectors: Tensor, width: float) -> Tensor:
        """Return the mean z [N, Z] under a normal prior at `vectors`, `width` times as wide as all."""
        distances = (vectors[:, None] - self.candidates).square().sum(2)
        return (self.logits() - distances / (2 * width**2 * self._variance)).softmax(1) @ self.candidates


class BeliefActor(ContextActor):
    """Plays for a task that is likely, and changes its mind when the evidence does."""

    def __init__(
        self,
        device: torch.device,
        briefing: Briefing,
        tasks: TaskLearning,
        choose: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        super().__init__(device, briefing)
        self._choose, self._posterior = choose, TaskPosterior(tasks, len(briefing.seeds))
        # Adding fixed Gumbel noise and taking the best is a draw from the posterior, and one that lasts.
        generators = (np.random.default_rng(derive_seed(seed, "belief")) for seed in briefing.seeds)
        noise = np.array([own.gumbel(size=len(self._posterior.candidates)) for own in generators])
        self._noise = torch.tensor(noise, dtype=torch.float32, device=device)

    def observe(self, steps: Batch) -> None:
        """Update the posterior."""
        self._posterior.observe(steps)

    def forget(self, which: Tensor) -> None:
        """Go back to the prior."""
        self._posterior.forget(which)

    def task_vectors(self) -> Tensor:
        """Return z [N, Z]: the posterior mean in the neighbourhood of one draw from the posterior.

        The mean over all would lie between rival explanations, where it fits neither.
        """
        drawn = (self._posterior.logits() + self._noise).argmax(1)
        return self._posterior.mean_near(self._posterior.candidates[drawn], _NEIGHBOURHOOD)

    def decide(self, observations: Tensor) -> Tensor:
        """Act as is best for the inferred task."""
        return self._choose(observations, self.task_vectors())
