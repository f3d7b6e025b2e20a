"""The `meta_traj` dataset: logged episodes of one task or many."""

import logging
from dataclasses import replace
from typing import Literal

from pydantic import Field, field_validator

from dingen.data.finding.folders import qualities
from dingen.data.finding.names import PathOrId, locate
from dingen.data.load import read_dataset
from dingen.data.store import EpisodeStore
from dingen.envs.family import DataQuality, EnvFamily, Quality, simulator_of
from dingen.errors import UserError
from dingen.registry import DATASET_REGISTRY
from dingen.tasks.episodes.dataset import Dataset
from dingen.tasks.episodes.generate import Order, behaviour_data

_log = logging.getLogger(__name__)


@DATASET_REGISTRY.register("meta_traj")
class MetaTrajectories(Dataset):
    """Episodes of one task or many, read from files or made by the family's behaviour policy."""

    class Config(Dataset.Config):
        """Settings of `meta_traj`."""

        path: PathOrId | None = None
        """A file, a folder of files, a D4RL id or a Minari id. Without it the family makes its own data,
        which is cached."""
        horizon: int | None = Field(None, ge=1)
        """The time limit of an episode, for files that do not mark it."""
        columns: dict[str, str | list[str] | None] = Field(default_factory=dict)
        """Which columns or keys hold each part of a step, as in {observations: [x, y], reward: score}."""
        task_ids: dict[str, int] | Literal["sorted"] | None = None
        """Which of the env's tasks each name in the data stands for, as in {left: 0, right: 1}. Names that
        the env knows, and such as task_3, need no entry. "sorted" numbers the names in sorted order."""
        quality: DataQuality | None = None
        """Which behaviour policy makes the data, or which of a folder's files are read. Expert if unset.
        Mixed episodes improve from random to expert, as a learner's do."""
        best_episodes: int | float = 0.2
        """Where a task has no prompt set, its demonstrations are its best episodes by return: a count such
        as 3, or a share such as 0.2. The share 1.0 takes them all."""
        episodes_per_task: int = Field(20, ge=1)
        """Episodes to make for each task, to train on. Not used with `path`."""
        prompt_episodes_per_task: int = Field(5, ge=0)
        """Further episodes to make for each task, as its demonstrations. Not used with `path`, nor for
        mixed data."""
        further_prompt_qualities: list[Quality] = Field(default_factory=list)
        """Qualities of further demonstrations to make for the training tasks, so that the policy learns to
        read a task from poor episodes too. Not used with `path`."""
        seed: int = Field(0, ge=0)
        """Seed of the data that is made. It is apart from the run's, so that all seeds share one dataset."""

        @field_validator("best_episodes")
        @classmethod
        def _count_or_share(cls, best: float) -> float:
            if best <= 0 or (isinstance(best, float) and best > 1):
                raise ValueError(f"is {best}. Give a count such as 3, or a share above 0 and up to 1.0.")
            return best

        @property
        def order(self) -> Order:
            """How much data to make."""
            return Order(self.episodes_per_task, self.prompt_episodes_per_task, self.seed)

    config: Config
    is_collectable = True

    def load(self) -> EpisodeStore:
        """Return the episodes at `path`, or else the family's own."""
        if self.config.path is not None:
            return self._read(self.config.path, self.config.quality)
        store = behaviour_data(self.family, self.config.quality or "expert", self.config.order)
        return replace(store, best_episodes=self.config.best_episodes)

    def load_quality(self, quality: Quality) -> EpisodeStore:
        """Return the folder's files of that quality if it has any, or else episodes that the family makes."""
        config = self.config
        if config.path is None and quality == (config.quality or "expert"):
            return self.load()
        if config.path is not None:
            if quality in qualities(locate(config.path)):
                return self._read(config.path, quality)
            try:
                simulator_of(self.family, "").behaviour(quality)
            except UserError:
                lack = f"no {quality} policy" if isinstance(self.family, EnvFamily) else "no simulator"
                raise UserError(
                    f"evaluator.context is {quality}, but {config.path} has no files named as "
                    f"FAMILY-TASK-{quality}, and the env '{self.family.config.type}' has {lack}. "
                    "Add those files, or leave evaluator.context out."
                ) from None
            _log.info(
                "%s has no files marked %s, so the env's own such episodes are used.", config.path, quality
            )
        return behaviour_data(
            self.family, quality, Order(0, max(config.prompt_episodes_per_task, 1), config.seed)
        )

    def further_qualities(self) -> list[Quality]:
        """List `further_prompt_qualities`. Logged data is trained on as it is."""
        return self.config.further_prompt_qualities if self.config.path is None else []

    def _image_size(self) -> int | None:
        """A policy with no encoder needs images in the env's own size."""
        if viewing := getattr(self.family, "viewing", None):
            return viewing.image_size
        whole = self.family.with_whole_images().spec if isinstance(self.family, EnvFamily) else None
        return whole.layout.image_size if whole and whole.cameras else None

    def _read(self, path: str, quality: DataQuality | None) -> EpisodeStore:
        store = read_dataset(path, quality, self.config.horizon, self.config.columns, self._image_size())
        return replace(store, best_episodes=self.config.best_episodes)
