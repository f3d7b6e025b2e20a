"""A dataset: episodes of a scripted controller."""

import numpy as np
from pydantic import Field

import dingen
from dingen_slider.env import STRIDE


@dingen.DATASET_REGISTRY.register("slider_scripted")
class ScriptedSlider(dingen.Dataset):
    """Episodes in which the slider heads straight for the mark."""

    class Config(dingen.Dataset.Config):
        """Settings of `slider_scripted`."""

        episodes_per_task: int = Field(20, ge=1)
        """Episodes to play on each task."""

    config: Config

    def load(self) -> dingen.EpisodeStore:
        """Return episodes of all tasks. dingen keeps the held-out ones from training."""
        tasks, numbers = range(len(self.family.tasks)), range(self.config.episodes_per_task)
        return dingen.EpisodeStore.from_episodes(
            self._play(task, number) for task in tasks for number in numbers
        )

    def _play(self, task: int, seed: int) -> dingen.Episode:
        mark = self.family.tasks[task]
        env = self.family.make_env(mark)
        position, _ = env.reset(seed=1000 * task + seed)
        steps = []
        for _step in range(self.family.episode_length):
            action = np.clip((mark - position) / STRIDE, -1, 1)
            following, reward, *_ = env.step(action)
            steps.append((position, action, reward))
            position = following
        positions, actions, rewards = map(np.array, zip(*steps, strict=True))
        return dingen.Episode(positions, actions, rewards, task=task)
