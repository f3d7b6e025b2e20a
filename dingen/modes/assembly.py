"""Building a run's components from its config. Every check on them happens here, before any work."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from dingen.cluster.world import ALONE, World
from dingen.config.schema import RunConfig
from dingen.config.validate import source_settings
from dingen.errors import TrainingError, UserError
from dingen.policies.base import Policy
from dingen.registry import (
    COLLECTOR_REGISTRY,
    DATASET_REGISTRY,
    ENV_REGISTRY,
    EVALUATOR_REGISTRY,
    POLICY_REGISTRY,
)
from dingen.registry.registry import Registry
from dingen.run.evaluation import Evaluation
from dingen.run.result import Result, Status
from dingen.tasks.base import EarlierTasks, Feed, RunRequest, Task
from dingen.tasks.evaluator import Evaluator
from dingen.train.execution import Execution, choose_execution, work_of
from dingen.train.hooks import may_change_policy
from dingen.train.sizes import weights_that_fit
from dingen.utils.seeds import derive_seed
from dingen.utils.system.allocator import reuse_freed_memory
from dingen.utils.system.devices import allow_tf32, choose_device, seed_torch
from dingen.utils.system.threads import fit_threads_to, take_cores
from dingen.utils.text import listed

_SCORES = "score", "normalised_score", "per_task", "table", "by_episode", "warnings"


@dataclass
class Assembly:
    """The components that every mode needs."""

    config: RunConfig
    request: RunRequest
    task: Any
    policy: Any
    evaluator: Evaluator
    execution: Execution

    def feed(self, fit_statistics: bool) -> Feed:
        """Build what the run learns from."""
        feed = self.task.training_feed(self.request, self.policy, fit_statistics)
        feed.source.join(self.execution.world)
        return feed

    def evaluate(self) -> Evaluation:
        """Score the policy. Its seeds are apart from training's, and the same each time."""
        seed, name = derive_seed(self.config.seed, "evaluation"), self.config.evaluator.type
        seed_torch(seed, self.policy.device)
        self.policy.eval()
        with torch.no_grad():
            evaluation = self.evaluator.evaluate(self.policy, seed)
            if not isinstance(evaluation, Evaluation):
                raise UserError(
                    f"The evaluator '{name}' returned {evaluation!r}. Return dingen.Evaluation(score)."
                )
            if not math.isfinite(evaluation.score):
                raise TrainingError(
                    f"The evaluator '{name}' gave the score {evaluation.score}. Check the env's rewards and "
                    "the policy's actions for NaN."
                )
            return self.task.annotated(evaluation, self.policy)

    @cached_property
    def data_digest(self) -> str | None:
        """A checksum of all the data that has been read, if any has."""
        return self.task.data_checksum()

    def result(
        self,
        path: Path,
        status: Status,
        trained_tasks: Sequence[int],
        evaluation: Evaluation | None,
        **facts: Any,
    ) -> Result:
        """Return the outcome of a run, with the scores of its evaluation if it has one."""
        facts |= {key: getattr(evaluation, key) for key in _SCORES} if evaluation else {}
        facts |= {"task_names": self.task.names(), "data_digest": self.data_digest}
        scored_on = self.task.scored_on(self.request, trained_tasks)
        return Result(path, status, self.config.seed, scored_on=scored_on, **facts)


def assemble(
    config: RunConfig,
    to_train: bool,
    trained_for: Any = None,
    world: World = ALONE,
    device: torch.device | None = None,
    earlier: EarlierTasks | None = None,
    fine_tunes: bool = False,
) -> Assembly:
    """Build the task with its data, the untrained policy and the evaluator.

    `trained_for` is the spec of the checkpoint that the policy will be given, if any, and `earlier` its
    tasks. The run `fine_tunes` if that checkpoint is not its own. `device` replaces the config's, for one
    rank of several.
    """
    device = device or choose_device(config.pipeline.device, "pipeline.device")
    _set_up_torch(config, device)
    task: Task = ENV_REGISTRY.build(config.env)
    dataset, source = DATASET_REGISTRY.build(config.dataset, task), source_settings(config)
    _check_kinds(config, task)
    request = RunRequest(
        config, dataset, source if to_train else None, trained_for, earlier or EarlierTasks(), fine_tunes
    )
    if not isinstance(spec := task.prepare_run(request), task.spec_type):
        raise UserError(
            f"`prepare_run` of the env '{config.env.type}' returned {spec!r}. Return its spec_type."
        )
    # Weights are drawn on the CPU, so that a seed gives the same start on every device.
    torch.manual_seed(derive_seed(config.seed, "weights"))
    with weights_that_fit(issubclass(POLICY_REGISTRY.get(config.policy.type), Policy)):
        policy = POLICY_REGISTRY.build(config.policy, spec)
    # A sharded policy goes there block by block, since the whole may not fit.
    policy = policy if config.pipeline.shard and world.size > 1 else policy.to(device)
    if device.type == "cpu" and not config.pipeline.threads:
        fit_threads_to(work_of(policy))
    evaluator = task.build_evaluator(request, policy)
    evaluator.world = world
    evaluator.check(policy)
    is_online = COLLECTOR_REGISTRY.get(source.type).is_online
    execution = choose_execution(config.pipeline, policy, device, world, is_online, may_change_policy(config))
    policy.uses_cuda_graphs, policy.uses_bf16 = execution.graph_plans, execution.bf16
    if device.type == "cuda":
        # torch's default rounds convolutions. Only the learner's updates may.
        allow_tf32(False)
    return Assembly(config, request, task, policy, evaluator, execution)


def _check_kinds(config: RunConfig, task: Task) -> None:
    """Refuse a policy or an evaluator that is for another kind of task."""
    algorithm, scoring = (
        POLICY_REGISTRY.get(config.policy.type),
        EVALUATOR_REGISTRY.get(config.evaluator.type),
    )
    if algorithm.spec_type is not task.spec_type:
        raise UserError(
            f"The policy '{config.policy.type}' does not suit the env '{config.env.type}'. Set env.type to "
            f"{_taking(ENV_REGISTRY, algorithm.spec_type)}, or policy.type to "
            f"{_taking(POLICY_REGISTRY, task.spec_type)}."
        )
    if scoring.medium != task.medium:
        raise UserError(
            f"The evaluator '{config.evaluator.type}' scores {scoring.medium}, and the env has "
            f"{task.medium}. Leave evaluator.type out, or give the evaluator that `medium`."
        )


def _taking(registry: Registry, spec_type: type) -> str:
    names = []
    for name in registry.names():
        with suppress(UserError):
            names += [name] * (getattr(registry.get(name), "spec_type", None) is spec_type)
    return names[0] if len(names) == 1 else f"one of {listed(names)}" if names else "one for its spec"


def _set_up_torch(config: RunConfig, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    reuse_freed_memory()
    take_cores(config.pipeline.threads)
