"""Decision Transformer (Chen et al., 2021): actions predicted from past steps and the return still wanted."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np
import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from dingen.config.base import ComponentConfig, part
from dingen.data.store import EpisodeStore
from dingen.data.training import TrainingData
from dingen.data.windows import Batch, Sampler, Windows
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.models.heads import CategoricalHead, MixtureHead, MixtureMeanHead, SquaredErrorHead
from dingen.models.observations import shown_columns
from dingen.models.sequence.prompt_transformer import PromptKind, PromptMemory, PromptTransformer, Segment
from dingen.policies.actor import Actor, Briefing, Portable, example_inputs
from dingen.policies.base import Policy
from dingen.policies.updates import Loss
from dingen.registry import MODEL_REGISTRY, POLICY_REGISTRY

Head: TypeAlias = Literal["squared_error", "mixture", "mixture_mean"]


@POLICY_REGISTRY.register("dt")
class DecisionTransformer(Policy):
    """Decision Transformer: acts as the data did when it was to earn the return that is asked for."""

    class Config(Policy.Config):
        """Settings of `dt`."""

        model: ComponentConfig = part(MODEL_REGISTRY, "prompt_transformer", PromptTransformer)
        """The network."""
        context_length: int = Field(5, ge=1)
        """Context length K: steps of history that it sees, the present one included."""
        use_returns: bool = True
        """False hides the history's returns-to-go, which gives behaviour cloning."""
        head: Head = "squared_error"
        """The paper's squared-error head, or a mixture of Gaussians that acts by its likeliest component,
        which keeps gaits apart, or by its mean. Discrete actions are always learned by cross-entropy."""
        mixture_components: int = Field(8, ge=1)
        """Gaussians in the mixture head."""
        mixture_min_std: float = Field(0.02, gt=0)
        """The least standard deviation of a Gaussian in the mixture head, with actions in [-1, 1]."""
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
        """The standard deviation of a random offset to each training window's scaled returns. Exact returns
        give away the task and the time, and then mislead a policy that has fallen behind its target."""
        target_return: float | None = None
        """The return that it is asked for when acting. By default, the best in the training data."""

    config: Config
    takes_discrete_actions = sees_images = True
    columns: Tensor
    return_scale: Tensor
    best_training_return: Tensor

    def __init__(
        self, config: Config, spec: Spec, prompt: PromptKind = "none", extra_columns: int = 0
    ) -> None:
        super().__init__(config, spec)
        self.needs_rewards = config.use_returns
        self.register_buffer("columns", shown_columns(spec, config.ignore_columns), persistent=False)
        shown = replace(
            spec, observation_shape=(len(self.columns) + extra_columns,), categories=(), cameras=()
        )
        self.model: PromptTransformer = MODEL_REGISTRY.build(config.model, shown, prompt)
        future_size = config.lookahead * len(self.columns)
        self.future_head = nn.Linear(self.model.width, future_size) if future_size else None
        self.head = _head(config, self.model.width, spec)
        self.register_buffer("return_scale", torch.tensor(config.return_scale or 1.0))
        self.register_buffer("best_training_return", torch.tensor(0.0))

    def fit_statistics(self, data: TrainingData) -> None:
        """Set the scale of returns."""
        returns = data.episodes.returns
        self.return_scale.fill_(self.config.return_scale or np.abs(returns).max() or 1.0)
        self.best_training_return.fill_(returns.max())

    def sampler(self, data: TrainingData) -> Sampler:
        """Draw windows evenly from all tasks."""
        histories = self.history_windows(data.episodes)
        return lambda size: histories.draw(histories.even_tasks(size))

    def history_windows(self, episodes: EpisodeStore) -> Windows:
        """Return the windows that it trains on."""
        config = self.config
        return Windows(episodes, config.context_length, self.device, lookahead=config.lookahead)

    def segment(self, batch: Batch, prefix: str = "") -> Segment:
        """Scale raw steps. Training and acting both pass through here, once. A prefix names other steps."""
        returns = batch[prefix + "returns_to_go"] / self.return_scale
        return Segment(
            returns if prefix or self.config.use_returns else torch.zeros_like(returns),
            self._shown(batch[prefix + "observations"]),
            self.action_scaler(batch[prefix + "actions"]),
            batch[prefix + "timesteps"] * self.config.use_timesteps,
            batch[prefix + "mask"],
        )

    def prompt(self, batch: Batch) -> Segment | None:
        """Return the steps that come before each sample's history, if any do."""
        return None

    def features(self, batch: Batch) -> Tensor:
        """Return the network's output [B, W * K, D] at each state of a sample's W windows."""
        history, length = self.segment(batch), min(self.config.context_length, batch["mask"].shape[1])
        windows = Segment(*(rows.reshape(-1, length, *rows.shape[2:]) for rows in history))
        return self.model(windows, self.prompt(batch)).reshape(*history.mask.shape, -1)

    def loss(self, batch: Batch) -> Loss:
        """Return the action loss, plus any lookahead loss, over the real steps of the history."""
        actions = torch.where(batch["mask"][..., None], self.action_scaler(batch["actions"]), 0.0)
        if self.config.return_noise:
            returns = batch["returns_to_go"].unflatten(1, (-1, self.config.context_length))
            offsets = torch.randn_like(returns[..., :1]) * self.config.return_noise * self.return_scale
            batch = batch | {"returns_to_go": (returns + offsets).flatten(1)}
        features = self.features(batch)
        terms = self.head.loss(features, actions)
        if self.future_head is not None:
            errors = self.lookahead_loss(self.future_head(features), batch)
            terms = terms + self.config.lookahead_weight * errors
        return Loss.mean(terms, batch["mask"])

    def lookahead_loss(self, predicted: Tensor, batch: Batch) -> Tensor:
        """Return each step's mean squared error [B, K] on the observations that follow it."""
        real = batch["future_mask"][..., None]
        future = torch.where(real, self._shown(batch["future_observations"]).detach(), 0.0)
        return ((predicted.view(future.shape) - future).square() * real).mean((-2, -1))

    def actor(self, briefing: Briefing) -> Actor:
        """Return an actor that asks every environment for the target return."""
        return TrajectoryActor(self, [self.default_target()] * len(briefing.tasks))

    def newest_action(self, history: Batch, memory: PromptMemory | None) -> Tensor:
        """Return the raw action at the last state of each history."""
        return self.action_scaler.restore(self.head.act(self.model.newest(self.segment(history), memory)))

    def prompt_inputs(self) -> Batch:
        """Return an example of the prompt that an exported policy takes, if it takes one."""
        return {}

    def portable(self) -> Portable:
        """Pack the history into one array of floats, which is all zeros when an episode begins."""
        spec, prompt_inputs = self.spec, self.prompt_inputs()
        sizes = [math.prod(spec.observation_shape), *spec.action_shape, 1, 1, 1]

        def step(
            observations: Tensor, rewards: Tensor, targets: Tensor, memory: Tensor, *shown: Tensor
        ) -> tuple[Tensor, Tensor]:
            states, actions, returns, timesteps, mask = memory.split(sizes, -1)
            history = {
                "observations": states.unflatten(-1, spec.observation_shape),
                "actions": actions,
                "returns_to_go": returns[..., 0],
                "timesteps": timesteps[..., 0].long(),
                "mask": mask[..., 0] > 0,
            }
            history = extended(history, observations, rewards, targets)
            prompt = self.prompt(dict(zip(prompt_inputs, shown, strict=True)))
            action = self.newest_action(history, prompt and self.model.remember(prompt))
            history["actions"] = torch.cat([history["actions"][:, :-1], action[:, None]], 1)
            return action, torch.cat([rows[..., None].flatten(2).float() for rows in history.values()], -1)

        memory_shape = self.config.context_length, sum(sizes)
        inputs = example_inputs(spec, rewards=(), target_returns=(), memory=memory_shape) | prompt_inputs
        return Portable(step, inputs, ("actions", "next_memory"), {"target_return": self.default_target()})

    def default_target(self) -> float:
        """Return the return that it is asked for when nothing tells it more."""
        target = self.config.target_return
        return float(self.best_training_return) if target is None else target

    def _shown(self, observations: Tensor) -> Tensor:
        return self.states(observations)[..., self.columns] * self.config.observation_scale


