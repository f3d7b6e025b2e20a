"""What the policies that learn one task from logged steps share: a length in epochs, and rescaled actions."""

import math

import numpy as np
from pydantic import Field
from torch import Tensor

from dingen.data.training import TrainingData
from dingen.data.windows import Batch, Sampler
from dingen.errors import UserError
from dingen.policies.base import Policy


class CountsEpochs(Policy):
    """A policy whose run may last a number of passes over the data."""

    class Config(Policy.Config):
        """Settings of every policy that counts epochs."""

        epochs: int | None = Field(None, ge=1)
        """The run's length where `pipeline` gives none. An epoch draws as many samples as the logs have
        steps."""

    config: Config

    def usual_length(self, data: TrainingData) -> int | None:
        """Return the iterations in `epochs`, if that is set."""
        config = self.config
        return config.epochs and config.epochs * math.ceil(
            len(data.episodes.rewards) / config.learn.batch_size
        )

    @classmethod
    def chooses_length(cls, config: Config) -> bool:
        """With no `epochs` the length is the usual default, unless a subclass chooses one."""
        return bool(config.epochs) or cls.usual_length is not CountsEpochs.usual_length


class StepLearner(CountsEpochs):
    """A policy that learns from single logged steps. A subclass passes its sampler through `in_env_units`."""

    class Config(CountsEpochs.Config):
        """Settings of every policy that learns from single logged steps."""

        unit_actions: bool = False
        """Whether the logged actions lie in [-1, 1] and stand for the env's whole range, as they do when
        they were recorded outside a wrapper that rescales them."""

    config: Config

    def fit_to_logs(self, data: TrainingData, is_new: bool) -> None:
        """With `unit_actions`, the logs' range is not the one to act in."""
        super().fit_to_logs(data, is_new)
        if not self.config.unit_actions:
            return
        check_units(self, data.episodes.actions)
        self.action_scaler.span(*np.array([self.spec.action_low, self.spec.action_high]))  # type: ignore[operator]

    def in_env_units(self, sampler: Sampler) -> Sampler:
        """Return a sampler whose actions are what the env was given."""
        if not self.config.unit_actions:
            return sampler

        def draw(size: int) -> Batch:
            batch = sampler(size)
            return batch | {
                key: given_to_env(self, batch[key]) for key in batch.keys() & {"actions", "next_actions"}
            }

        return draw


def check_units(policy: Policy, logged: np.ndarray) -> None:
    """Raise UserError if `given_to_env` would stretch actions that are not within ±1."""
    if _has_unit_logs(policy) and (policy.spec.discrete or np.abs(logged).max() > 1.001):
        found = "are discrete" if policy.spec.discrete else f"reach {np.abs(logged).max():.3g}"
        raise UserError(f"policy.unit_actions is set, but the logged actions {found}. Set it to false.")


def given_to_env(policy: Policy, logged: Tensor) -> Tensor:
    """Return logged actions in the units that the policy acts in."""
    return policy.action_scaler.restore(logged) if _has_unit_logs(policy) else logged


def _has_unit_logs(policy: Policy) -> bool:
    return isinstance(policy, StepLearner) and policy.config.unit_actions
