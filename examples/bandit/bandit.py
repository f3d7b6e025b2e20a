"""A new kind of task, with its policy and its evaluator: a contextual bandit on a table.

Each row of the CSV file has a context, the `arm` that was pulled at random, and its `reward`.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import dingen


@dataclass(frozen=True)
class BanditSpec:
    """What a policy is built from."""

    features: int
    arms: int


@dingen.ENV_REGISTRY.register("bandit")
class Bandit(dingen.Task):
    """Choosing the best arm for a context. Every fifth row is held out."""

    spec_type, medium, default_evaluator, scored_unit = BanditSpec, "bandit", "replay_reward", "rows"

    def prepare_run(self, request: dingen.RunRequest) -> BanditSpec:
        """Read the table at dataset.path, and split its rows."""
        path = Path(request.dataset.config.path or "")
        try:
            table: Any = np.genfromtxt(path, np.float32, delimiter=",", names=True, encoding="utf-8-sig")
            # genfromtxt gives NaN for an empty cell and for a word.
            if not all(np.isfinite(table[name]).all() for name in table.dtype.names or ()):
                raise ValueError(f"{path} has a cell that is empty or not a number")
            arms, rewards = table["arm"].astype(int), table["reward"].copy()
            if (arms != table["arm"]).any() or arms.min() < 0:
                raise ValueError(f"{path} has an arm that is not one of 0, 1, 2 and so on")
            features = [table[name] for name in table.dtype.names or () if name not in ("arm", "reward")]
            columns = {"contexts": np.stack(features, 1), "arms": arms, "rewards": rewards}
        except (OSError, ValueError, IndexError) as error:
            raise dingen.UserError(f"{error}. Set dataset.path to a CSV file with arm and reward.") from error
        fold = np.arange(len(table)) % 5
        is_trained = fold > (request.split == "validation")
        is_scored = {"test": fold == 0, "validation": fold == 1, "train": is_trained}[request.split]
        self.training, self.scored = (
            {name: torch.from_numpy(column[rows]) for name, column in columns.items()}
            for rows in (is_trained, is_scored)
        )
        self._checksum = hashlib.sha256(table.tobytes()).hexdigest()
        return BanditSpec(len(features), int(arms.max()) + 1)

    def training_sampler(self, request: dingen.RunRequest, policy: "Greedy", is_new: bool) -> dingen.Sampler:
        """Draw training rows evenly."""

        def draw(size: int) -> dingen.Batch:
            rows = torch.randint(len(self.training["arms"]), (size,))
            return {name: column[rows].to(policy.device) for name, column in self.training.items()}

        return draw

    def training_fingerprint(self) -> str:
        """Change with the table."""
        return self._checksum


@dingen.POLICY_REGISTRY.register("greedy")
class Greedy(dingen.Algorithm):
    """Regresses each arm's reward on the context, and pulls the best."""

    spec_type = BanditSpec

    def __init__(self, config: dingen.Algorithm.Config, spec: BanditSpec) -> None:
        super().__init__(config, spec)
        layers = torch.nn.Linear(spec.features, 32), torch.nn.ReLU(), torch.nn.Linear(32, spec.arms)
        self.network = torch.nn.Sequential(*layers)

    def loss(self, batch: dingen.Batch) -> dingen.Loss:
        """Return the squared error of the pulled arm's reward."""
        predicted = self.network(batch["contexts"]).gather(1, batch["arms"][:, None])[:, 0]
        return dingen.Loss.mean((predicted - batch["rewards"]).square())

    def choose(self, contexts: Tensor) -> Tensor:
        """Return an arm for each context."""
        return self.network(contexts.to(self.device)).argmax(1).cpu()


@dingen.EVALUATOR_REGISTRY.register("replay_reward")
class ReplayReward(dingen.Evaluator):
    """The mean reward of the rows in which the policy pulls the logged arm."""

    medium = "bandit"

    def evaluate(self, policy: Greedy, seed: int) -> dingen.Evaluation:
        """This is unbiased, since the logged arms were drawn evenly."""
        rows = self.family.scored
        return dingen.Evaluation(rows["rewards"][policy.choose(rows["contexts"]) == rows["arms"]].mean())


main_config = dict(env=dict(type="bandit"), policy=dict(type="greedy"), pipeline=dict(train_iter=600))
