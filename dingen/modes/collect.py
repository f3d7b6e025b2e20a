"""The `collect` mode: write a dataset of every task of a family."""

import logging
import os
import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dingen.config.schema import RunConfig
from dingen.tasks.episodes.dataset import load_checked
from dingen.data.formats import native
from dingen.tasks.episodes.generate import generate
from dingen.tasks.logs.task import LoggedTasks
from dingen.tasks.episodes.meta_traj import MetaTrajectories
from dingen.data.store import EpisodeStore
from dingen.envs.family import TaskFamily
from dingen.envs.rollout import Controller
from dingen.errors import UserError, cause_of
from dingen.modes.base import Job, Pipeline
from dingen.policies.actor import Briefing
from dingen.registry import DATASET_REGISTRY, ENV_REGISTRY, PIPELINE_REGISTRY
from dingen.run.restore import load_policy
from dingen.run.result import Result
from dingen.utils.system.devices import seed_torch
from dingen.utils.seeds import derive_seed

_log = logging.getLogger(__name__)


@PIPELINE_REGISTRY.register("collect")
class CollectPipeline(Pipeline):
    """Writes episodes of the behaviour policy, or of policy.init_from, to dataset.path or --run-dir."""

    def check(self, jobs: list[Job]) -> None:
        """Refuse to write over anything."""
        destinations = [_destination(job) for job in jobs]
        if len(set(destinations)) < len(jobs):
            raise UserError("Several seeds cannot share one dataset.path. Use --run-dir DIR, or one seed.")
        for path in destinations:
            if path.exists() and (not path.is_dir() or any(path.iterdir())):
                raise UserError(f"{path} already exists and is not an empty folder. Choose a new place.")

    def run(self, job: Job) -> Result:
        """Make the episodes and write them in dingen's own format."""
        started, config, path = time.perf_counter(), job.config, _destination(job)
        family: TaskFamily = ENV_REGISTRY.build(config.env)
        if family.medium != "episodes":
            raise UserError(
                f"The env '{config.env.type}' has no episodes to collect. Name a task family in env.type."
            )
        if isinstance(family, LoggedTasks):
            raise family.no_simulator("nothing can be collected. Name a task family in env.type.")
        settings = config.dataset
        if isinstance(settings, MetaTrajectories.Config):
            # Seed 0 gives the very data that training makes for itself.
            settings = settings.model_copy(update={"path": None, "seed": settings.seed + config.seed})
        if config.policy.init_from:
            store = _from_trained_policy(config, family, settings)
        else:
            store = load_checked(DATASET_REGISTRY.build(settings, family))
        try:
            native.write(replace(store, provenance=replace(store.provenance, family=config.env.type)), path)
        except OSError as error:
            raise UserError(f"Cannot write {path}: {cause_of(error)}. Choose another place.") from error
        _log.info(
            "Wrote %d episodes. Train on them with -o dataset.path=%s", len(store), shlex.quote(str(path))
        )
        returns = store.returns
        per_task = {task: float(returns[store.task_ids == task].mean()) for task in store.tasks}
        return Result(
            path,
            "finished",
            config.seed,
            score=float(returns.mean()),
            scored_on="the collected episodes",
            per_task=per_task,
            env_step=len(store.rewards),
            wall_seconds=time.perf_counter() - started,
        )


def _destination(job: Job) -> Path:
    named = job.config.dataset.path if isinstance(job.config.dataset, MetaTrajectories.Config) else None
    if named is None and job.run_dir is None:
        raise UserError("There is no place to write the dataset. Add -o dataset.path=DIR or --run-dir DIR.")
    return Path(named) if named else Path(os.path.abspath(job.run_dir or ""))


def _from_trained_policy(config: RunConfig, family: TaskFamily, settings: object) -> EpisodeStore:
    if not os.path.isabs(config.policy.init_from):
        raise UserError(
            f"policy.init_from is the zoo config {config.policy.init_from}. To collect, name a run folder, "
            "or set it to null for the family's behaviour policy."
        )
    policy = load_policy(config.policy.init_from, device=config.pipeline.device)
    if policy.needs_demonstrations or not isinstance(settings, MetaTrajectories.Config):
        raise UserError(
            "policy.init_from can collect only into the dataset 'meta_traj', with a policy that needs no "
            "demonstration, such as sac. Leave it out to use the family's behaviour policy."
        )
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
