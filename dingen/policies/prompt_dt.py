"""Prompt-DT (Xu et al., 2022): a Decision Transformer whose input begins with a demonstration."""

from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from dingen.config.base import ComponentConfig, part
from dingen.data.dataset import TrainingData
from dingen.data.store import EpisodeStore
from dingen.data.windows import Batch, Sampler, Windows
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.models.heads import MixtureHead, SquaredErrorHead
from dingen.models.prompt_transformer import PromptTransformer, Segment
from dingen.models.scalers import shown_columns
from dingen.policies.actor import Actor, Briefing
from dingen.policies.base import Policy
from dingen.policies.updates import Loss
from dingen.registry import MODEL_REGISTRY, POLICY_REGISTRY
from dingen.utils.seeds import derive_seed

_PROMPT = "prompt_"


@POLICY_REGISTRY.register("prompt_dt")
class PromptDT(Policy):
    """Prompt-DT: solves a new task from a few steps of a demonstration, with no gradient step."""

    class Config(Policy.Config):
        """Settings of `prompt_dt`."""

        model: ComponentConfig = part(MODEL_REGISTRY, "prompt_transformer", PromptTransformer)
        """The network."""
        context_length: int = Field(5, ge=1)
        """Steps of history that it sees, the present one included (K)."""
        use_prompt: bool = True
        """False gives a multi-task Decision Transformer that is never shown its task."""
        use_returns: bool = True
        """False hides the history's returns-to-go, which gives behaviour cloning. A prompt keeps its own."""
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
        head: Literal["squared_error", "mixture"] = "squared_error"
        """The paper's squared-error head, or a mixture of Gaussians that keeps different gaits apart."""
        mixture_components: int = Field(8, ge=1)
        """Gaussians in the mixture head."""
        mixture_min_std: float = Field(0.02, gt=0)
        """The least spread of a Gaussian in the mixture head, with actions in [-1, 1]."""
        lookahead: int = Field(0, ge=0)
        """Later observations that each state token also learns to predict. It helps when data is scarce."""
        lookahead_weight: float = Field(2.0, gt=0)
        """The weight of their squared error, beside the action's loss."""
        use_timesteps: bool = True
        """Whether tokens are told their step in the episode."""
        ignore_columns: list[NonNegativeInt] = Field(default_factory=list)
        """Columns of the observation to hide, such as a position that grows without bound."""
        observation_scale: float = Field(1.0, gt=0)
        """Multiplies the standardised observations. Layer norm makes large inputs look alike, so with few
        columns a smaller scale carries better to states beyond those of training."""
        return_scale: float | None = Field(None, gt=0)
        """Returns are divided by this. By default, the largest absolute return in the training data."""
        return_noise: float = Field(0.0, ge=0)
        """The spread of a random offset to each training window's scaled returns. Exact returns give away
        the task and the time, and then mislead a policy that has fallen behind its target."""
        target_return: float | None = None
        """The return that it is asked for when acting. By default, the best of the task's demonstrations;
        with no prompt, the best in the training data."""

    config: Config
    columns: Tensor
    in_prompt: Tensor
    return_scale: Tensor
    best_training_return: Tensor

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self.needs_demonstrations = config.use_prompt
        self.needs_rewards = config.use_returns
        self.register_buffer("columns", shown_columns(spec, config.ignore_columns), persistent=False)
        if not set(config.prompt_columns or ()) <= set(self.columns.tolist()):
            raise UserError(
                f"policy.prompt_columns is {config.prompt_columns}. Choose from the columns that the policy "
                f"sees: {self.columns.tolist()}."
            )
        in_prompt = torch.tensor(
            [column in (config.prompt_columns or ()) for column in self.columns.tolist()]
        )
        self.register_buffer("in_prompt", in_prompt, persistent=False)
        shown = replace(spec, observation_shape=(len(self.columns),))
        prompt = "none" if not config.use_prompt else "states" if config.prompt_columns else "steps"
        self.model: PromptTransformer = MODEL_REGISTRY.build(config.model, shown, prompt)
        future_size = config.lookahead * len(self.columns)
        self.future_head = nn.Linear(self.model.width, future_size) if future_size else None
        sizes = self.model.width, spec.action_size
        self.head = (
            MixtureHead(*sizes, config.mixture_components, config.mixture_min_std)
            if config.head == "mixture"
            else SquaredErrorHead(*sizes)
        )
        self.register_buffer("return_scale", torch.tensor(config.return_scale or 1.0))
        self.register_buffer("best_training_return", torch.tensor(0.0))

    def fit_statistics(self, data: TrainingData) -> None:
        """Set the observation statistics and the scale of returns."""
        super().fit_statistics(data)
        returns = data.episodes.returns
        self.return_scale.fill_(self.config.return_scale or np.abs(returns).max() or 1.0)
        self.best_training_return.fill_(returns.max())

    def sampler(self, data: TrainingData) -> Sampler:
        """Draw samples evenly from all tasks. Each has W windows and its own prompt, all of one task."""
        histories = Windows(
            data.episodes, self.config.context_length, self.device, lookahead=self.config.lookahead
        )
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

    def segment(self, batch: Batch, prefix: str = "") -> Segment:
        """Scale raw steps. Training and acting, history and prompt all pass through here, once."""
        states = self._states(batch[prefix + "observations"])
        returns = batch[prefix + "returns_to_go"] / self.return_scale
        return Segment(
            returns if prefix or self.config.use_returns else torch.zeros_like(returns),
            states * self.in_prompt if prefix and self.config.prompt_columns else states,
            self.action_scaler(batch[prefix + "actions"]),
            batch[prefix + "timesteps"] * self.config.use_timesteps,
            batch[prefix + "mask"],
        )

    def features(self, batch: Batch) -> Tensor:
        """Return the network's output [B, W * K, D] at each state of a batch's windows."""
        prompt = self.segment(batch, _PROMPT) if self.config.use_prompt else None
        history, length = self.segment(batch), min(self.config.context_length, batch["mask"].shape[1])
        windows = Segment(*(rows.reshape(-1, length, *rows.shape[2:]) for rows in history))
        return self.model(windows, prompt).reshape(*history.mask.shape, -1)

    def loss(self, batch: Batch) -> Loss:
        """Return the head's loss, and any lookahead's, over the real steps of the history."""
        actions = torch.where(batch["mask"][..., None], self.action_scaler(batch["actions"]), 0.0)
        if self.config.return_noise:
            returns = batch["returns_to_go"].unflatten(1, (self.config.windows_per_prompt, -1))
            offsets = torch.randn_like(returns[..., :1]) * self.config.return_noise * self.return_scale
            batch = batch | {"returns_to_go": (returns + offsets).flatten(1)}
        features = self.features(batch)
        terms = self.head.loss(features, actions)
        if self.future_head is not None:
            real = batch["future_mask"][..., None]
            future = torch.where(real, self._states(batch["future_observations"]), 0.0)
            errors = (self.future_head(features).view(future.shape) - future).square() * real
            terms = terms + self.config.lookahead_weight * errors.mean((-2, -1))
        return Loss.mean(terms, batch["mask"])

    def actor(self, briefing: Briefing) -> Actor:
        """Return an actor that keeps one prompt for each environment."""
        return PromptActor(self, briefing)

    def _states(self, observations: Tensor) -> Tensor:
        flat = self.observation_scaler(observations).flatten(-len(self.spec.observation_shape))
        return flat[..., self.columns] * self.config.observation_scale


