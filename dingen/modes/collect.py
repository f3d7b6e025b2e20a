"""The `collect` mode: write a dataset of every task of a family."""

import logging
import os
import shlex
import time
from dataclasses import replace
from pathlib import Path

from dingen.data.convert import check_destination
from dingen.data.formats import native
from dingen.envs.family import simulator_of
from dingen.errors import UserError, writing
from dingen.modes.base import Job, Pipeline
from dingen.registry import DATASET_REGISTRY, ENV_REGISTRY, PIPELINE_REGISTRY
from dingen.run.result import Result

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
            check_destination(path, "dingen")

    def run(self, job: Job) -> Result:
        """Make the episodes and write them in dingen's own format."""
        started, config, path = time.perf_counter(), job.config, _destination(job)
        task = ENV_REGISTRY.build(config.env)
        simulator_of(task, "it has no episodes to collect. Name a task family in env.type.")
        store = task.collect_episodes(config)
        if not store.has_rewards:
            raise UserError(f"Every reward of the env '{config.env.type}' is NaN. Make it give numbers.")
        with writing(path):
            native.write(replace(store, provenance=replace(store.provenance, family=config.env.type)), path)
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
    named = job.config.dataset.path if DATASET_REGISTRY.get(job.config.dataset.type).is_collectable else None
    if named is None and job.run_dir is None:
        raise UserError("There is no place to write the dataset. Add -o dataset.path=DIR or --run-dir DIR.")
    return Path(named) if named else Path(os.path.abspath(job.run_dir or ""))
