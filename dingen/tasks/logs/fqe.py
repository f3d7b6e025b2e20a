"""The `fqe` evaluator: a policy's discounted return, estimated from logs with no simulator."""

from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from dingen.data.returns import logged_returns
from dingen.data.store import EpisodeStore
from dingen.data.training import require_rewards
from dingen.data.transitions import Transitions, transition_counts
from dingen.errors import UserError
from dingen.models.observations import ObservationEncoder
from dingen.models.scalers import OneHotActions, Standardizer
from dingen.policies.actor import Actor, Briefing
from dingen.policies.base import Policy
from dingen.policies.offline.logged import check_units, given_to_env
from dingen.registry import EVALUATOR_REGISTRY
from dingen.rl.coverage import uncovered_share
from dingen.rl.fitted_q import MEMBERS, Backups, fitted_values
from dingen.run.evaluation import Chart, Evaluation, Series
from dingen.tasks.evaluator import Evaluator
from dingen.utils.seeds import derive_seed
from dingen.utils.system.devices import as_tensor, seed_torch

_MOST_TRANSITIONS, _MOST_PROBED, _ROWS_AT_ONCE = 500_000, 50_000, 2048
# Student's t at 97.5%, with one degree of freedom fewer than there are members.
_STANDARD_ERRORS = 2.776
_MOST_UNCOVERED = 0.2
# Steps that cannot be fitted may hold this share of the rewards, or this many times their share of the steps.
_NEGLIGIBLE_REWARDS, _USUAL_FACTOR = 0.05, 3


class _Estimate(NamedTuple):
    value: float
    low: float
    high: float
    logged: float
    uncovered: float


