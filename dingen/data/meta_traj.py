"""The `meta_traj` dataset: logged episodes of many tasks."""

import logging
from pathlib import Path

from pydantic import Field

from dingen.config.base import AbsolutePath
from dingen.data.dataset import Dataset
from dingen.data.formats import episode_pickles
from dingen.data.generate import Order, behaviour_data
from dingen.data.load import load_dataset
from dingen.data.store import EpisodeStore
from dingen.envs.family import Quality
from dingen.registry import DATASET_REGISTRY

_log = logging.getLogger(__name__)


@DATASET_REGISTRY.register("meta_traj")
class MetaTrajectories(Dataset):
    """Episodes of many tasks, read from files or made by the family's behaviour policy."""

    class Config(Dataset.Config):
        """Settings of `meta_traj`."""

        path: AbsolutePath | None = None
        """A file or folder of episodes. Without it the family makes its own data, which is cached."""
        quality: Quality | None = None
        """Which behaviour policy makes the data, or which of a folder's files are read. Expert if unset."""
        episodes_per_task: int = Field(20, ge=1)
        """Episodes to make for each task, to train on. Not used with `path`."""
        prompt_episodes_per_task: int = Field(5, ge=0)
        """Further episodes to make for each task, as its demonstrations. Not used with `path`."""
        further_prompt_qualities: list[Quality] = Field(default_factory=list)
        """Qualities of further demonstrations to make for the training tasks, so that the policy learns to
        read a task from poor episodes too. Not used with `path`."""
        seed: int = Field(0, ge=0)
        """Seed of the data that is made. It is apart from the run's, so that all seeds share one dataset."""

        @property
        def order(self) -> Order:
            """How much data to make."""
            return Order(self.episodes_per_task, self.prompt_episodes_per_task, self.seed)

    config: Config

    def load(self) -> EpisodeStore:
        """Return the episodes at `path`, or else the family's own."""
        if self.config.path is not None:
            return load_dataset(self.config.path, self.config.quality)
        return behaviour_data(self.family, self.config.quality or "expert", self.config.order)

    def load_quality(self, quality: Quality) -> EpisodeStore:
        """Return the folder's files of that quality if it has any, or else episodes that the family makes."""
        config = self.config
        if config.path is None and quality == (config.quality or "expert"):
            return self.load()
        if config.path is not None:
            if quality in episode_pickles.qualities(Path(config.path)):
                return load_dataset(config.path, quality)
            _log.info(
                "%s has no files marked %s, so the env's own such episodes are used.", config.path, quality
            )
        return behaviour_data(
            self.family, quality, Order(0, max(config.prompt_episodes_per_task, 1), config.seed)
        )

    def further_qualities(self) -> list[Quality]:
        """List `further_prompt_qualities`. Logged data is trained on as it is."""
        return self.config.further_prompt_qualities if self.config.path is None else []
