"""A policy: behaviour cloning that heads for where a demonstration ended."""

from collections.abc import Callable

import torch
from torch import Tensor

import dingen


@dingen.POLICY_REGISTRY.register("goal_bc")
class GoalBC(dingen.Policy):
    """Clones actions, given the last observation of a demonstration of the same task."""

    class Config(dingen.Policy.Config):
        """Settings of `goal_bc`."""

        model: dingen.VectorModel.Config = dingen.part(dingen.MODEL_REGISTRY, "gated_mlp", dingen.VectorModel)
        """The network."""

    needs_demonstrations = True

    def __init__(self, config: Config, spec: dingen.Spec) -> None:
        super().__init__(config, spec)
        self.model = dingen.MODEL_REGISTRY.build(config.model, 2 * spec.observation_size, spec.action_size)

    def forward(self, observations: Tensor, goals: Tensor) -> Tensor:
        """Return actions in [-1, 1]."""
        return self.model(torch.cat([self.observation_scaler(x) for x in (observations, goals)], -1)).tanh()

    def sampler(self, data: dingen.TrainingData) -> Callable[[int], dingen.Batch]:
        """Draw steps, each with the end of a demonstration of its task."""
        steps = dingen.Windows(data.episodes, 1, self.device)
        ends = dingen.Windows(data.demonstrations, 1, self.device, starts="tail")

        def sample(size: int) -> dingen.Batch:
            tasks = steps.even_tasks(size)
            return steps.draw(tasks) | {"goals": ends.draw(tasks)["observations"]}

        return sample

    def loss(self, batch: dingen.Batch) -> dingen.Loss:
        """Return the squared error of the actions."""
        errors = self(batch["observations"], batch["goals"]) - self.action_scaler(batch["actions"])
        return dingen.Loss.mean(errors.square())

    def actor(self, briefing: dingen.Briefing) -> dingen.Actor:
        """Fix each environment's goal for the episode."""
        assert briefing.demonstrations is not None
        ends = [
            briefing.demonstrations.demonstrations(task)[0].observations[-1].tolist()
            for task in briefing.tasks
        ]
        goals = torch.tensor(ends, device=self.device)
        return dingen.StatelessActor(self.device, lambda seen: self.action_scaler.restore(self(seen, goals)))
