"""The `mixed` collector: learn from logs, and go on in the environment."""

import logging

import torch
from pydantic import Field

from dingen.data.windows import Batch
from dingen.registry import COLLECTOR_REGISTRY
from dingen.sources.replay import ReplayCollector

_STEPS_FOR_STATISTICS = 4096

_log = logging.getLogger(__name__)


@COLLECTOR_REGISTRY.register("mixed")
class MixedCollector(ReplayCollector):
    """Draws each batch partly from the dataset and partly from a replay buffer. Statistics are the logs'."""

    class Config(ReplayCollector.Config):
        """Settings of `mixed`."""

        dataset_share: float = Field(0.5, ge=0, lt=1)
        """The share of each batch that is drawn from the dataset, once environments are stepped."""
        offline_iter: int = Field(0, ge=0)
        """Iterations on the dataset alone, before the first environment step."""
        random_steps: int = Field(0, ge=0)
        """Environment steps with uniform actions before the policy acts."""
        action_repeat: int = Field(1, ge=1, le=1)
        """Always 1, so that a live step is as long as a logged one."""

    config: Config
    reads_logs = True

    def open(self, done: int, total: int) -> None:
        """Warn of a run that never leaves the dataset."""
        if total <= self.config.offline_iter and self.world.leads:
            _log.warning("The run ends within collector.offline_iter, and so takes no environment step.")

    def next_batch(self, done: int) -> Batch:
        """Draw a batch with the columns that logged and live steps both have."""
        config, size = self.config, self.policy.config.learn.batch_size
        if done == 0 and not self.policy.config.init_from:
            self.policy.fit_first_steps(self._logged(_STEPS_FOR_STATISTICS))
        if done < config.offline_iter:
            return self._logged(size)
        rng, count = self._catch_up(done - config.offline_iter), int(config.dataset_share * size)
        live = self._as_batch(self.buffer.sample(size - count, rng), rng)
        logged = self._logged(count) if count else {}
        return {name: torch.cat([logged[name], live[name]]) for name in live if name in logged} or live

    def _logged(self, size: int) -> Batch:
        batch = self.logged(size)
        if "tasks" in batch:
            parameters = self.family.parameters[batch.pop("tasks").cpu().numpy()]
            batch["task_parameters"] = torch.from_numpy(parameters).float().to(self.policy.device)
        return batch

    def iterations_for(self, env_step: int) -> int:
        """Count the iterations on the dataset alone too."""
        return self.config.offline_iter + super().iterations_for(env_step)
