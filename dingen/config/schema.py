"""The top level of a config."""

import re
from typing import Annotated, Any

from pydantic import Field

from dingen.config.base import Part, Section, part
from dingen.registry import (
    COLLECTOR_REGISTRY,
    DATASET_REGISTRY,
    ENV_REGISTRY,
    EVALUATOR_REGISTRY,
    HOOK_REGISTRY,
    LOGGER_REGISTRY,
    PIPELINE_REGISTRY,
    POLICY_REGISTRY,
)

LENGTH_KEYS = "pipeline.train_iter", "pipeline.env_step"


class RunConfig(Section):
    """A whole config, with every default filled in. Each part has the type of its component's `Config`."""

    exp_name: str = Field("experiment", min_length=1)
    """Names the run, and its folder under runs/."""
    seed: int = Field(0, ge=0)
    """Decides the initial weights, the batches and the evaluation episodes."""
    env: Any = part(ENV_REGISTRY, None)
    """The task: a family of environments, logs, text or images."""
    dataset: Any = part(DATASET_REGISTRY, "meta_traj")
    """The task's data."""
    collector: Any = part(COLLECTOR_REGISTRY, "replay", optional=True)
    """The source of batches: dataset, replay, mixed, on_policy or groups. By default the policy's own."""
    policy: Any = part(POLICY_REGISTRY, None)
    """The algorithm."""
    evaluator: Any = part(EVALUATOR_REGISTRY, "meta")
    """How the policy is scored."""
    pipeline: Any = part(PIPELINE_REGISTRY, "serial_pipeline")
    """The length of the run, its schedule and its device."""
    hooks: dict[str, Annotated[Any, Part(HOOK_REGISTRY, None)]] = Field(default_factory=dict)
    """Further hooks: each one's registered name, with its settings."""
    loggers: dict[str, Annotated[Any, Part(LOGGER_REGISTRY, None)]] = Field(default_factory=dict)
    """Where the metrics go besides metrics.jsonl and TensorBoard: each logger's name, with its settings."""

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON values, as config.json and checkpoints hold them."""
        return self.model_dump(mode="json")

    @property
    def folder_name(self) -> str:
        """The experiment's name, made safe for one folder's name."""
        return re.sub(r"[^\w.-]+", "_", self.exp_name).strip("._")[:100] or "experiment"
