"""Sums of two numbers, generated."""

import random
from typing import Self

from pydantic import Field, model_validator

from dingen import DATASET_REGISTRY, Prompt, PromptDataset
from dingen.config.base import config_error


@DATASET_REGISTRY.register("addition")
class Addition(PromptDataset):
    """Asks for A + B, with the reply begun. A held-out pair is trained on in neither order."""

    class Config(PromptDataset.Config):
        """Settings of `addition`."""

        least: int = Field(100, ge=0)
        """The smallest operand."""
        greatest: int = 499
        """The largest."""
        train_size: int = Field(10_000, ge=1)
        """Problems to train on."""
        test_size: int = Field(500, ge=1)
        """Problems held out. They are the same for every seed of a run."""

        @model_validator(mode="after")
        def _has_enough_pairs(self) -> Self:
            operands = max(self.greatest - self.least + 1, 0)
            if (pairs := operands * (operands + 1) // 2) < self.train_size + self.test_size:
                raise config_error(
                    "train_size", f"and test_size need more than the {pairs} pairs. Lower them."
                )
            return self

    config: Config

    def prompts(self) -> tuple[list[Prompt], list[Prompt]]:
        """Draw distinct pairs, the held-out ones first."""
        config, generator = self.config, random.Random(0)
        pairs: dict[frozenset[int], Prompt] = {}
        while len(pairs) < config.test_size + config.train_size:
            first, second = (generator.randint(config.least, config.greatest) for _ in range(2))
            prompt = Prompt(f"What is {first} + {second}?", str(first + second), f"{first} + {second} = ")
            pairs.setdefault(frozenset((first, second)), prompt)
        prompts = list(pairs.values())
        return prompts[config.test_size :], prompts[: config.test_size]
