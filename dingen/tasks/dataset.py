"""The base class of all datasets, and the `file` dataset."""

from typing import Any, ClassVar

from dingen.config.base import AbsolutePath, Component
from dingen.registry import DATASET_REGISTRY


class TaskData(Component):
    """What the `dataset` section builds. Only the task that it is built for, its `family`, reads it."""

    kind = "dataset"
    is_collectable: ClassVar[bool] = False
    """Whether `-m collect` writes to its `path`."""

    def __init__(self, config: Any, family: Any) -> None:
        self.config = config
        self.family = family

    def fingerprint(self) -> str:
        """Return text that changes when the data does."""
        raise self.not_written("fingerprint")


@DATASET_REGISTRY.register("file")
class DataFile(TaskData):
    """A path that a plugin's own kind of task reads."""

    class Config(TaskData.Config):
        """Settings of `file`."""

        path: AbsolutePath | None = None
        """The file or folder."""
