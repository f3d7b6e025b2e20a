"""Belief, dingen's own method: infer the task by likelihood, and act by offline RL. See docs/belief.md."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from dingen.config.base import ComponentConfig, part
from dingen.data.selection import good_episodes, headroom, task_marks
from dingen.data.store import EpisodeStore
from dingen.data.training import TrainingData
from dingen.data.transitions import Transitions, transition_counts
from dingen.data.windows import Batch, Sampler
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.models.base import VectorModel
from dingen.models.context.task_model import Scaled, TaskModel
from dingen.models.critics import frozen_copy
from dingen.models.heads import CategoricalHead, MixtureMeanHead
from dingen.models.scalers import Standardizer
from dingen.policies.actor import Actor, Briefing
from dingen.policies.base import Policy
from dingen.policies.context_actor import ContextActor, demonstrated_steps
from dingen.policies.meta.from_logs import AnnealedLearning, LogSettings, length_for
from dingen.policies.meta.searching import SearchingActor
from dingen.policies.meta.task_learning import TASK_LEARNING_RATE, TaskLearning, TaskPosterior, gumbel_noise
from dingen.policies.offline.iql import expectile_error
from dingen.policies.updates import Loss, Stage, Target, Update
from dingen.registry import MODEL_REGISTRY, POLICY_REGISTRY
from dingen.utils.densities import size_tracking

_USUAL_LENGTH = 7000
_TASKS_SHARE = 0.3
_STEPS_FOR_A_CHART = 24
_FEATURES, _COMPONENTS, _LEAST_STD = 64, 4, 0.08
_TARGET_RATE = 0.05
# A reward of one standard deviation for ever is worth this, whatever the discount.
_VALUE_SCALE = 4.0
_LARGEST_LOG_WEIGHT = 3.0
_POOR_EPISODE_WEIGHT = 0.3
_RELABELLED_WEIGHT = 0.2
# β for each standard deviation of reward that the best episodes gain on the mean in a step, and its bounds.
_BETA_PER_HEADROOM = 8.0
_LEAST_BETA, _MOST_BETA = 0.1, 1.5
_SEARCH_STD, _SEARCHED_ACTIONS, _SEARCH_SHARPNESS = 0.2, 64, 10.0
_HEADROOM_FOR_SEARCH = 0.1
_NEIGHBOURHOOD = 0.25
_SPARSE_SHARE = 0.1


class BeliefLearning(AnnealedLearning):
    """How the learner optimises a policy. The optimiser is AdamW."""

    batch_size: int = Field(256, ge=1)
    """Samples in one training iteration."""
    learning_rate: float = Field(2e-3, gt=0)
    """The learning rate at the end of the warm-up. The task model has a rate of its own."""


@POLICY_REGISTRY.register("belief")
class Belief(Policy):
    """Belief: infers its task from its own first steps, and learns by offline RL to pass its logs."""

    class Config(LogSettings, Policy.Config):
        """Settings of `belief`."""

        learn: BeliefLearning = Field(default_factory=BeliefLearning)
        """How it is optimised."""
        model: ComponentConfig = part(MODEL_REGISTRY, "mlp", VectorModel)
        """The network of the value function, and of the actor below its head."""
        task_model: ComponentConfig = part(MODEL_REGISTRY, "task_model", TaskModel)
        """The model of rewards and dynamics that tasks are inferred under."""
        discount: float | None = Field(None, ge=0, lt=1)
        """Discount γ. By default 1 - 1 / (1.5 √T), where T is the length of the longest episode."""
        expectile: float = Field(0.7, gt=0, lt=1)
        """Expectile τ of the value loss. 0.5 gives the logs' value, and near 1 that of their best steps."""
        inverse_temperature: float | None = Field(None, ge=0)
        """β in the weight exp(β A) of a cloned action, with the advantage A in units of its mean size. 0 is
        plain cloning. By default it is from 0.1 to 1.5, by how far the best episodes lie above the rest."""
        relabel_share: float = Field(0.5, ge=0, le=1)
        """The share of each batch that the task model relabels to other tasks."""
        search_spread: float | None = Field(None, ge=0)
        """The standard deviation, in [-1, 1], of the actions around the actor's that the task model tries
        when acting. 0 turns that off. By default 0.2, or 0 for logs with terminations or little headroom."""
        sparse_rewards: bool | None = None
        """Whether it searches for its reward, trying one task after another. By default it does if a tenth
        of the logged rewards or more are exactly the lowest."""

    config: Config
    discount: Tensor
    inverse_temperature: Tensor
    search_spread: Tensor
    search_offsets: Tensor
    reward_floor: Tensor
    floor_share: Tensor
    default_evaluator = "adaptation"
    run_defaults: ClassVar = {"pipeline.eval_freq": 0, "pipeline.save_freq": 2000}
    takes_discrete_actions = True
    needs_demonstrations = needs_rewards = adapts = True

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        if spec.discrete and config.search_spread:
            raise UserError("policy.search_spread is set, but the env's actions are discrete. Leave it out.")
        self.reward_scaler = Standardizer(())
        self.task_model: TaskModel = MODEL_REGISTRY.build(config.task_model, spec)
        self.tasks = TaskLearning(self, self.task_model, self.reward_scaler)
        inputs = spec.observation_size + self.task_model.size
        self.actor_network = MODEL_REGISTRY.build(config.model, inputs, _FEATURES)
        self.head = (
            CategoricalHead(_FEATURES, spec.action_size)
            if spec.discrete
            else MixtureMeanHead(_FEATURES, spec.action_size, _COMPONENTS, _LEAST_STD)
        )
        self.value_network = MODEL_REGISTRY.build(config.model, inputs, 1)
        self.target_value_network = frozen_copy(self.value_network)
        self.log_advantage_size = nn.Parameter(torch.tensor(-2.0))
        self.register_buffer("discount", torch.tensor(0.0))
        self.register_buffer("inverse_temperature", torch.tensor(0.0))
        self.register_buffer("search_spread", torch.tensor(0.0))
        self.register_buffer("reward_floor", torch.tensor(0.0))
        self.register_buffer("floor_share", torch.tensor(0.0))
        # The same at every step and in opposite pairs, so that acting draws nothing and leans no way.
        seeded = torch.Generator().manual_seed(0)
        offsets = torch.randn(_SEARCHED_ACTIONS // 2, spec.action_size, generator=seeded)
        self.register_buffer("search_offsets", torch.cat([offsets, -offsets]), persistent=False)

    def fit_statistics(self, data: TrainingData) -> None:
        """Set the statistics of rewards, and hide the columns that mark tasks."""
        episodes = data.episodes
        if self.config.hide_task_marks:
            self.observation_scaler.hide(task_marks(episodes))
        self.reward_scaler.fit(episodes.rewards)
        self.tasks.fit_statistics(episodes)

    def prepare(self, data: TrainingData) -> None:
        """Give each training task a vector, and take from the data what the config leaves open."""
        config, episodes = self.config, data.episodes
        self.tasks.enrol(episodes)
        discount = 1 - 1 / (1.5 * math.sqrt(episodes.lengths.max()))
        self.discount.fill_(discount if config.discount is None else config.discount)
        # Where all episodes are about as good, advantages are mostly the value function's own error.
        beta = min(max(_BETA_PER_HEADROOM * (room := headroom(episodes)), _LEAST_BETA), _MOST_BETA)
        given = config.inverse_temperature
        self.inverse_temperature.fill_(beta if given is None else given)
        # The model knows no termination, and an expert's logs do not show it what other actions do.
        can_search = room >= _HEADROOM_FOR_SEARCH and not episodes.terminated.any()
        self.search_spread.fill_(_SEARCH_STD * can_search)
        self.reward_floor.fill_(floor := float(episodes.rewards.min()))
        self.floor_share.fill_((episodes.rewards == floor).mean())

    def usual_length(self, data: TrainingData) -> int:
        """Train longer on more data."""
        return length_for(data.episodes, _USUAL_LENGTH)

    def sampler(self, data: TrainingData) -> Sampler:
        """Draw transitions evenly from all tasks: half from good episodes, and half from all."""
        usable = data.episodes.select(transition_counts(data.episodes) > 0)
        logged = Transitions(usable, self.device)
        good = Transitions(usable.select(good_episodes(usable, self.config.return_margin)), self.device)

        def sample(size: int) -> Batch:
            tasks = logged.even_tasks(size)
            first, second = good.draw(tasks[: size // 2]), logged.draw(tasks[size // 2 :])
            steps = {key: torch.cat([first[key], second[key]]) for key in first}
            is_good = torch.arange(size, device=tasks.device) < size // 2
            return steps | {"slots": self.tasks.slots(tasks), "is_good": is_good}

        return sample

    def stages(self) -> list[Stage]:
        """Train the task model, then freeze it and train the value function and the actor."""
        tasks = Update("tasks", self.tasks.loss, self.task_model.parameters(), 1, TASK_LEARNING_RATE)
        networks = self.actor_network, self.head, self.value_network
        trained = [self.log_advantage_size, *(p for network in networks for p in network.parameters())]
        target = Target(self.target_value_network, self.value_network, _TARGET_RATE)
        policy = Update("policy", self.loss, trained, targets=[target])
        return [Stage("tasks", [tasks], _TASKS_SHARE), Stage("policy", [policy], 1 - _TASKS_SHARE)]

    def loss(self, batch: Batch) -> Loss:
        """Return IQL's value loss L₂^τ(A) plus the advantage-weighted cloning loss, where A = y - V(s, z)."""
        with torch.no_grad():
            steps, logged_vectors = self.tasks.scaled(batch), self.task_model.vectors[batch["slots"]]
            imagined, uniforms = self.task_model.imagined(batch["slots"])
            is_relabelled = uniforms < self.config.relabel_share
            vectors = torch.where(is_relabelled[:, None], imagined, self.task_model.noised(batch["slots"]))
            logged = self.backup(steps, logged_vectors, batch["terminated"])
            moved = self.task_model.relabelled(steps, logged_vectors, vectors)
            moved = moved._replace(rewards=torch.where(is_relabelled, moved.rewards, steps.rewards))
            backups = self.backup(moved, vectors, batch["terminated"])
        inputs = torch.cat([steps.states, vectors], dim=1)
        advantages = backups - self.value_network(inputs).squeeze(1)
        value_loss = expectile_error(advantages, self.config.expectile)
        weights = self.cloning_weights(advantages.detach(), backups - logged, is_relabelled, batch["is_good"])
        actor_loss = weights * self.head.loss(self.actor_network(inputs).relu(), steps.actions)
        terms = value_loss + actor_loss + size_tracking(self.log_advantage_size, advantages)
        return Loss.mean(terms, value_loss=value_loss.detach().mean(), actor_loss=actor_loss.detach().mean())

    def backup(self, steps: Scaled, vectors: Tensor, terminated: Tensor) -> Tensor:
        """Return the TD target y = r + γ V(s', z) [B], in the value function's units."""
        next_values = self.target_value_network(torch.cat([steps.next_states, vectors], dim=1)).squeeze(1)
        # Rewards are centred, so the zeros that follow a termination are not worth zero.
        after_the_end = _VALUE_SCALE * self.reward_scaler(torch.zeros_like(self.discount))
        future = torch.where(terminated, after_the_end, next_values)
        return (1 - self.discount) * _VALUE_SCALE * steps.rewards + self.discount * future

    def cloning_weights(
        self, advantages: Tensor, gains: Tensor, is_relabelled: Tensor, is_good: Tensor
    ) -> Tensor:
        """Return each action's weight [B].

        `gains` is how much more a step is worth to its new task than to its own. One that serves its new task
        worse lies off that task's path, where the actor has no need to fit.
        """
        size = self.log_advantage_size.detach().exp()
        beta = self.inverse_temperature
        weights = (beta * advantages / size).clamp(max=_LARGEST_LOG_WEIGHT).exp()
        hindsight = _RELABELLED_WEIGHT * beta * (gains / size - 1).clamp(max=1).exp()
        weights = weights * torch.where(is_relabelled, hindsight, 1.0)
        return weights * torch.where(is_good, 1.0, _POOR_EPISODE_WEIGHT)

    def act_on(self, observations: Tensor, vectors: Tensor, std: float = 0.0) -> Tensor:
        """Return raw actions [N, A] for raw observations [N, ...] in the tasks `vectors` [N, Z]."""
        states = self.states(observations)
        actions = self.head.act(self.actor_network(torch.cat([states, vectors], dim=1)).relu())
        return self.action_scaler.restore(self.searched(states, actions, vectors, std) if std else actions)

    def searched(self, states: Tensor, actions: Tensor, vectors: Tensor, std: float) -> Tensor:
        """Try actions around these [N, A] for one step of the task model, and return a mean of the best."""
        tried = (actions[:, None] + std * self.search_offsets).clamp(-1, 1)
        states = states[:, None].expand(-1, tried.shape[1], -1)
        rewards, following = self.task_model.predict(states, tried, vectors)
        steps = Scaled(*(rows.flatten(0, 1) for rows in (states, tried, rewards, following)))
        goes_on = torch.zeros_like(steps.rewards, dtype=torch.bool)
        backups = self.backup(steps, vectors.repeat_interleave(tried.shape[1], 0), goes_on).view_as(rewards)
        weights = (_SEARCH_SHARPNESS * backups / self.log_advantage_size.exp()).softmax(1)
        return (weights[..., None] * tried).sum(1)

    def actor(self, briefing: Briefing) -> Actor:
        """Return an actor that infers each environment's task as it goes."""
        given = self.config.search_spread
        std = 0.0 if self.spec.discrete else float(self.search_spread) if given is None else given
        choose, is_sparse = partial(self.act_on, std=std), self.config.sparse_rewards
        if is_sparse is None:
            is_sparse = bool(self.floor_share >= _SPARSE_SHARE)
        if is_sparse:
            return SearchingActor(briefing, self.tasks, self.reward_floor, choose, self.values)
        return BeliefActor(self.device, briefing, self.tasks, choose)

    def values(self, observations: Tensor, vectors: Tensor) -> Tensor:
        """Return V [N, C] of raw observations [N, ...] under each of the tasks `vectors` [C, Z]."""
        inputs = (
            torch.cat([state.expand(len(vectors), -1), vectors], 1) for state in self.states(observations)
        )
        return torch.stack([self.value_network(rows).squeeze(1) for rows in inputs])

    def task_vectors(
        self, demonstrations: EpisodeStore, tasks: Sequence[int], seeds: Sequence[int]
    ) -> Tensor:
        """Return the z [N, Z] that a few steps of these tasks' demonstrations point to."""
        actor = BeliefActor(self.device, Briefing(tasks, seeds), self.tasks, self.act_on)
        if steps := demonstrated_steps(demonstrations, tasks, self.device, _STEPS_FOR_A_CHART):
            actor.observe(steps)
        return actor.task_vectors()


class BeliefActor(ContextActor):
    """Plays for a task that is likely, and changes its mind when the evidence does."""

    def __init__(
        self,
        device: torch.device,
        briefing: Briefing,
        tasks: TaskLearning,
        choose: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        super().__init__(device, briefing)
        self._choose, self._posterior = choose, TaskPosterior(tasks, len(briefing.seeds))
        self._noise = gumbel_noise(briefing.seeds, self._posterior.candidates)

    def observe(self, steps: Batch) -> None:
        """Update the posterior."""
        self._posterior.observe(steps)

    def forget(self, which: Tensor) -> None:
        """Go back to the prior."""
        self._posterior.forget(which)

    def task_vectors(self) -> Tensor:
        """Return z [N, Z]: the posterior mean in the neighbourhood of one draw from the posterior.

        The mean over all would lie between rival explanations, where it fits neither.
        """
        drawn = (self._posterior.logits() + self._noise).argmax(1)
        return self._posterior.mean_near(self._posterior.candidates[drawn], _NEIGHBOURHOOD)

    def decide(self, observations: Tensor) -> Tensor:
        """Act as is best for the inferred task."""
        return self._choose(observations, self.task_vectors())
