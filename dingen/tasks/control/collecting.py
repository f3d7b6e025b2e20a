"""Making a dataset of every task of a family, for `-m collect`."""

import os
from collections.abc import Sequence

from dingen.config.schema import RunConfig
from dingen.data.store import EpisodeStore
from dingen.envs.family import EnvFamily, Viewing
from dingen.envs.rollout import Controller
from dingen.errors import UserError
from dingen.policies.actor import Briefing
from dingen.registry import DATASET_REGISTRY
from dingen.run.restore import load_policy
from dingen.tasks.episodes.dataset import load_checked
from dingen.tasks.episodes.generate import generate
from dingen.tasks.episodes.meta_traj import MetaTrajectories
from dingen.utils.seeds import derive_seed
from dingen.utils.system.devices import seed_torch


def collected(config: RunConfig, family: EnvFamily) -> EpisodeStore:
    """Return episodes of the behaviour policy, or of `policy.init_from`."""
    settings = config.dataset
    if isinstance(settings, MetaTrajectories.Config):
        # Seed 0 gives the very data that training makes for itself.
        settings = settings.model_copy(update={"path": None, "seed": settings.seed + config.seed})
    family.view_images(Viewing())
    if config.policy.init_from:
        return _from_trained_policy(config, family, settings)
    return load_checked(DATASET_REGISTRY.build(settings, family))


def _from_trained_policy(config: RunConfig, family: EnvFamily, settings: object) -> EpisodeStore:
    if not os.path.isabs(config.policy.init_from):
        raise UserError(
            f"policy.init_from is the zoo config {config.policy.init_from}. To collect, name a run folder, "
            "or set it to null for the family's behaviour policy."
        )
    policy = load_policy(config.policy.init_from, device=config.pipeline.device)
    if getattr(policy, "needs_demonstrations", True) or not isinstance(settings, MetaTrajectories.Config):
        raise UserError(
            "policy.init_from can collect only into the dataset 'meta_traj', with a policy that needs no "
            "demonstration, such as sac. Leave it out to use the family's behaviour policy."
        )
    seen = policy.spec
    family.view_images(Viewing(seen.layout.image_size, seen.image_features) if seen.cameras else None)
    if policy.spec != family.spec:
        raise UserError(
            f"policy.init_from was trained for {policy.spec}, not for '{config.env.type}'. Change one."
        )

    def make_controller(task: int, seeds: Sequence[int]) -> Controller:
        seed_torch(derive_seed(settings.seed, "behaviour", task), policy.device)
        tasks = [task] * len(seeds)
        told = family.parameters[tasks] if policy.needs_task_parameters else None
        return policy.actor(Briefing(tasks, seeds, task_parameters=told, explore=True))

    return generate(family, settings.order, make_controller, f"{config.env.type} data")
