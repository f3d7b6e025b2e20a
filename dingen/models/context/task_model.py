"""The `task_model` model: a vector for each training task, and the rewards and dynamics given one."""

from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from dingen.envs.spec import Spec
from dingen.models.base import ContextModel, Model
from dingen.models.layers import Activation
from dingen.models.mlp import mlp
from dingen.models.scalers import Standardizer
from dingen.registry import MODEL_REGISTRY
from dingen.utils.densities import size_tracking

NEIGHBOURS = 4
_STEP_TO_NEIGHBOUR = 0.5
_HUBER_WIDTH = 0.05
_VECTOR_PENALTY = 2e-3
_FEATURE_PENALTY = 1e-3
# Far below the slope of the reward's own loss, so that it decides only where a task has no logs.
_PESSIMISM = 0.1
# A task's vector may move a prediction of the dynamics only where that is right at least 65% of the time.
_EFFECT_PENALTY = 0.3
LEAST_ERROR = 0.02
# One find has to outweigh the small errors of a long search.
_FIND_WEIGHT = 10.0


class Scaled(NamedTuple):
    """Transitions with standardised states and rewards, and actions in [-1, 1]. They share leading axes."""

    states: Tensor
    actions: Tensor
    rewards: Tensor
    next_states: Tensor


@MODEL_REGISTRY.register("task_model")
class TaskModel(ContextModel):
    """Predicts a step's reward and next state under any task vector z, and learns z for training tasks."""

    class Config(Model.Config):
        """Settings of `task_model`."""

        size: int = Field(4, ge=1)
        """The length of a task vector z."""
        width: int = Field(64, ge=1)
        """The width of the reward model's hidden layers. The dynamics model's are twice as wide."""
        head_layers: int = Field(2, ge=1)
        """Hidden layers of the reward model and of the dynamics model."""
        activation: Activation = "relu"
        """What follows each hidden layer: relu, gelu, silu, mish or tanh."""
        reward_features: int = Field(8, ge=1)
        """Linear features of a step that the reward model sees. With few, it cannot tell a task by how the
        logs of that task behave, and must use z."""
        vector_noise: float = Field(0.05, ge=0)
        """The standard deviation of the noise on z in training. It makes tasks that are alike neighbours."""
        max_tasks: int = Field(1024, ge=1)
        """The most training tasks that it has room for."""

    task_ids: Tensor
    task_count: Tensor

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__()
        self.config, self.size = config, config.size
        states, actions, width = spec.observation_size, spec.action_size, config.width
        self.vectors = nn.Parameter(0.01 * torch.randn(config.max_tasks, config.size))
        self.register_buffer("task_ids", torch.zeros(config.max_tasks, dtype=torch.int64))
        self.register_buffer("task_count", torch.tensor(0))
        self.count = 0
        """`task_count` as a plain number, so that a loss need not wait for a GPU to read it."""
        self.register_load_state_dict_post_hook(_read_count)
        self.change_scaler = Standardizer((states,))
        self.features = nn.Linear(3 * states + actions, config.reward_features, bias=False)
        activation, layers, outputs = config.activation, config.head_layers, states * (1 + config.size)
        self.reward_model = mlp(activation, [width] * layers, config.reward_features + config.size, 1)
        self.action_cost = mlp(activation, [width], actions, 1)
        self.dynamics_model = mlp(activation, [2 * width] * layers, states + actions, outputs)
        # Logs of mean absolute errors: the reward's, and each column's change with z and without.
        self.log_errors = nn.Parameter(torch.full((1 + 2 * states,), -1.0))

    def step_features(self, states: Tensor, actions: Tensor, next_states: Tensor) -> Tensor:
        """Return all that the reward model sees of a step, [..., F]."""
        changes = self.change_scaler(next_states - states)
        return self.features(torch.cat([states, next_states, changes, actions], dim=-1))

    def task_rewards(self, features: Tensor, vectors: Tensor) -> Tensor:
        """Return the part of the reward [...] that depends on the task. The leading axes broadcast."""
        first, *others = self.reward_model.layers
        assert isinstance(first, nn.Linear)
        # The first layer is applied in two parts, so that neither input is repeated for the other's axes.
        of_features, of_vectors = first.weight.split([features.shape[-1], self.size], dim=1)
        hidden = functional.linear(features, of_features, first.bias) + functional.linear(vectors, of_vectors)
        for layer in others:
            hidden = layer(hidden)
        return hidden.squeeze(-1)

    def rewards(self, states: Tensor, actions: Tensor, next_states: Tensor, vectors: Tensor) -> Tensor:
        """Return the standardised rewards [...] of these steps under the tasks `vectors` [..., Z]."""
        features = self.step_features(states, actions, next_states)
        return self.task_rewards(features, vectors) + self.action_cost(actions).squeeze(-1)

    def dynamics(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the standardised change of state with z unknown [..., S], and its slope in z [..., S, Z]."""
        size, outputs = states.shape[-1], self.dynamics_model(torch.cat([states, actions], dim=-1))
        baseline, slopes = outputs.split([size, size * self.size], dim=-1)
        return baseline, slopes.unflatten(-1, (size, self.size))

    def errors(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean absolute error of a reward and of the changes [S], and the share [S] z removes."""
        errors, size = self.log_errors.detach().exp() + LEAST_ERROR, len(self.change_scaler.mean)
        reward, with_task, without = errors.split([1, size, size])
        return reward[0], with_task, (1 - with_task / without).clamp(min=0)

    def losses(self, steps: Scaled, slots: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss of each of B transitions, of the tasks in these rows of `vectors`, and metrics."""
        exact = self.vectors[slots]
        vectors = exact + self.config.vector_noise * torch.randn_like(exact)
        reward_terms, reward_errors = self._reward_loss(steps, vectors, exact.detach())
        dynamics_terms, change_errors, baseline_errors = self._dynamics_loss(steps, vectors)
        errors = torch.cat([reward_errors[:, None], change_errors, baseline_errors], dim=1).detach()
        l2, l1 = exact.square().sum(1), self.features.weight.abs().sum()
        penalty = _VECTOR_PENALTY * l2 + _FEATURE_PENALTY * l1
        terms = reward_terms + dynamics_terms + penalty + size_tracking(self.log_errors, errors).mean(1)
        reward_error, dynamics_error = errors[:, 0].abs().mean(), change_errors.detach().abs().mean()
        return terms, {"reward_error": reward_error, "dynamics_error": dynamics_error}

    def _reward_loss(self, steps: Scaled, vectors: Tensor, exact: Tensor) -> tuple[Tensor, Tensor]:
        """Return the reward's loss and its error, both [B].

        An expert's logs never show what its steps would earn on another task, and a model could then find
        every such step good for all. So a well-paid step is presumed to pay less, the further that task is.
        """
        others = self.vectors[(torch.rand_like(steps.rewards) * self.count).long()].detach()
        both = torch.stack([vectors, others])
        predicted, under_others = self.rewards(steps.states, steps.actions, steps.next_states, both)
        excess = (under_others - steps.rewards + (others - exact).norm(dim=1)).relu() * (steps.rewards > 0)
        return _huber(predicted - steps.rewards) + _PESSIMISM * excess, predicted - steps.rewards

    def _dynamics_loss(self, steps: Scaled, vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the loss [B], and the errors [B, S] of the change of state with z and without."""
        baseline, slopes = self.dynamics(steps.states, steps.actions)
        effects = _effect(slopes, vectors)
        baseline_errors = self.change_scaler(steps.next_states - steps.states) - baseline
        errors = baseline_errors.detach() - effects
        terms = _huber(baseline_errors) + _huber(errors) + _EFFECT_PENALTY * _huber(effects)
        return terms.mean(1), errors, baseline_errors

    def surprise(self, steps: Scaled, candidates: Tensor, floor: Tensor | None = None) -> Tensor:
        """Return the negative log-likelihood [B, C] of each of B transitions under each candidate [C, Z].

        The reward's likelihood is Student's t, so that one odd step cannot rule a task out. A column of
        the state counts by how much knowing the task helps to predict it, which for most is not at all.

        Sparse rewards, which rest on a `floor`, count by their squared error. The model's usual error on them
        is near zero, and would make a slight slip beside a goal as bad as a missed goal.
        """
        reward_error, change_errors, shares = self.errors()
        features = self.step_features(steps.states, steps.actions, steps.next_states)
        task_rewards = steps.rewards[:, None] - self.action_cost(steps.actions)
        errors = self.task_rewards(features[:, None], candidates) - task_rewards
        if floor is None:
            of_rewards = 2 * ((errors / reward_error).square() / 3).log1p()
        else:
            of_rewards = errors.square() * torch.where(steps.rewards > floor, _FIND_WEIGHT, 1.0)[:, None]
        baseline, slopes = self.dynamics(steps.states, steps.actions)
        unexplained = self.change_scaler(steps.next_states - steps.states) - baseline
        distances = (unexplained[..., None] - slopes @ candidates.T).abs()
        return of_rewards + (shares / change_errors) @ distances

    def relabelled(self, steps: Scaled, source: Tensor, target: Tensor) -> Scaled:
        """Return steps of the tasks `source` [..., Z] as they would have gone under the tasks `target`."""
        shift = _effect(self.dynamics(steps.states, steps.actions)[1], target - source)
        next_states = steps.next_states + shift * self.change_scaler.std
        rewards = self.rewards(steps.states, steps.actions, next_states, target)
        return Scaled(steps.states, steps.actions, rewards, next_states)

    def predict(self, states: Tensor, actions: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """Return rewards [B, T] and next states [B, T, S] for T steps of each task `context` [B, Z]."""
        baseline, slopes = self.dynamics(states, actions)
        next_states = states + self.change_scaler.restore(baseline + _effect(slopes, context[:, None]))
        return self.rewards(states, actions, next_states, context[:, None]), next_states

    def around(self, slots: Tensor, noise: Tensor) -> Tensor:
        """Return vectors [B, Z] of tasks that might exist, near the training tasks in these rows [B].

        Each takes a random step, by standard normal `noise` [B, NEIGHBOURS], toward or away from each of its
        nearest neighbours. So where the training tasks lie on a curved surface, it stays on that surface.
        """
        known, centres = self.vectors[: self.count], self.vectors[slots]
        offsets = known - centres[:, None]
        nearest = offsets.square().sum(2).topk(min(NEIGHBOURS + 1, len(known)), largest=False).indices[:, 1:]
        steps = offsets.take_along_dim(nearest[..., None], dim=1) * noise[:, : nearest.shape[1], None]
        return centres + _STEP_TO_NEIGHBOUR * steps.sum(1)

    def noised(self, slots: Tensor) -> Tensor:
        """Return the vectors [B, Z] in these rows, with the noise of training."""
        vectors = self.vectors[slots]
        return vectors + self.config.vector_noise * torch.randn_like(vectors)

    def imagined(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Draw a task [B, Z] to relabel each of these rows' steps to, and a spare uniform number [B]."""
        draws = torch.rand(len(slots), 3, device=slots.device)
        # Half stay near their own task: its steps are likeliest to serve those, and to be mistaken for them.
        centres = torch.where(draws[:, 0] < 0.5, slots, (draws[:, 1] * self.count).long())
        return self.around(centres, torch.randn(len(slots), NEIGHBOURS, device=slots.device)), draws[:, 2]


def _read_count(model: TaskModel, _: object) -> None:
    model.count = int(model.task_count)


def _effect(slopes: Tensor, vectors: Tensor) -> Tensor:
    return (slopes * vectors[..., None, :]).sum(-1)


def _huber(errors: Tensor) -> Tensor:
    return functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=_HUBER_WIDTH)
