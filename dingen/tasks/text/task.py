"""The `prompts` env: a language model answers the dataset's prompts."""

from typing import Annotated, Any

from pydantic import Field

from dingen.config.base import Part
from dingen.errors import UserError
from dingen.prompts import TextSpec
from dingen.registry import ENV_REGISTRY, REWARD_REGISTRY
from dingen.tasks.base import RunRequest
from dingen.tasks.prompted.dataset import PromptDataset, split_prompts
from dingen.tasks.prompted.task import PromptTask


@ENV_REGISTRY.register("prompts")
class TextTask(PromptTask):
    """Answering the dataset's prompts, for a weighted sum of rewards."""

    class Config(PromptTask.Config):
        """Settings of `prompts`."""

        rewards: dict[str, Annotated[Any, Part(REWARD_REGISTRY, None)]] = Field(
            default_factory=lambda: {"numeric_answer": dict[str, Any]()}, min_length=1
        )
        """Each reward's name (`dingen -q reward`) with its settings, or with a function of your own."""

    spec_type = TextSpec
    medium = "text"
    default_evaluator = "answers"
    default_dataset = "prompts"

    def prepare_run(self, request: RunRequest) -> TextSpec:
        """Take the prompts to train on and to score, and let the rewards check them."""
        if not isinstance(dataset := request.dataset, PromptDataset):
            raise UserError(
                f"dataset.type is '{dataset.config.type}', which holds no prompts. Set it to prompts."
            )
        self.training_prompts, self.scored_prompts, prompts = split_prompts(dataset, request.split)
        self.check_rewards(prompts)
        return TextSpec()
