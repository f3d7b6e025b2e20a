"""A hook that logs a metric of its own and can end a run early."""

import torch
from pydantic import Field

import dingen


@dingen.HOOK_REGISTRY.register("stop_at_loss")
class StopAtLoss(dingen.Hook):
    """Logs the norm of the weights, and stops the run once the loss is low enough."""

    class Config(dingen.Hook.Config):
        """Settings of `stop_at_loss`."""

        below: float = 1e-4
        """The loss at which to stop."""
        every: int = Field(50, ge=1)
        """Iterations between looks."""

    config: Config

    def after_step(self, training: dingen.Training) -> None:
        """Look at the weights and the loss."""
        if training.due(self.config.every):
            training.log(
                "weight_norm", torch.nn.utils.parameters_to_vector(training.policy.parameters()).norm()
            )
            if training.step_metrics["loss"] < self.config.below:
                training.stop(f"the loss fell below {self.config.below}")
