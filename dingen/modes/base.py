"""The base class of modes. It does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dingen.config.base import Component
from dingen.config.schema import RunConfig
from dingen.run.result import Result
from dingen.train.settings import TrainSettings


@dataclass(frozen=True)
class Job:
    """One seed's work."""

    config: RunConfig
    run_dir: Path | None = None
    resume: bool = False
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """What the command changed in the config that it named."""


class Pipeline(Component):
    """A mode of the command line."""

    kind = "pipeline"

    class Config(TrainSettings):
        """Settings of every mode."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def check(self, jobs: list[Job]) -> None:
        """Raise UserError for what can be known to fail before the first job starts."""

    def run(self, job: Job) -> Result:
        """Do one job."""
        raise self.not_written("run")
