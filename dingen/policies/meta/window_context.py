"""The context of MetaDiffuser as published: z from one window of a demonstration."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dingen.data.store import EpisodeStore
from dingen.data.training import TrainingData
from dingen.data.windows import Batch, Windows
from dingen.models.context.task_context import TaskContext
from dingen.models.scalers import Standardizer
from dingen.policies.actor import Actor, Briefing
from dingen.policies.meta.running_context import Plan
from dingen.policies.planner import DiffusionPlanner
from dingen.policies.updates import Loss, Update
from dingen.utils.seeds import derive_seed

_CONTEXT = "context_"
_PROBE = "probe_"


class WindowContext:
    """z is encoded once, from a window of a demonstration. The encoder trains jointly with the models."""

    def __init__(
        self, policy: DiffusionPlanner, model: TaskContext, reward_scaler: Standardizer, length: int
    ) -> None:
        self._policy, self._model, self._reward_scaler, self._length = policy, model, reward_scaler, length

    def fit_statistics(self, episodes: EpisodeStore) -> None:
        """Take nothing from the logs."""

    def prepare(self, episodes: EpisodeStore) -> None:
        """Keep nothing for each task."""

    def sampler(self, data: TrainingData) -> Callable[[Tensor], Batch]:
        """Return what draws, for each of a batch's tasks, a context and a probe from its demonstrations."""
        sources = {
            _CONTEXT: self._windows(data.demonstrations),
            _PROBE: Windows(data.demonstrations, 2, self._policy.device, "whole", pad="right"),
        }
        return lambda tasks: {
            prefix + key: rows for prefix in sources for key, rows in sources[prefix].draw(tasks).items()
        }

    def updates(self) -> tuple[Update, list[Update]]:
        """Return the first stage's update, and those that run beside the denoiser's."""
        return Update("context", self.loss, list(self._model.parameters())), []

    def reward_unit(self) -> float:
        """Return what the guide divides a plan's standardised rewards by."""
        return 1.0

    def loss(self, batch: Batch) -> Loss:
        """Return (R(s, a, z) - r)² + ‖P(s, a, z) - s'‖², on the plan's steps and the probe's.

        An expert's state often gives the reward away with no help from z. The probe is a transition
        from the demonstrations, which may be of any quality, and there z has to carry the task.
        """
        context = self.of_batch(batch)
        errors = [self._head_errors(batch, prefix, context) for prefix in ("", _PROBE)]
        reward, dynamics = torch.stack(errors).mean(0)
        return Loss.mean(reward + dynamics, reward_error=reward.mean(), dynamics_error=dynamics.mean())

    def of_batch(self, batch: Batch) -> Tensor:
        """Return z [B, Z] for a training batch."""
        return self._encode(batch, _CONTEXT)

    def of_demonstrations(self, store: EpisodeStore, tasks: Sequence[int], seeds: Sequence[int]) -> Tensor:
        """Return z [N, Z] from one window of each task's demonstrations, which its seed chooses."""
        ids = torch.tensor(tasks, device=self._policy.device)
        draw_seeds = torch.tensor([derive_seed(seed, "context") for seed in seeds], device=ids.device)
        return self._encode(self._windows(store).draw(ids, draw_seeds), "")

    def actor(self, briefing: Briefing, plan: Plan) -> Actor:
        """Infer each environment's task once, then plan with a receding horizon."""
        context = None
        if briefing.demonstrations is not None:
            with torch.no_grad():
                context = self.of_demonstrations(briefing.demonstrations, briefing.tasks, briefing.seeds)

        def planner(observations: Tensor, which: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
            return plan(observations, None if context is None else context[which], noise, None)

        return self._policy.planning_actor(planner, briefing.seeds)

    def _head_errors(self, batch: Batch, prefix: str, context: Tensor) -> Tensor:
        """Return each window's mean error of reward and of next state, [2, B]."""
        (states, actions, mask), rewards = self._policy.scaled(batch, prefix), self._rewards(batch, prefix)
        predicted_rewards, predicted_states = self._model.predict(states, actions, context)
        reward_errors = (predicted_rewards - rewards).square() * mask
        state_errors = (predicted_states[:, :-1] - states[:, 1:]).square().mean(-1) * mask[:, 1:]
        # A window's last step has a reward but no next state, so each part takes its own mean.
        reward_terms = reward_errors.sum(1) / mask.sum(1)
        return torch.stack([reward_terms, state_errors.sum(1) / mask[:, 1:].sum(1).clamp(min=1)])

    def _windows(self, demonstrations: EpisodeStore) -> Windows:
        return Windows(demonstrations, self._length + 1, self._policy.device, "whole")

    def _encode(self, batch: Batch, prefix: str) -> Tensor:
        states, actions, mask = self._policy.scaled(batch, prefix)
        return self._model.encode(states, actions, self._rewards(batch, prefix), mask)

    def _rewards(self, batch: Batch, prefix: str) -> Tensor:
        return torch.where(batch[prefix + "mask"], self._reward_scaler(batch[prefix + "rewards"]), 0.0)
