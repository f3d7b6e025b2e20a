"""What control and logs share: a dataset of episodes, and policies that act."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dingen.config.schema import RunConfig
from dingen.data.store import EpisodeStore
from dingen.data.training import TrainingData, digest_of_store, require_rewards
from dingen.envs.family import Quality
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.registry import COLLECTOR_REGISTRY, CONFIG_REGISTRY, EVALUATOR_REGISTRY
from dingen.run.evaluation import Evaluation
from dingen.tasks.base import Feed, RunRequest, Split
from dingen.tasks.dataset import TaskData
from dingen.tasks.episodes.dataset import Dataset, load_checked
from dingen.tasks.episodes.splits import NamedTasks
from dingen.utils.limits import MOST_CATEGORIES

if TYPE_CHECKING:
    from dingen.data.windows import Sampler
    from dingen.policies.base import Policy
    from dingen.tasks.evaluator import Evaluator

_log = logging.getLogger(__name__)


@dataclass
class RunEpisodes:
    """What one run has loaded."""

    split: Split
    store: EpisodeStore | None = None
    """Every task's episodes, if the run needs them."""
    shown: EpisodeStore | None = None
    """Every task's episodes of the kind that the evaluator shows the policy, if it shows any."""
    training: TrainingData | None = None


class EpisodeTask(NamedTasks):
    """Tasks in which a policy acts. A subclass writes `prepare_run`, `task_ids` and `fitted_episodes`."""

    spec_type = Spec
    medium = "episodes"
    default_evaluator = "meta"
    default_dataset = "meta_traj"
    run_episodes: RunEpisodes

    def fitted_episodes(self, store: EpisodeStore, dataset: Dataset, quality: Quality | None) -> EpisodeStore:
        """Return loaded episodes with this family's task ids, or raise UserError if they do not fit it."""
        raise self.not_written("fitted_episodes")

    def _prepare_episodes(self, request: RunRequest, spec: Spec) -> Spec:
        """Split the tasks. Their episodes are loaded once the policy is known to need them."""
        require_episodes(request.dataset)
        self.run_episodes = RunEpisodes(self.split(request.split))
        if request.trained_for and not request.trained_for.categories:
            # Its networks read discrete observations as plain numbers.
            spec = replace(spec, categories=())
        _check_spec(spec)
        return spec

    def build_evaluator(self, request: RunRequest, policy: "Policy") -> "Evaluator":
        """Load the episodes that the run needs, and give the evaluator those of the scored tasks."""
        config, loaded = request.config, self.run_episodes
        if policy.needs_task_parameters and not policy.spec.task_size and len(self.task_ids) > 1:
            raise UserError(
                f"The policy '{config.policy.type}' is told its task, but the tasks of the env "
                f"'{config.env.type}' are not numbers. Make each a number, or a list or dict of numbers."
            )
        scoring, tasks = EVALUATOR_REGISTRY.get(config.evaluator.type), loaded.split.evaluation
        is_shown = policy.needs_demonstrations and scoring.shows_demonstrations
        context = config.evaluator.context if is_shown or scoring.needs_episodes else None
        trains_on_logs = request.source and COLLECTOR_REGISTRY.get(request.source.type).reads_logs
        if loaded.store is None and (context == "dataset" or trains_on_logs):
            loaded.store = load_checked(request.dataset)
        is_logged = context in (None, "dataset", "own")
        contexts = loaded.store if is_logged else load_checked(request.dataset, context)
        loaded.shown = contexts if is_shown else None
        replayed = contexts if scoring.scores_logs and (policy.needs_rewards or policy.adapts) else None
        for store in (loaded.store if trains_on_logs else None, loaded.shown, replayed):
            if store and policy.learns_from_rewards:
                require_rewards(store, f"the policy '{config.policy.type}'", "Choose bc or diffusion_bc.")
        if loaded.store and is_shown and not scoring.scores_logs:
            _say_which_are_demonstrations(loaded.store)
        scored = None if contexts is None else contexts.select(np.isin(contexts.task_ids, tasks))
        return EVALUATOR_REGISTRY.build(config.evaluator, self, tasks, scored)

    def training_feed(self, request: RunRequest, policy: "Policy", is_new: bool) -> Feed:
        """Also say which tasks the logs really have, and how long the policy would train on them."""
        feed, config = super().training_feed(request, policy, is_new), request.config
        if data := self.run_episodes.training:
            tasks = feed.tasks if feed.source.is_online else data.episodes.tasks
            return replace(feed, tasks=tasks, usual_length=policy.usual_length(data))
        if getattr(config.dataset, "path", None) and config.policy.init_from not in CONFIG_REGISTRY.names():
            _log.warning(
                "dataset.path is not learned from, since '%s' learns online. To %s.",
                config.policy.type,
                "mix it in, set collector.type=mixed"
                if "mixed" in policy.sources
                else "pre-train on it, name a zoo config in policy.init_from",
            )
        policy.fit_to_bounds(request.trained_for)
        return feed

    def training_sampler(self, request: RunRequest, policy: "Policy", is_new: bool) -> "Sampler":
        """Fit the policy to the training tasks' episodes, and return its sampler."""
        from dingen.sources.dataset import placed_sampler

        loaded, dataset = self.run_episodes, request.dataset
        assert loaded.store is not None
        further = [load_checked(dataset, quality) for quality in dataset.further_qualities()]
        loaded.training = data = TrainingData.of(loaded.store, loaded.split.train, further)
        policy.fit_to_logs(data, is_new)
        _warn_of_logs_that_teach_little(policy, data.episodes)
        return placed_sampler(policy, data, request.config.pipeline.data_on_device)

    def training_fingerprint(self) -> str:
        """Cover the training tasks' episodes, if any are learned from."""
        return self.run_episodes.training.fingerprint() if self.run_episodes.training else ""

    def data_checksum(self) -> str | None:
        """Cover every task's episodes, since held-out ones are shown or scored against."""
        return None if self.run_episodes.store is None else digest_of_store(self.run_episodes.store)

    def scored_on(self, request: RunRequest, trained_tasks: Sequence[int], unit: str = "tasks") -> str:
        """Call nothing held out that the weights have learned from."""
        if len(self.task_ids) == 1:
            scores_logs = EVALUATOR_REGISTRY.get(request.config.evaluator.type).scores_logs
            return "seen episodes" if scores_logs else "fresh episodes"
        if set(trained_tasks) & set(self.run_episodes.split.evaluation):
            return f"seen {unit}"
        return f"validation {unit}" if request.split == "validation" else f"held-out {unit}"

    def annotated(self, evaluation: Evaluation, policy: "Policy") -> Evaluation:
        """Add the tasks' names, and charts of what the policy infers from their demonstrations."""
        from dingen.tasks.episodes.charts import context_charts

        if shown := self.run_episodes.shown:
            evaluation.charts += context_charts(policy, self, shown, self.run_episodes.split)
        return evaluation.with_task_names(self.names())

    @classmethod
    def shared_with_pretraining(cls, config: RunConfig) -> tuple[str, ...]:
        """Pre-train on the run's own env and logs."""
        return "env", "dataset"

    def __getstate__(self) -> Any:
        # A worker process needs no episodes, and would get a copy of them all.
        return {name: value for name, value in vars(self).items() if name != "run_episodes"}


