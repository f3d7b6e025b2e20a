"""The `finetune` evaluator."""

import copy
from collections.abc import Sequence

import torch
from pydantic import Field

from dingen.data.training import TrainingData, require_rewards
from dingen.envs.rollout import Rollout
from dingen.errors import UserError
from dingen.policies.base import Policy
from dingen.registry import EVALUATOR_REGISTRY
from dingen.run.evaluation import Evaluation
from dingen.tasks.control.meta import MetaEvaluator
from dingen.train.learner import Learner
from dingen.utils.seeds import derive_seed
from dingen.utils.system.devices import seed_torch


@EVALUATOR_REGISTRY.register("finetune")
class FinetuneEvaluator(MetaEvaluator):
    """Mean return on each task, of a copy of the policy that is first trained on its demonstrations."""

    class Config(MetaEvaluator.Config):
        """Settings of `finetune`."""

        steps: int = Field(10, ge=1)
        """Updates on each task's demonstrations, by the loss of the policy's last stage."""
        batch_size: int = Field(256, ge=1)
        """Samples in each of them."""
        learning_rate: float = Field(1e-4, gt=0)
        """Their constant rate. Weight decay and clipping are those of policy.learn."""

    config: Config
    needs_episodes = True

    def check(self, policy: Policy) -> None:
        """Refuse a policy or a context that gives nothing to train on."""
        if policy.online:
            raise UserError(
                f"evaluator.type is 'finetune', but the policy '{policy.config.type}' does not learn from "
                "logged episodes. Use 'meta'."
            )
        if self.config.context == "own":
            raise UserError("evaluator.context is 'own', but fine-tuning needs demonstrations. Leave it out.")
        if self.data and policy.learns_from_rewards:
            require_rewards(self.data, f"the policy '{policy.config.type}'", "Set evaluator.type=meta.")
        super().check(policy)

    def evaluate(self, policy: Policy, seed: int) -> Evaluation:
        """Adapt and play one task at a time. Each has a fresh copy and optimiser, so order plays no part."""

        def adapt_and_play(tasks: Sequence[int]) -> dict[int, list[Rollout]]:
            rollouts: dict[int, list[Rollout]] = {}
            for task in tasks:
                adapted = self.adapted(policy, self.shown_task(task), derive_seed(seed, "finetune", task))
                rollouts |= self.play(adapted, [task], seed).rollouts
            return rollouts

        shares = self.world.share_out(self.tasks, adapt_and_play)
        rollouts = {task: played for share in shares for task, played in share.items()}
        self.shown_episodes = {task: played[:1] for task, played in rollouts.items()}
        return self.summarise(rollouts, None)

    def adapted(self, policy: Policy, task: int, seed: int) -> Policy:
        """Return a copy that has been trained on the task's demonstrations. Its statistics stay."""
        assert self.data is not None
        config, demonstrations, copied = self.config, self.data.demonstrations(task), copy.deepcopy(policy)
        steady = {"schedule": "constant", "warmup_iter": 0, "ema_decay": None}
        copied.config.learn = copied.config.learn.model_copy(
            update={**steady, "learning_rate": config.learning_rate}
        )
        data = TrainingData(demonstrations, demonstrations)
        copied.prepare(data)
        sample = copied.sampler(data)
        learner = Learner(copied, copied.stages()[-1], config.steps)
        seed_torch(seed, copied.device)
        with torch.enable_grad():
            for done in range(config.steps):
                learner.step(sample(config.batch_size), done)
        return copied.eval()
