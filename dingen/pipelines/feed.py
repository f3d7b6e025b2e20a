"""Building the source that a run learns from."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from dingen.config.validate import validate_section
from dingen.tasks.episodes.dataset import TrainingData, load_checked
from dingen.data.store import EpisodeStore
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.models.scalers import WIDE_BOUND, ActionScaler
from dingen.modes.assembly import Assembly
from dingen.train.execution import data_fits
from dingen.policies.base import Policy
from dingen.policies.generative.image_generator import ImageGenerator
from dingen.registry import (
    COLLECTOR_REGISTRY,
    CONFIG_REGISTRY,
)
from dingen.tasks.images.task import ImageTask
from dingen.tasks.prompted.task import PromptTask
from dingen.sources.base import DatasetSource, Source
from dingen.tasks.images.sampler import ImageSource

_NO_BOUND = 1e15
_RESCALED = (
    "%s go beyond the range that the checkpoint acts in. Its outputs are rescaled, and must be relearned."
)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Feed:
    """What a run learns from."""

    source: Source
    tasks: list[int]
    fingerprint: str
    """Changes when the training data does."""
    usual_length: int | None = None
    """The iterations that the policy would choose for this data, if it chooses."""


def build_feed(assembly: Assembly, fit_statistics: bool) -> Feed:
    """Build the source of batches, which is given the training tasks alone."""
    config, policy, family = assembly.config, assembly.policy, assembly.family
    if policy.online:
        if (
            not isinstance(family, PromptTask)
            and getattr(config.dataset, "path", None)
            and config.policy.init_from not in CONFIG_REGISTRY.names()
        ):
            _log.warning(
                "dataset.path is not learned from, since '%s' learns online. To pre-train on it, name a zoo "
                "config in policy.init_from.",
                config.policy.type,
            )
        _check_online_bounds(policy, assembly.trained_for)
        settings: Any = config.collector or validate_section("collector", {"type": policy.default_collector})
        tasks = list(assembly.family.task_ids if settings.all_tasks else assembly.split.train)
        collector = COLLECTOR_REGISTRY.build(settings, assembly.family, tasks, policy, config.seed)
        collector.join(assembly.execution.world)
        return Feed(collector, tasks, family.fingerprint() if isinstance(family, PromptTask) else "")
    if config.collector is not None:
        raise UserError(
            f"collector is set, but the policy '{config.policy.type}' learns from logged data. Remove it."
        )
    if isinstance(policy, ImageGenerator) and isinstance(family, ImageTask):
        if family.training_images is None:
            raise UserError(
                f"dataset.type is '{config.dataset.type}', which holds no images. Set it to images."
            )
        return Feed(ImageSource(policy, family.training_images, fit_statistics), [0], family.fingerprint())
    assert assembly.store is not None
    further = [load_checked(assembly.dataset, quality) for quality in assembly.dataset.further_qualities()]
    data = TrainingData.of(assembly.store, assembly.split.train, further)
    _scale_actions(policy, data.episodes.actions, fit_statistics)
    if fit_statistics:
        policy.observation_scaler.fit(data.episodes.observations)
        policy.fit_statistics(data)
    policy.prepare(data)
    _warn_of_logs_that_teach_little(policy, data.episodes)
    # Prompts are often the training episodes again, and so may be there twice.
    size = sum(own.observations.nbytes + own.actions.nbytes for own in (data.episodes, data.demonstrations))
    source = DatasetSource(policy, data, data_fits(config.pipeline, size, policy.device))
    return Feed(source, data.episodes.tasks, data.fingerprint(), policy.usual_length(data))


def _scale_actions(policy: Policy, actions: np.ndarray, is_new: bool) -> None:
    """Fit a new policy's range of actions to the logs, and a trained one's if they leave that range."""
    scaler = policy.action_scaler
    if isinstance(scaler, ActionScaler) and (is_new or not scaler.covers(actions)):
        scaler.fit(actions)
        if not is_new:
            _log.warning(_RESCALED, "The logged actions")


def _check_online_bounds(policy: Policy, trained_for: Spec | None) -> None:
    """A policy that explores takes its scale from the bounds, having no logs to take it from."""
    scaler, spec = policy.action_scaler, policy.spec
    if not isinstance(scaler, ActionScaler) or policy.medium != "episodes":
        return
    bounds = np.array([spec.action_low, spec.action_high])
    has_changed = trained_for and not np.array_equal(
        bounds, [trained_for.action_low, trained_for.action_high]
    )
    if has_changed and not scaler.covers(bounds):
        scaler.span(*bounds)
        _log.warning(_RESCALED, "The env's bounds")
    radius = float(scaler.radius.max())
    fix = "Give the env's Box the range that actions really have."
    if radius > _NO_BOUND:
        raise UserError(f"The env's actions reach {radius:.3g}, which is too wide a range to explore. {fix}")
    if radius > WIDE_BOUND:
        _log.warning(
            "The env's actions reach %.3g, and the policy explores all of that range. %s", radius, fix
        )


def _warn_of_logs_that_teach_little(policy: Policy, episodes: EpisodeStore) -> None:
    if not policy.adapts:
        return
    if len(episodes.tasks) == 1:
        _log.warning("There is only one training task, so the policy cannot learn how tasks differ.")
    if np.ptp(episodes.rewards) == 0:
        _log.warning(
            "Every training reward is %g, so rewards cannot show the task or what is better. Check "
            "dataset.columns.",
            episodes.rewards[0],
        )
