"""Building a run's components from its config. Every check on them happens here, before any work."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from dingen.cluster.world import ALONE, World
from dingen.config.schema import RunConfig
from dingen.tasks.episodes.dataset import Dataset, digest_of_store, load_checked, load_logs
from dingen.tasks.images.store import ImageDataset
from dingen.tasks.logs.task import LoggedTasks, Use
from dingen.tasks.prompted.dataset import PromptDataset
from dingen.data.store import EpisodeStore
from dingen.tasks.episodes.task_names import EarlierTasks
from dingen.envs.family import Split, TaskFamily
from dingen.envs.spec import Spec
from dingen.errors import TrainingError, UserError
from dingen.tasks.evaluator import Evaluator
from dingen.tasks.episodes.charts import context_charts
from dingen.run.evaluation import Evaluation
from dingen.train.execution import Execution, choose_execution
from dingen.train.sizes import check_spec, weights_that_fit
from dingen.policies.base import Policy
from dingen.registry import (
    DATASET_REGISTRY,
    ENV_REGISTRY,
    EVALUATOR_REGISTRY,
    POLICY_REGISTRY,
)
from dingen.tasks.prompted.task import PromptTask
from dingen.utils.system.allocator import reuse_freed_memory
from dingen.utils.system.devices import choose_device, seed_torch
from dingen.utils.seeds import derive_seed
from dingen.utils.system.spinning import yield_cores_when_crowded

_POLICY_FOR = {
    "text": "grpo",
    "images": "image_generator or flow_grpo",
    "episodes": "one that acts, such as bc",
}
_ENV_FOR = {"text": "prompts", "images": "images", "episodes": "a task family"}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    """The components that every mode needs."""

    config: RunConfig
    family: TaskFamily
    split: Split
    policy: Policy
    evaluator: Evaluator
    dataset: Dataset
    store: EpisodeStore | None
    """Every task's episodes, if the run needs them."""
    contexts: EpisodeStore | None
    """Every task's episodes of the kind that the evaluator shows the policy."""
    execution: Execution
    trained_for: Spec | None = None
    """The spec of the checkpoint that the policy starts from, if any."""

    def evaluate(self) -> Evaluation:
        """Score the policy. Its seeds are apart from training's, and the same each time."""
        seed = derive_seed(self.config.seed, "evaluation")
        seed_torch(seed, self.policy.device)
        self.policy.eval()
        with torch.no_grad():
            evaluation = self.evaluator.evaluate(self.policy, seed)
        name = self.config.evaluator.type
        if not isinstance(evaluation, Evaluation):
            raise UserError(
                f"The evaluator '{name}' returned {evaluation!r}. Return dingen.Evaluation(score)."
            )
        if not math.isfinite(evaluation.score):
            raise TrainingError(
                f"The evaluator '{name}' gave the score {evaluation.score}. Check the env's rewards and "
                "the policy's actions for NaN."
            )
        if self.contexts and self.policy.needs_demonstrations and self.evaluator.shows_demonstrations:
            with torch.no_grad():
                evaluation.charts += context_charts(self.policy, self.family, self.contexts, self.split)
        return evaluation.with_task_names(self.family.names())

    @cached_property
    def data_digest(self) -> str | None:
        """A checksum of all the data that has been read, if any has."""
        if isinstance(self.family, PromptTask):
            return self.family.fingerprint()
        return None if self.store is None else digest_of_store(self.store)

    def task_ids(self) -> dict[str, int]:
        """Return each task's id by its name, for a checkpoint. Parts of one task's episodes have none."""
        if isinstance(self.family, LoggedTasks) and self.family.holds_out_episodes:
            return {}
        names = self.family.names()
        return {names.get(task, str(task)): task for task in sorted({*self.family.task_ids, *names})}

    def scored_on(self, trained_tasks: Iterable[int]) -> str:
        """Say what the score is measured on, given every task that the weights have learned from."""
        if isinstance(self.family, PromptTask):
            return self.family.scored_on(self.config.evaluator.split)
        if len(self.family.task_ids) == 1:
            return "seen episodes" if self.evaluator.scores_logs else "fresh episodes"
        unit = (
            "episodes" if isinstance(self.family, LoggedTasks) and self.family.holds_out_episodes else "tasks"
        )
        if set(trained_tasks) & set(self.split.evaluation):
            return f"seen {unit}"
        return f"validation {unit}" if self.config.evaluator.split == "validation" else f"held-out {unit}"


