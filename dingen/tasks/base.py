"""The base class of tasks. It does not import torch, so that a worker that only steps envs starts quickly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeAlias

from dingen.config.base import Component
from dingen.config.schema import RunConfig
from dingen.registry import COLLECTOR_REGISTRY, EVALUATOR_REGISTRY

if TYPE_CHECKING:
    from dingen.data.windows import Sampler
    from dingen.run.evaluation import Evaluation
    from dingen.sources.base import Source
    from dingen.tasks.evaluator import Evaluator

SplitName: TypeAlias = Literal["test", "validation", "train"]
_SCORED_ON = {"test": "held-out", "validation": "validation", "train": "seen"}


@dataclass(frozen=True)
class Split:
    """The tasks that a run learns from, and those that it is scored on."""

    train: tuple[int, ...]
    evaluation: tuple[int, ...]


class SplitSettings(Component.Config):
    """Which of a family's tasks are held out."""

    test_tasks: list[int | str] | None = None
    """Ids or names of the held-out tasks. By default, the family's own."""
    train_tasks: list[int | str] | None = None
    """Ids or names of the training tasks. By default, all the others."""
    validation_tasks: list[int | str] | None = None
    """Training tasks that evaluator.split=validation sets aside. By default up to five, evenly spaced."""
    out_of_range: bool = False
    """Use the family's second split, whose held-out tasks lie beyond the range of its training tasks."""


@dataclass(frozen=True)
class EarlierTasks:
    """The tasks of the run that a checkpoint comes from."""

    trained: Sequence[int] = ()
    test: Sequence[int] = ()
    ids: Mapping[str, int] = field(default_factory=dict)
    """Each task's id by its name. It is empty for release 1, and where episodes stood in for tasks."""
    data_fingerprint: str = ""

    @classmethod
    def of(cls, progress: Mapping[str, Any]) -> Self:
        """Read a checkpoint's progress."""
        return cls(
            progress["trained_tasks"],
            progress.get("test_tasks", ()),
            progress.get("task_ids", {}),
            progress["data_fingerprint"],
        )


@dataclass(frozen=True)
class RunRequest:
    """What a run wants a task for."""

    config: RunConfig
    dataset: Any
    """What the `dataset` section has built."""
    source: Any
    """The settings of the source of batches, or None if the run only scores."""
    trained_for: Any = None
    """The spec of the checkpoint that the policy will be given, if any."""
    earlier: EarlierTasks = field(default_factory=EarlierTasks)
    fine_tunes: bool = False
    """Whether that checkpoint is another run's."""

    @property
    def split(self) -> SplitName:
        """What is scored: test, train, or validation, which is then set aside from the training data."""
        return self.config.evaluator.split


@dataclass(frozen=True)
class Feed:
    """What a run learns from."""

    source: "Source"
    tasks: list[int]
    fingerprint: str
    usual_length: int | None = None
    """The iterations that the policy would choose for this data, if it chooses."""


class Task(Component):
    """A kind of problem, which owns its data. The `env` section names it.

    A subclass sets `spec_type`, `medium` and `default_evaluator`, and writes `prepare_run`,
    `training_sampler` and `training_fingerprint`.
    """

    kind = "env"
    spec_type: ClassVar[type]
    """A dataclass of JSON values, from which a policy is built. Checkpoints keep it."""
    medium: ClassVar[str]
    """Names the kind. An evaluator must have the same."""
    default_evaluator: ClassVar[str]
    default_dataset: ClassVar[str] = "file"
    scored_unit: ClassVar[str] = "samples"
    """What it holds out, as in "held-out samples"."""
    run_defaults: ClassVar[Mapping[str, Any]] = {}
    """Dotted keys of other sections, with the values that suit this task where a config gives none."""

    def __init__(self, config: Any) -> None:
        self.config = config

    def prepare_run(self, request: RunRequest) -> Any:
        """Read and split the data, once, and return the spec."""
        raise self.not_written("prepare_run")

    def training_sampler(self, request: RunRequest, policy: Any, is_new: bool) -> "Sampler":
        """Return what draws a batch of a given size from the training data, with torch's global generator.

        A policy that `is_new` has no checkpoint, so this is the place to fit its statistics.
        """
        raise self.not_written("training_sampler")

    def training_fingerprint(self) -> str:
        """Return text that changes when the training data does. A run resumes only on the same."""
        raise self.not_written("training_fingerprint")

    def training_feed(self, request: RunRequest, policy: Any, is_new: bool) -> Feed:
        """Build the source that the config chooses, which is given the training tasks alone."""
        uses_all = getattr(request.source, "all_tasks", False)
        tasks = list(self.task_ids if uses_all else self.split(request.split).train)
        source = COLLECTOR_REGISTRY.build(request.source, self, tasks, policy, request.config.seed)
        if source.reads_logs:
            source.logged = self.training_sampler(request, policy, is_new)
        return Feed(source, tasks, self.training_fingerprint())

    def build_evaluator(self, request: RunRequest, policy: Any) -> "Evaluator":
        """Return the config's evaluator. Raise UserError for a policy that does not suit this task's data."""
        return EVALUATOR_REGISTRY.build(
            request.config.evaluator, self, self.split(request.split).evaluation, None
        )

    def scored_on(self, request: RunRequest, trained_tasks: Sequence[int]) -> str:
        """Say what the score is measured on, given every task that the weights have learned from."""
        return f"{_SCORED_ON[request.split]} {self.scored_unit}"

    def data_checksum(self) -> str | None:
        """Return text that tells apart runs whose scores rest on other data, if any has been read."""
        return self.training_fingerprint()

    def annotated(self, evaluation: "Evaluation", policy: Any) -> "Evaluation":
        """Return an evaluation with what only the task can add to it."""
        return evaluation

    @property
    def task_ids(self) -> Sequence[int]:
        """The id of every task. One that is no family is task 0, and splits its data itself."""
        return (0,)

    def split(self, name: SplitName) -> Split:
        """Return the tasks to train on and those to score on."""
        return Split((0,), (0,))

    def names(self) -> dict[int, str]:
        """Return the name of each task that has one."""
        return {}

    def ids_by_name(self) -> dict[str, int]:
        """Return what a checkpoint keeps, so that other data can be matched to its tasks."""
        names = self.names()
        return {names.get(task, str(task)): task for task in sorted({*self.task_ids, *names})}

    @classmethod
    def settings_from_data(
        cls, env: Mapping[str, Any], path: str, recorded: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return defaults for its section `env`, from the settings that the dataset at `path` records."""
        return {
            key: recorded[key]
            for key in ["reference_scores"]
            if key in recorded.keys() & cls.Config.model_fields
        }

    @classmethod
    def shared_with_pretraining(cls, config: RunConfig) -> tuple[str, ...]:
        """Name the sections that an online run passes on to the zoo config that `policy.init_from` names."""
        return ()