@EVALUATOR_REGISTRY.register("fqe")
class FittedQEvaluator(Evaluator):
    """Fitted Q evaluation: the discounted return of a policy with no memory, from logged first states."""

    class Config(Evaluator.Config):
        """Settings of `fqe`."""

        discount: float = Field(0.99, ge=0, lt=1)
        """Discount γ of the estimated return. It need not be the policy's own."""
        episodes_per_task: int | None = Field(None, ge=1)
        """The most episodes of one task whose first states are scored. All of them are fitted."""
        updates: int = Field(8000, ge=1)
        """Updates of the critics, for each task. They must be at least 10 / (1 - γ)."""

    config: Config
    data: EpisodeStore
    needs_episodes = scores_logs = True
    shows_demonstrations = False

    def check(self, policy: Policy) -> None:
        """Refuse a policy with memory, and logs or settings that could give no estimate."""
        config = self.config
        if (
            policy.spec.agents
            or policy.needs_demonstrations
            or self._actor(policy, self.tasks[0], 0, 1).has_memory
        ):
            raise UserError(
                "fqe scores one agent that acts on its present observation alone, but "
                f"'{policy.config.type}' has memory, a team, or a plan of several steps. Set "
                "evaluator.type=action_error."
            )
        if policy.spec.cameras:
            raise UserError("fqe cannot fit values to images. Set evaluator.type=action_error.")
        if config.context != "dataset":
            raise UserError(f"evaluator.context is '{config.context}', but fqe shows nothing. Leave it out.")
        if config.updates < (least := round(10 / (1 - config.discount))):
            raise UserError(
                f"evaluator.updates is {config.updates}, too few to carry rewards back at a discount of "
                f"{config.discount}. Raise it to {least} or more, or lower evaluator.discount."
            )
        self.require_episodes("Add some, or change env.test_tasks.")
        check_units(policy, self.data.actions)
        require_rewards(self.data, "fqe", "Set evaluator.type=action_error.")
        for task in self.tasks:
            _check_rewards(self._fitted_on(task), task)

    def evaluate(self, policy: Policy, seed: int) -> Evaluation:
        """Fit critics for each task."""
        found = self.world.map(lambda task: self._estimate(policy, task, derive_seed(seed, task)), self.tasks)
        values, lows, highs, logged, uncovered = map(list, zip(*found, strict=True))
        keys = "discounted return", "95% from", "to", "of the logs", "uncovered"
        rows: list[dict[str, Any]] = [dict(zip(keys, estimate, strict=True)) for estimate in found]
        names = ["the logs' task"]
        if len(self.family.task_ids) > 1 and not (self._is_one_task and len(rows) == 1):
            rows = [{"task": task} | row for task, row in zip(self.tasks, rows, strict=True)]
            names = [str(task) for task in self.tasks]
        series = [
            Series("policy", names, values, "bars", band=(lows, highs)),
            Series("logs", names, logged, "bars"),
        ]
        chart = Chart("Estimated return", "task", f"return, discounted by {self.config.discount}", series)
        evaluation = Evaluation(
            float(np.mean(values)), dict(zip(self.tasks, values, strict=True)), rows, [chart]
        )
        if max(uncovered) > _MOST_UNCOVERED:
            evaluation.warnings.append(
                f"At {max(uncovered):.0%} of logged states the policy acts unlike anything logged nearby. "
                "The estimate is a guess there, which the interval does not cover."
            )
        return evaluation

    @property
    def _is_one_task(self) -> bool:
        return getattr(self.family, "holds_out_episodes", False)

    def _fitted_on(self, task: int) -> EpisodeStore:
        """Where the tasks are only parts of one, the training parts tell of it too."""
        if not self._is_one_task:
            return self.data.select(self.data.task_ids == task)
        store, split = self.family.run_episodes.store, self.family.run_episodes.split
        return store.select(np.isin(store.task_ids, [task, *split.train]))

    def _estimate(self, policy: Policy, task: int, seed: int) -> _Estimate:
        config, spec, device, store = self.config, policy.spec, policy.device, self._fitted_on(task)
        seed_torch(seed, device)
        steps = Transitions(store, device).once_each(_MOST_TRANSITIONS)
        taken, actor = given_to_env(policy, steps["actions"]), self._actor(policy, task, seed, _ROWS_AT_ONCE)
        encoder = ObservationEncoder(spec).to(device)
        encoder.fit(store.observations)
        # The policy's own scaler would clip wider logs, and credit its extreme actions with their rewards.
        scaler = (OneHotActions(spec) if spec.discrete else Standardizer(spec.action_shape)).to(device)
        if isinstance(scaler, Standardizer):
            scaler.fit(taken.cpu().numpy())

        def with_choices(observations: Tensor) -> Tensor:
            chosen = spec.checked(_choices(actor, observations.cpu().numpy()), len(observations))
            return torch.cat([encoder.features(observations), scaler(as_tensor(chosen, device))], 1)

        states, actions = encoder.features(steps["observations"]), scaler(taken)
        inputs, following = torch.cat([states, actions], 1), with_choices(steps["next_observations"])
        backups = Backups(inputs, steps["rewards"], following, steps["terminated"], steps["episodes"])
        # The Bayesian bootstrap (Rubin, 1981): each member gives each episode a random weight.
        weights = torch.empty(MEMBERS, len(store), device=device).exponential_()
        scored = np.flatnonzero(store.task_ids == task)[: config.episodes_per_task]
        starts = with_choices(as_tensor(store.observations[store.offsets[scored]], device))
        values = fitted_values(backups, weights, starts, config.discount, config.updates)
        members = (values * weights[:, scored]).sum(1) / weights[:, scored].sum(1)
        value, margin = float(values.mean()), _STANDARD_ERRORS * float(members.std())
        logged = logged_returns(store, config.discount)[store.offsets[scored]].mean()
        # The steps are in a random order.
        chosen = with_choices(steps["observations"][:_MOST_PROBED])[:, states.shape[1] :]
        uncovered = uncovered_share(states[:_MOST_PROBED], actions[:_MOST_PROBED], chosen, spec.discrete)
        return _Estimate(value, value - margin, value + margin, float(logged), uncovered)

    def _actor(self, policy: Policy, task: int, seed: int, count: int) -> Actor:
        tasks, seeds = [task] * count, [derive_seed(seed, index) for index in range(count)]
        parameters = self.family.parameters[tasks] if policy.needs_task_parameters else None
        return policy.actor(Briefing(tasks, seeds, None, parameters))


def _check_rewards(store: EpisodeStore, task: int) -> None:
    """Raise UserError unless the steps that can be fitted show the rewards."""
    origin, sizes = store.provenance.origin, np.abs(store.rewards)
    if not sizes.any():
        raise UserError(
            f"{origin} has no reward but 0 for task {store.name_of(task)}, so fqe has nothing to estimate. "
            "Check dataset.columns, or set evaluator.type=action_error."
        )
    unfitted = store.offsets[1:][transition_counts(store) < store.lengths] - 1
    share = sizes[unfitted].sum() / sizes.sum()
    if share > np.clip(_USUAL_FACTOR * len(unfitted) / len(sizes), _NEGLIGIBLE_REWARDS, 0.9):
        raise UserError(
            f"{origin} has {share:.0%} of its rewards on the last steps of truncated episodes, which fqe "
            "cannot use without their next observations. If those episodes really end there, flag them "
            "as terminated, or in a file with no flags set dataset.horizon above their length. Otherwise add "
            "next_observations."
        )


def _choices(actor: Actor, observations: np.ndarray) -> np.ndarray:
    """An actor serves a fixed number of environments, so the last rows are filled up with earlier ones."""
    count = len(observations)
    rows = np.arange(count + -count % _ROWS_AT_ONCE).reshape(-1, _ROWS_AT_ONCE) % count
    return np.concatenate([actor(observations[part], np.zeros(_ROWS_AT_ONCE)) for part in rows])[:count]
