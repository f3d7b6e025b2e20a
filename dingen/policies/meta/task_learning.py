"""What the policies with a task model share: fitting it to the logs, and inferring a task under it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dingen.data.selection import BEST_SHARE
from dingen.data.store import EpisodeStore
from dingen.data.transitions import Transitions
from dingen.data.windows import Batch
from dingen.errors import UserError
from dingen.models.context.task_model import NEIGHBOURS, Scaled, TaskModel
from dingen.models.scalers import Standardizer
from dingen.policies.base import Policy
from dingen.policies.updates import Loss
from dingen.utils.seeds import derive_seed

# The vectors have far to move, and each gets only its own task's share of the gradient.
TASK_LEARNING_RATE = 1e-2
_CANDIDATES = 768
_STEPS_FOR_STATISTICS = 50_000
_STEPS_TO_PLACE_A_TASK = 256
_TRANSITIONS_AT_ONCE, _COLUMNS_AT_ONCE = 64, 16_384


class TaskLearning:
    """Joins a task model to the policy that owns it, whose scalers it reads raw steps through."""

    def __init__(self, policy: Policy, model: TaskModel, reward_scaler: Standardizer) -> None:
        self._policy, self.model, self._reward_scaler = policy, model, reward_scaler

    def scaled(self, batch: Batch, prefix: str = "") -> Scaled:
        """Scale raw transitions. Training and acting both pass through here."""
        policy = self._policy
        return Scaled(
            policy.states(batch[prefix + "observations"]),
            policy.action_scaler(batch[prefix + "actions"]),
            self._reward_scaler(batch[prefix + "rewards"]),
            policy.states(batch[prefix + "next_observations"]),
        )

    def fit_statistics(self, episodes: EpisodeStore) -> None:
        """Set the statistics of the change from one state to the next."""
        drawn = self._even_steps(episodes, episodes.tasks)
        steps = self.scaled({key: rows[drawn["mask"]] for key, rows in drawn.items()})
        self.model.change_scaler.fit((steps.next_states - steps.states).cpu().numpy())

    @torch.no_grad()
    def enrol(self, episodes: EpisodeStore) -> None:
        """Give each of these tasks a row of the model's vectors, in order.

        If the model has been trained on other tasks, each starts from the vector that explains it best.
        """
        model, tasks, device = self.model, episodes.tasks, self._policy.device
        if len(tasks) > len(model.vectors):
            raise UserError(
                f"{episodes.provenance.origin} has {len(tasks)} training tasks, but the task model has room "
                f"for {len(model.vectors)}. Raise its max_tasks."
            )
        known = model.task_ids[: model.count].tolist()
        if known == tasks:
            return
        if known:
            candidates = self.candidates()
            surprise = self.surprise(self._even_steps(episodes, tasks, _STEPS_TO_PLACE_A_TASK), candidates)
            model.vectors[: len(tasks)] = candidates[surprise.argmin(1)]
        else:
            layout = self._layout(episodes)[:, : model.size]
            model.vectors[: len(tasks), : layout.shape[1]] += layout
        model.task_ids[: len(tasks)] = torch.tensor(tasks, device=device)
        model.task_count.fill_(len(tasks))
        model.count = len(tasks)

    def _layout(self, episodes: EpisodeStore) -> Tensor:
        """Return principal components [tasks, ...] of where each task's best episodes go.

        From random vectors, training folds the space of tasks, and what lies between two is then no task.
        """
        drawn = self._even_steps(episodes.best(BEST_SHARE), episodes.tasks)
        shares = drawn["mask"] / drawn["mask"].sum(1, keepdim=True).clamp(min=1)
        mean_states = torch.einsum("tk,tks->ts", shares, self.scaled(drawn).next_states)
        left, singular, _ = torch.linalg.svd(mean_states - mean_states.mean(0), full_matrices=False)
        return left * singular / singular[0].clamp(min=1e-6) * len(left) ** 0.5

    def _even_steps(self, episodes: EpisodeStore, tasks: list[int], most: int | None = None) -> Batch:
        most = most or _STEPS_FOR_STATISTICS // len(tasks) + 1
        drawn = Transitions(episodes, torch.device("cpu")).spread(torch.tensor(tasks), most)
        return {key: rows.to(self._policy.device) for key, rows in drawn.items()}

    def slots(self, tasks: Tensor) -> Tensor:
        """Return, for each id in `tasks`, its row of the model's vectors."""
        enrolled = self.model.task_ids[: self.model.count].to(tasks.device)
        return torch.searchsorted(enrolled, tasks)

    def loss(self, batch: Batch, prefix: str = "") -> Loss:
        """Return the task model's loss on transitions whose tasks are in the rows `slots`."""
        terms, metrics = self.model.losses(self.scaled(batch, prefix), batch[prefix + "slots"])
        return Loss.mean(terms, **metrics)

    def candidates(self) -> Tensor:
        """Return the task vectors [C, Z] that inference chooses among. They are the same each time."""
        generator, device = torch.Generator().manual_seed(0), self._policy.device
        count = max(_CANDIDATES, self.model.count)
        slots = torch.arange(count, device=device) % max(self.model.count, 1)
        noise = torch.randn(count, NEIGHBOURS, generator=generator).to(device)
        return self.model.around(slots, noise).detach()

    def surprise(self, steps: Batch, candidates: Tensor, floor: Tensor | None = None) -> Tensor:
        """Return each candidate's negative log-likelihood [N, C] of raw transitions [N, K, ...].

        `floor` is the raw reward of most steps, where rewards are sparse.
        """
        floor = None if floor is None else self._reward_scaler(floor)
        mask = steps["mask"]
        at_once = min(_TRANSITIONS_AT_ONCE, _COLUMNS_AT_ONCE // self._policy.spec.observation_size + 1)
        columns = (rows.flatten(0, 1).split(at_once) for rows in self.scaled(steps))
        each = [
            self.model.surprise(Scaled(*chunk), candidates, floor) for chunk in zip(*columns, strict=True)
        ]
        return torch.where(mask[..., None], torch.cat(each).unflatten(0, mask.shape), 0.0).sum(1)


class TaskPosterior:
    """Scores every candidate task on every transition of N trials, whoever chose the actions."""

    def __init__(self, tasks: TaskLearning, count: int) -> None:
        self._tasks = tasks
        self.candidates = tasks.candidates()
        self._variance = self.candidates.var(0).sum().clamp(min=1e-12)
        self._nll = self.candidates.new_zeros(count, len(self.candidates))
        self._steps = self.candidates.new_zeros(count, 1)

    def observe(self, steps: Batch) -> None:
        """Add each candidate's negative log-likelihood of raw transitions [N, K, ...]."""
        self._nll += self._tasks.surprise(steps, self.candidates)
        self._steps += steps["mask"].sum(1, keepdim=True)

    def forget(self, which: Tensor) -> None:
        """Make every candidate as likely as any other, in the trials that `which` [N] marks."""
        self._nll[which], self._steps[which] = 0.0, 0.0

    def logits(self) -> Tensor:
        """Return the candidates' unnormalised log-probabilities [N, C]."""
        # The model's errors on neighbouring steps are alike, so n steps count as the square root of n.
        return -self._nll / self._steps.clamp(min=1).sqrt()

    def mean_near(self, vectors: Tensor, width: float) -> Tensor:
        """Return the mean z [N, Z] under a normal prior at `vectors`, `width` times as wide as all."""
        distances = (vectors[:, None] - self.candidates).square().sum(2)
        return (self.logits() - distances / (2 * width**2 * self._variance)).softmax(1) @ self.candidates


def gumbel_noise(seeds: Sequence[int], candidates: Tensor) -> Tensor:
    """Return [N, C]. The best of log-probabilities plus this is a draw from them, and one that lasts."""
    generators = (np.random.default_rng(derive_seed(seed, "belief")) for seed in seeds)
    return candidates.new_tensor(np.array([rng.gumbel(size=len(candidates)) for rng in generators]))