def _head(
    config: DecisionTransformer.Config, width: int, spec: Spec
) -> CategoricalHead | MixtureHead | SquaredErrorHead:
    if spec.discrete and config.head == "mixture":
        raise UserError("policy.head is 'mixture', but the env's actions are discrete. Leave it out.")
    if spec.discrete or config.head == "squared_error":
        return (CategoricalHead if spec.discrete else SquaredErrorHead)(width, spec.action_size)
    mixture = MixtureHead if config.head == "mixture" else MixtureMeanHead
    return mixture(width, spec.action_size, config.mixture_components, config.mixture_min_std)


def blank_steps(spec: Spec, shape: tuple[int, int], device: torch.device | None = None) -> Batch:
    """Return raw steps [*shape, ...] that are all padding."""
    return {
        "observations": torch.zeros(*shape, *spec.observation_shape, device=device),
        "actions": torch.zeros(*shape, *spec.action_shape, device=device),
        "returns_to_go": torch.zeros(shape, device=device),
        "timesteps": torch.zeros(shape, dtype=torch.int64, device=device),
        "mask": torch.zeros(shape, dtype=torch.bool, device=device),
    }


def extended(history: Batch, observations: Tensor, rewards: Tensor, targets: Tensor) -> Batch:
    """Drop the oldest step, and append the present one with its action still open."""
    begun = history["mask"][:, -1]
    step = {
        "observations": observations,
        "actions": torch.zeros_like(history["actions"][:, -1]),
        "returns_to_go": torch.where(begun, history["returns_to_go"][:, -1] - rewards, targets),
        "timesteps": torch.where(begun, history["timesteps"][:, -1] + 1, 0),
        "mask": torch.ones_like(begun),
    }
    return {key: torch.cat([rows[:, 1:], step[key][:, None]], 1) for key, rows in history.items()}


class TrajectoryActor(Actor):
    """Keeps the last K steps of each environment, laid out as a training batch is."""

    def __init__(self, policy: DecisionTransformer, target_returns: Sequence[float]) -> None:
        super().__init__(policy.device)
        self._policy = policy
        shape = len(target_returns), policy.config.context_length
        self.history = blank_steps(policy.spec, shape, self.device)
        self.memory: PromptMemory | None = None
        """An encoded prompt for each environment, which a reset leaves alone."""
        self._targets = torch.tensor(target_returns, dtype=torch.float32, device=self.device)
        self._steps_taken = 0

    def act(self, observations: Tensor, rewards: Tensor) -> Tensor:
        """Append the present step, with its action still open, and read the action at its state."""
        self.history = extended(self.history, observations, rewards, self._targets)
        self._steps_taken += 1
        # Columns that are padding for every environment need no computing.
        recent = {key: rows[:, -self._steps_taken :] for key, rows in self.history.items()}
        actions = self._policy.newest_action(recent, self.memory)
        self.history["actions"][:, -1] = actions
        return actions

    def overrule(self, actions: Tensor) -> None:
        """Put those actions in the history."""
        self.history["actions"][:, -1] = actions

    def reset(self, which: Tensor) -> None:
        """Turn those environments' history into padding."""
        self.history["mask"][which] = False
