"""How `belief` acts where rewards are sparse, so that most steps say only where the task is not."""

from collections.abc import Callable

import torch
from torch import Tensor

from dingen.data.windows import Batch
from dingen.policies.actor import Briefing
from dingen.policies.context_actor import ContextActor
from dingen.policies.meta.task_learning import TaskLearning, gumbel_noise

_OPTIMISM = 0.5
# What a step that gets nowhere takes from a candidate's score, and how far that reaches its neighbours, as a
# share of the candidates' standard deviation.
_SETBACK, _SETBACK_WIDTH = 3.0, 0.3


class SearchingActor(ContextActor):
    """Plays for a likely task whose reward is near, and gives it up when it gets no nearer."""

    def __init__(
        self,
        briefing: Briefing,
        tasks: TaskLearning,
        floor: Tensor,
        choose: Callable[[Tensor, Tensor], Tensor],
        value: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        super().__init__(floor.device, briefing)
        self._tasks, self._floor, self._choose, self._value = tasks, floor, choose, value
        self._candidates = candidates = tasks.candidates()
        variance = _SETBACK_WIDTH**2 * candidates.var(0).sum().clamp(min=1e-12)
        self._nearness = (-torch.cdist(candidates, candidates).square() / (2 * variance)).exp()
        self._noise = gumbel_noise(briefing.seeds, candidates)
        self._nll, self._setbacks = torch.zeros_like(self._noise), torch.zeros_like(self._noise)
        self._played = torch.zeros(len(briefing.seeds), 1, dtype=torch.int64, device=self.device)
        self._last_values = torch.zeros_like(self._noise[:, :1])
        self._was_paid = torch.zeros_like(self._has_acted)

    def observe(self, steps: Batch) -> None:
        """Update the likelihoods. A find says more than all setbacks before it, which are dropped."""
        self._nll += self._tasks.surprise(steps, self._candidates, self._floor)
        self._was_paid = ((steps["rewards"] > self._floor) & steps["mask"]).any(1)
        self._setbacks *= ~self._was_paid[:, None]

    def forget(self, which: Tensor) -> None:
        """Go back to the prior."""
        self._nll[which], self._setbacks[which] = 0.0, 0.0

    def decide(self, observations: Tensor) -> Tensor:
        """Act for the candidate with the best sum of log-likelihood, lasting noise and optimism."""
        values = self._value(observations, self._candidates)
        is_stalled = values.gather(1, self._played) <= self._last_values
        is_stalled &= (self._has_acted & ~self._was_paid)[:, None]
        self._setbacks += is_stalled * self._nearness[self._played[:, 0]]
        scores = self._noise - self._nll + _OPTIMISM * values - _SETBACK * self._setbacks
        self._played = scores.argmax(1, keepdim=True)
        self._last_values = values.gather(1, self._played)
        return self._choose(observations, self._candidates[self._played[:, 0]])
