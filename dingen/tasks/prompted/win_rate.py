"""The `win_rate` reward of Pref-GRPO (Wang et al., 2025), for text and images alike."""

from collections.abc import Sequence
from itertools import combinations
from typing import Annotated, Any

import numpy as np
from pydantic import Field, field_validator

from dingen.config.base import Part
from dingen.prompts import Prompt, Responses
from dingen.registry import REWARD_REGISTRY
from dingen.tasks.prompted.functions import FunctionReward, reward_section
from dingen.tasks.prompted.reward import Reward, checked_scores


@REWARD_REGISTRY.register("win_rate")
class WinRate(Reward):
    """The share of its group that a response beats, with a tie as half a win."""

    class Config(Reward.Config):
        """Settings of `win_rate`."""

        judge: Annotated[Any, Part(REWARD_REGISTRY, None)]
        """A function of `first` and `second`, which gives 1 for each pair that the first wins, 0 for the
        second and 0.5 for a tie. Or any other reward, whose higher value wins."""
        success_from: float = 0.5
        """The least value that counts as a success."""
        pairs_at_once: int = Field(256, ge=1)
        """The most pairs in one call of the function."""

        @field_validator("judge", mode="before")
        @classmethod
        def _as_section(cls, judge: Any) -> Any:
            if isinstance(judge, str):
                return {"type": judge}
            return reward_section("judge", judge)

    config: Config
    is_relative = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.judge: Reward = REWARD_REGISTRY.build(config.judge)
        self.medium = self.judge.medium
        self._is_pairwise = isinstance(self.judge, FunctionReward) and self.judge.compares

    def check(self, prompts: Sequence[Prompt], images: Any = None) -> None:
        """Let the judge check them."""
        self.judge.check(prompts, images)

    def __call__(self, batch: Responses) -> list[float]:
        """Compare every two responses of a group, and none across groups."""
        count, size, name = len(batch.prompts), batch.group_size, self.config.judge.type
        if size < 2:
            return [0.5] * count
        pairs = np.array([*combinations(range(size), 2)])
        first, second = (np.arange(0, count, size)[:, None, None] + pairs).reshape(-1, 2).T
        if self._is_pairwise:
            step = self.config.pairs_at_once
            pieces = (
                batch.versus(first[at : at + step], second[at : at + step])
                for at in range(0, len(first), step)
            )
            outcomes = np.concatenate(
                [checked_scores(name, self.judge, piece, (0, 1))[0] for piece in pieces]
            )
        else:
            values = checked_scores(name, self.judge, batch)[0]
            outcomes = (1 + np.sign(values[first] - values[second])) / 2
        wins = np.bincount(first, outcomes, count) + np.bincount(second, 1 - outcomes, count)
        return (wins / (size - 1)).tolist()
