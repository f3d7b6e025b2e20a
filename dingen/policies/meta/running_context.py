"""MetaDiffuser's default context: z from every transition so far."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from dingen.data.selection import headroom
from dingen.data.store import EpisodeStore
from dingen.data.training import TrainingData
from dingen.data.transitions import Transitions, transition_counts
from dingen.data.windows import Batch
from dingen.errors import UserError
from dingen.models.context.task_encoder import TaskEncoder
from dingen.models.context.task_model import LEAST_ERROR
from dingen.models.scalers import Standardizer
from dingen.policies.actor import Actor, Briefing
from dingen.policies.context_actor import ContextActor, demonstrated_steps
from dingen.policies.meta.task_learning import TASK_LEARNING_RATE, TaskLearning, TaskPosterior
from dingen.policies.planner import DiffusionPlanner
from dingen.policies.updates import Loss, Update
from dingen.utils.densities import size_tracking

# MetaDiffuser.plan: (observations, z, noise, whether each z is known) -> actions, observations
Plan: TypeAlias = Callable[[Tensor, Tensor | None, Tensor, Tensor | None], tuple[Tensor, Tensor]]

_CONTEXT = "context_"
_STEP = "step_"
_ENCODER_EVERY = 3
_NUDGE = 0.3
_AMPLE_HEADROOM = 0.2
_PRIOR_WIDTH = 0.5
_LEAST_SLOPE = 0.005


class RunningContext:
    """z is encoded from every transition so far, by an encoder that cannot tell who made them."""

    def __init__(
        self, policy: DiffusionPlanner, model: TaskEncoder, reward_scaler: Standardizer, length: int
    ) -> None:
        self._policy, self._model, self._length = policy, model, length
        self.tasks = TaskLearning(policy, model, reward_scaler)

    def sampler(self, data: TrainingData) -> Callable[[Tensor], Batch]:
        """Return what draws, for each of a batch's tasks, one transition and a set of them for the encoder.

        Half of the sets are scattered over the task's demonstrations, as a long trial's steps are. The others
        are consecutive, as its first steps are.
        """
        device = self._policy.device
        logged, shown = Transitions(data.episodes, device), data.demonstrations
        if lacking := sorted(set(data.episodes.tasks) - _tasks_with_a_transition(data.episodes)):
            raise UserError(
                f"{data.episodes.provenance.origin}: the tasks {lacking} have only truncated episodes of one "
                "step, so no step's next observation is known. Leave them out of env.train_tasks."
            )
        serves_all = _tasks_with_a_transition(shown) >= set(data.episodes.tasks)
        demonstrated = Transitions(shown, device) if serves_all else logged

        def sample(tasks: Tensor) -> Batch:
            count = len(tasks) // 2
            scattered = demonstrated.draw(tasks[:count].repeat_interleave(self._length))
            runs = logged.draw(tasks[count:], self._length)
            sets = {
                key: torch.cat([rows.unflatten(0, (count, self._length)), runs[key]])
                for key, rows in scattered.items()
            }
            steps = logged.draw(tasks) | {"slots": self.tasks.slots(tasks)}
            return {_STEP + key: steps[key] for key in steps} | {_CONTEXT + key: sets[key] for key in sets}

        return sample

    def updates(self) -> tuple[Update, list[Update]]:
        """Return the update of the reward and dynamics models, and the encoder's, which follows it."""
        later = [self._model.log_leverage, *self._model.encoder.parameters()]
        first = [p for p in self._model.parameters() if all(p is not other for other in later)]
        encoder = Update("encoder", self.encoder_loss, later, _ENCODER_EVERY, TASK_LEARNING_RATE)
        task_loss = partial(self.tasks.loss, prefix=_STEP)
        return Update("context", task_loss, first, 1, TASK_LEARNING_RATE), [encoder]

    def reward_unit(self) -> Tensor:
        """Return what the guide divides a plan's standardised rewards by.

        It is the reward's usual slope in the action, so that a weight moves actions as far in any family. It
        grows with the dynamics model's error, since a strong guide would follow that model's mistakes. And it
        grows where all episodes are about as good, since such logs never show what a better action would be.
        """
        model = self._model
        error_factor = (model.errors()[1].quantile(0.5) / LEAST_ERROR).clamp(min=1)
        headroom_factor = (_AMPLE_HEADROOM / model.headroom.clamp(min=1e-4)).clamp(min=1).square()
        return model.log_leverage.detach().exp().clamp(min=_LEAST_SLOPE) * error_factor * headroom_factor

    def fit_statistics(self, episodes: EpisodeStore) -> None:
        """Measure what the models and the guide need of the logs."""
        self._policy.observation_scaler.hide(self._policy.config.ignore_columns)
        self.tasks.fit_statistics(episodes)
        self._model.headroom.fill_(headroom(episodes))

    def prepare(self, episodes: EpisodeStore) -> None:
        """Give each training task a vector."""
        self.tasks.enrol(episodes)

    def encoder_loss(self, batch: Batch) -> Loss:
        """Return the error in the z of a drawn task, from another task's steps as they would have gone there.

        Who made the steps then says nothing of the answer, and only rewards and dynamics can.
        """
        model, slots = self._model, batch[_STEP + "slots"]
        with torch.no_grad():
            steps, logged = self.tasks.scaled(batch, _CONTEXT), model.vectors[slots][:, None]
            targets, uniforms = model.imagined(slots)
            # Keeping each reward's residual leaves the steps as noisy as real ones.
            residuals = steps.rewards - model.rewards(steps.states, steps.actions, steps.next_states, logged)
            moved = model.relabelled(steps, logged, targets[:, None])
            evidence = model.evidence(moved._replace(rewards=moved.rewards + residuals))
            mask = torch.arange(self._length, device=slots.device) <= 2 * self._length * uniforms[:, None]
            slopes = self._reward_slopes(steps.states[:, :1], steps.actions[:, :1], logged[:, 0])
        errors = model.context(model.summed(evidence, mask)) - targets
        tracking = size_tracking(model.log_leverage, slopes)
        return Loss.mean((errors.square().sum(1) + 1e-4).sqrt() + tracking)

    def _reward_slopes(self, states: Tensor, actions: Tensor, vectors: Tensor) -> Tensor:
        """Return the predicted reward's slope [B] along a random nudge of the action."""
        nudged = actions + _NUDGE * torch.randn_like(actions)
        before, after = (self._model.predict(states, rows, vectors)[0][:, 0] for rows in (actions, nudged))
        return (after - before) / _NUDGE

    def of_batch(self, batch: Batch) -> Tensor:
        """Return z [B, Z] for a training batch: the task's own vector, with a little noise."""
        return self._model.noised(batch[_STEP + "slots"])

    def of_demonstrations(self, store: EpisodeStore, tasks: Sequence[int], seeds: Sequence[int]) -> Tensor:
        """Return z [N, Z] from all of each task's demonstrations."""
        model, device = self._model, self._policy.device
        if not (steps := demonstrated_steps(store, tasks, device)):
            return model.context(torch.zeros(len(tasks), model.sum_size, device=device))
        return model.context(model.summed(model.evidence(self.tasks.scaled(steps)), steps["mask"]))

    def actor(self, briefing: Briefing, plan: Plan) -> Actor:
        """Return an actor that infers the task anew before each plan."""
        return _ReplanningActor(self._policy, self._model, self.tasks, briefing, plan)


