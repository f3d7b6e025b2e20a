"""Prompt-DT (Xu et al., 2022): a Decision Transformer whose input begins with a demonstration."""

from typing import Literal

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from dingen.data.dataset import TrainingData
from dingen.data.store import EpisodeStore
from dingen.data.windows import Batch, Sampler, Windows
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.models.prompt_transformer import PromptKind, Segment
from dingen.policies.actor import Actor, Briefing
from dingen.policies.dt import DecisionTransformer, HistoryActor
from dingen.registry import POLICY_REGISTRY
from dingen.utils.seeds import derive_seed

_PROMPT = "prompt_"


@POLICY_REGISTRY.register("prompt_dt")
class PromptDT(DecisionTransformer):
    """Prompt-DT: solves a new task from a few steps of a demonstration, with no gradient step."""

    class Config(DecisionTransformer.Config):
        """Settings of `prompt_dt`."""

        use_prompt: bool = True
        """False gives a multi-task Decision Transformer that is never shown its task."""
        prompt_length: int = Field(5, ge=1)
        """Steps in each segment of the prompt (H)."""
        prompt_segments: int = Field(1, ge=1)
        """Segments in the prompt, each drawn on its own from the task's demonstrations (J)."""
        prompt_start: Literal["random", "tail"] = "random"
        """Where a segment lies in its episode: anywhere, or always at the end."""
        prompt_columns: list[NonNegativeInt] | None = Field(None, min_length=1)
        """If set, the prompt shows these columns of the observation and nothing else. It is for data in
        which each task has a demonstrator of its own, whose style the policy would take for the task."""
        windows_per_prompt: int = Field(1, ge=1)
        """Windows of history in one training sample (W). They share its prompt, which is encoded once."""
        target_return: float | None = None
        """The return that it is asked for when acting. By default, the best of the task's demonstrations;
        with no prompt, the best in the training data."""

    config: Config
    in_prompt: Tensor

    def __init__(self, config: Config, spec: Spec) -> None:
        prompt: PromptKind = (
            "none" if not config.use_prompt else "states" if config.prompt_columns else "steps"
        )
        super().__init__(config, spec, prompt)
        self.needs_demonstrations = config.use_prompt
        if not set(config.prompt_columns or ()) <= set(self.columns.tolist()):
            raise UserError(
                f"policy.prompt_columns is {config.prompt_columns}. Choose from the columns that the policy "
                f"sees: {self.columns.tolist()}."
            )
        in_prompt = torch.tensor(
            [column in (config.prompt_columns or ()) for column in self.columns.tolist()]
        )
        self.register_buffer("in_prompt", in_prompt, persistent=False)

    def sampler(self, data: TrainingData) -> Sampler:
        """Draw samples evenly from all tasks. Each has W windows and its own prompt, all of one task."""
        histories = self.history_windows(data)
        prompts = self.prompt_windows(data.demonstrations) if self.config.use_prompt else None

        def sample(size: int) -> Batch:
            tasks = histories.even_tasks(size)
            history = _joined(histories.draw(tasks.repeat_interleave(self.config.windows_per_prompt)), size)
            return history | (self.draw_prompts(prompts, tasks) if prompts else {})

        return sample

    def prompt_windows(self, demonstrations: EpisodeStore) -> Windows:
        """Return the segments that prompts are made of."""
        whole = self.config.prompt_start == "random"
        return Windows(demonstrations, self.config.prompt_length, self.device, "whole" if whole else "tail")

    def draw_prompts(self, windows: Windows, tasks: Tensor, tickets: Tensor | None = None) -> Batch:
        """Return J segments end to end for each of `tasks` [B], as [B, J * H, ...]."""
        segments = windows.draw(tasks.repeat_interleave(self.config.prompt_segments), tickets)
        return {_PROMPT + key: rows for key, rows in _joined(segments, len(tasks)).items()}

    def prompt(self, batch: Batch) -> Segment | None:
        """Scale a batch's prompts. They keep their returns even where the history's are hidden."""
        if not self.config.use_prompt:
            return None
        segment = self.segment(batch, _PROMPT)
        return (
            segment._replace(states=segment.states * self.in_prompt)
            if self.config.prompt_columns
            else segment
        )

    def prompt_inputs(self) -> Batch:
        """Return J * H raw steps, as `draw_prompts` gives them."""
        shape, spec = (2, self.config.prompt_segments * self.config.prompt_length), self.spec
        example = {
            "observations": torch.zeros(*shape, *spec.observation_shape),
            "actions": torch.zeros(*shape, *spec.action_shape),
            "returns_to_go": torch.zeros(shape),
            "timesteps": torch.zeros(shape, dtype=torch.int64),
            "mask": torch.ones(shape, dtype=torch.bool),
        }
        return {_PROMPT + key: rows for key, rows in example.items() if self.config.use_prompt}

    def actor(self, briefing: Briefing) -> Actor:
        """Return an actor that keeps one prompt for each environment."""
        return PromptActor(self, briefing)


def _joined(windows: Batch, samples: int) -> Batch:
    """Lay each sample's windows end to end."""
    return {key: rows.reshape(samples, -1, *rows.shape[2:]) for key, rows in windows.items()}


class PromptActor(HistoryActor):
    """Draws a prompt for each environment, and encodes it once."""

    def __init__(self, policy: PromptDT, briefing: Briefing) -> None:
        super().__init__(policy, _target_returns(policy, briefing))
        self.prompts: Batch = {}
        if policy.config.use_prompt and briefing.demonstrations is not None:
            segments = range(policy.config.prompt_segments)
            tickets = [
                derive_seed(seed, "prompt", segment) for seed in briefing.seeds for segment in segments
            ]
            self.prompts = policy.draw_prompts(
                policy.prompt_windows(briefing.demonstrations),
                torch.tensor(briefing.tasks, device=self.device),
                torch.tensor(tickets, device=self.device),
            )
            with torch.no_grad():
                prompt = policy.prompt(self.prompts)
                self.memory = prompt and policy.model.remember(prompt)


def _target_returns(policy: PromptDT, briefing: Briefing) -> list[float]:
    target, store = policy.config.target_return, briefing.demonstrations
    if target is None and store is not None:
        returns = store.returns
        return [returns[store.task_ids == task].max() for task in briefing.tasks]
    return [policy.default_target()] * len(briefing.tasks)