def assemble(
    config: RunConfig,
    to_train: bool,
    trained_for: Spec | None = None,
    world: World = ALONE,
    device: torch.device | None = None,
    earlier: EarlierTasks | None = None,
    fine_tunes: bool = False,
) -> Assembly:
    """Build the family, the untrained policy and the evaluator, and load the data if they need it.

    `trained_for` is the spec of the checkpoint that the policy will be given, if any, and `earlier` its
    tasks. The run `fine_tunes` if that checkpoint is not its own. `device` replaces the config's, for one
    rank of several.
    """
    device = device or choose_device(config.pipeline.device, "pipeline.device")
    _set_up_torch(config, device)
    family: TaskFamily = ENV_REGISTRY.build(config.env)
    dataset: Dataset = DATASET_REGISTRY.build(config.dataset, family)
    store, algorithm = None, POLICY_REGISTRY.get(config.policy.type)
    _check_medium(config, family, dataset)
    if isinstance(family, PromptTask):
        family.read(dataset, config.evaluator.split, trained_for)
    if isinstance(family, LoggedTasks):
        if algorithm.online:
            raise family.no_simulator(f"'{config.policy.type}' cannot collect. Choose an offline policy.")
        known, discrete = earlier or EarlierTasks(), algorithm.takes_discrete_actions
        store = load_logs(
            dataset, Use(config.evaluator.split, to_train, discrete, trained_for, known, fine_tunes)
        )
    elif isinstance(ids := getattr(config.dataset, "task_ids", None), Mapping):
        family.logged_names = {task: name for name, task in ids.items()}
    spec, split = family.spec, family.split(config.evaluator.split)
    if trained_for and not trained_for.categories:
        # Its networks read discrete observations as plain numbers.
        spec = replace(spec, categories=())
    check_spec(spec)
    # Weights are drawn on the CPU, so that a seed gives the same start on every device.
    torch.manual_seed(derive_seed(config.seed, "weights"))
    with weights_that_fit(algorithm.medium == "episodes"):
        policy: Policy = POLICY_REGISTRY.build(config.policy, spec).to(device)
    if isinstance(family, PromptTask):
        policy.check([*family.training_prompts, *family.scored_prompts])
    if policy.needs_task_parameters and not spec.task_size and len(family.task_ids) > 1:
        raise UserError(
            f"The policy '{config.policy.type}' is told its task, but the tasks of the env "
            f"'{config.env.type}' are not numbers. Make each a number, or a list or dict of numbers."
        )
    scoring = EVALUATOR_REGISTRY.get(config.evaluator.type)
    is_shown = policy.needs_demonstrations and scoring.shows_demonstrations
    needs_context = is_shown or scoring.needs_episodes
    context = config.evaluator.context if needs_context else None
    needs_store = context == "dataset" or (to_train and not policy.online and policy.medium == "episodes")
    if store is None and needs_store:
        store = load_checked(dataset)
    contexts = store if context in (None, "dataset", "own") else load_checked(dataset, context)
    scored = None if contexts is None else contexts.select(np.isin(contexts.task_ids, split.evaluation))
    evaluator = EVALUATOR_REGISTRY.build(config.evaluator, family, split.evaluation, scored)
    evaluator.world = world
    evaluator.check(policy)
    if store and is_shown and not scoring.scores_logs:
        _say_which_are_demonstrations(store)
    execution = choose_execution(config.pipeline, policy, device, world)
    policy.uses_cuda_graphs = execution.graph_plans
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = execution.tf32
    return Assembly(
        config, family, split, policy, evaluator, dataset, store, contexts, execution, trained_for
    )


def _say_which_are_demonstrations(store: EpisodeStore) -> None:
    without = sorted(set(store.tasks) - set(store.task_ids[store.is_prompt].tolist()))
    best = store.best_episodes
    if without and not (isinstance(best, float) and best == 1):
        _log.info(
            "%d of %d tasks have no prompt set, so their demonstrations are their best %s by return "
            "(dataset.best_episodes).",
            len(without),
            len(store.tasks),
            f"{best:.0%} of episodes"
            if isinstance(best, float)
            else "episode"
            if best == 1
            else f"{best} episodes",
        )


def _check_medium(config: RunConfig, family: TaskFamily, dataset: Dataset) -> None:
    """Refuse parts that are not all for episodes, all for text or all for images."""
    medium = POLICY_REGISTRY.get(config.policy.type).medium
    if medium != family.medium:
        raise UserError(
            f"The policy '{config.policy.type}' does not suit the env '{config.env.type}'. Set env.type to "
            f"{_ENV_FOR[medium]}, or policy.type to {_POLICY_FOR[family.medium]}."
        )
    if (scored := EVALUATOR_REGISTRY.get(config.evaluator.type).medium) != medium:
        raise UserError(f"The evaluator '{config.evaluator.type}' scores {scored}. Leave evaluator.type out.")
    if medium == "episodes" and isinstance(dataset, ImageDataset | PromptDataset):
        raise UserError(f"The dataset '{config.dataset.type}' holds no episodes. Leave dataset.type out.")


def _set_up_torch(config: RunConfig, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    reuse_freed_memory()
    if config.pipeline.threads:
        torch.set_num_threads(config.pipeline.threads)
    if torch.get_num_threads() > 1:
        yield_cores_when_crowded()