def _joined(windows: Batch, samples: int) -> Batch:
    """Lay each sample's windows end to end."""
    return {key: rows.reshape(samples, -1, *rows.shape[2:]) for key, rows in windows.items()}


class PromptActor(Actor):
    """Keeps the last K steps of each environment, laid out as a training batch is."""

    def __init__(self, policy: PromptDT, briefing: Briefing) -> None:
        super().__init__(policy.device)
        self._policy = policy
        config, spec = policy.config, policy.spec
        shape = len(briefing.tasks), config.context_length
        self.history = {
            "observations": torch.zeros(*shape, *spec.observation_shape, device=self.device),
            "actions": torch.zeros(*shape, spec.action_size, device=self.device),
            "returns_to_go": torch.zeros(shape, device=self.device),
            "timesteps": torch.zeros(shape, dtype=torch.int64, device=self.device),
            "mask": torch.zeros(shape, dtype=torch.bool, device=self.device),
        }
        self._targets = torch.tensor(self._target_returns(briefing), dtype=torch.float32, device=self.device)
        self._steps_taken = 0
        self.prompts: Batch = {}
        self._memory = None
        if config.use_prompt and briefing.demonstrations is not None:
            segments = range(config.prompt_segments)
            tickets = [
                derive_seed(seed, "prompt", segment) for seed in briefing.seeds for segment in segments
            ]
            self.prompts = policy.draw_prompts(
                policy.prompt_windows(briefing.demonstrations),
                torch.tensor(briefing.tasks, device=self.device),
                torch.tensor(tickets, device=self.device),
            )
            with torch.no_grad():
                self._memory = policy.model.remember(policy.segment(self.prompts, _PROMPT))

    def act(self, observations: Tensor, rewards: Tensor) -> Tensor:
        """Append the present step, with its action still open, and read the action at its state."""
        begun = self.history["mask"][:, -1]
        step = {
            "observations": observations,
            "actions": torch.zeros_like(self.history["actions"][:, -1]),
            "returns_to_go": torch.where(
                begun, self.history["returns_to_go"][:, -1] - rewards, self._targets
            ),
            "timesteps": torch.where(begun, self.history["timesteps"][:, -1] + 1, 0),
            "mask": torch.ones_like(begun),
        }
        self.history = {
            key: torch.cat([rows[:, 1:], step[key][:, None]], 1) for key, rows in self.history.items()
        }
        self._steps_taken += 1
        # Columns that are padding for every environment need no computing.
        recent = {key: rows[:, -self._steps_taken :] for key, rows in self.history.items()}
        policy = self._policy
        features = policy.model.newest(policy.segment(recent), self._memory)
        actions = policy.action_scaler.restore(policy.head.act(features))
        self.history["actions"][:, -1] = actions
        return actions

    def overrule(self, actions: Tensor) -> None:
        """Put those actions in the history."""
        self.history["actions"][:, -1] = actions

    def reset(self, which: Tensor) -> None:
        """Turn those environments' history into padding. Their prompts stay."""
        self.history["mask"][which] = False

    def _target_returns(self, briefing: Briefing) -> list[float]:
        target, store = self._policy.config.target_return, briefing.demonstrations
        if target is None and store is None:
            target = float(self._policy.best_training_return)
        if target is not None:
            return [target] * len(briefing.tasks)
        assert store is not None
        returns = store.returns
        return [returns[store.task_ids == task].max() for task in briefing.tasks]