def require_episodes(dataset: TaskData) -> None:
    """Raise UserError for a dataset of another kind."""
    if not isinstance(dataset, Dataset):
        raise UserError(f"The dataset '{dataset.config.type}' holds no episodes. Leave dataset.type out.")


def _check_spec(spec: Spec) -> None:
    """Raise UserError for discrete spaces that are too large to be one-hot."""
    sizes = {"observations": sum(count for _, _, count in spec.categories), "actions": spec.action_size}
    for name, size in sizes.items():
        if size > MOST_CATEGORIES:
            raise UserError(
                f"The env's {name} have {size:,} discrete values, and the limit is {MOST_CATEGORIES:,}. "
                "If they are amounts, give the env a Box."
            )


def _say_which_are_demonstrations(store: EpisodeStore) -> None:
    without = sorted(set(store.tasks) - set(store.task_ids[store.is_prompt].tolist()))
    best = store.best_episodes
    if without and not (isinstance(best, float) and best == 1):
        counted = "episode" if best == 1 else f"{best} episodes"
        _log.info(
            "%d of %d tasks have no prompt set, so their demonstrations are their best %s by return "
            "(dataset.best_episodes).",
            len(without),
            len(store.tasks),
            f"{best:.0%} of episodes" if isinstance(best, float) else counted,
        )


def _warn_of_logs_that_teach_little(policy: "Policy", episodes: EpisodeStore) -> None:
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