def _tasks_with_a_transition(store: EpisodeStore) -> set[int]:
    return set(store.task_ids[transition_counts(store) > 0].tolist())


class _ReplanningActor(ContextActor):
    """Keeps the encoder's sums, and plans with no condition until they hold a transition.

    A few steps of its own may fit several tasks, and then encode to their mean, whose plan is to stand
    still. So with no demonstration the encoder's z is only a prior, which the models' likelihood corrects.
    """

    def __init__(
        self,
        policy: DiffusionPlanner,
        model: TaskEncoder,
        tasks: TaskLearning,
        briefing: Briefing,
        plan: Plan,
    ) -> None:
        super().__init__(policy.device, briefing)
        self._model, self._tasks, count = model, tasks, len(briefing.tasks)
        self._posterior = TaskPosterior(tasks, count) if briefing.demonstrations is None else None
        # These change in place, since a CUDA graph of the planner holds their addresses.
        self._sums = sums = torch.zeros(count, model.sum_size, device=self.device)
        self._vectors = vectors = torch.zeros(count, model.size, device=self.device)

        def planner(observations: Tensor, which: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
            return plan(observations, vectors[which], noise, sums[which, -1] > 0)

        self._planning = policy.planning_actor(planner, briefing.seeds)

    def observe(self, steps: Batch) -> None:
        model = self._model
        self._sums += model.summed(model.evidence(self._tasks.scaled(steps)), steps["mask"])
        vectors = model.context(self._sums)
        if self._posterior:
            self._posterior.observe(steps)
            vectors = self._posterior.mean_near(vectors, _PRIOR_WIDTH)
        self._vectors.copy_(vectors)

    def decide(self, observations: Tensor) -> Tensor:
        return self._planning.act(observations, observations.new_zeros(len(observations)))

    def forget(self, which: Tensor) -> None:
        self._sums[which] = 0.0
        if self._posterior:
            self._posterior.forget(which)
        self._planning.reset(which)

    def end_episode(self, which: Tensor, observations: Tensor, rewards: Tensor) -> None:
        super().end_episode(which, observations, rewards)
        self._planning.end_episode(which, observations, rewards)

    def new_plans(self) -> Tensor | None:
        return self._planning.new_plans()
