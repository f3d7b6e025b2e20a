"""Prompt-DT (Xu et al., 2022): a Decision Transformer whose input begins with a demonstration."""

from collections.abc import Callable, Sequence
from typing import ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from dingen.data.selection import BEST_SHARE, good_episodes, task_marks
from dingen.data.store import EpisodeStore
from dingen.data.training import TrainingData
from dingen.data.windows import Batch, Sampler, Starts, Windows
from dingen.envs.episode import Episode
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.models.observations import raw_columns
from dingen.models.scalers import Standardizer
from dingen.models.sequence.prompt_transformer import PromptKind, PromptMemory, Segment
from dingen.policies.actor import Actor, Briefing
from dingen.policies.meta.from_logs import AnnealedLearning, LogSettings, length_for
from dingen.policies.offline.dt import DecisionTransformer, Head, TrajectoryActor, blank_steps
from dingen.registry import POLICY_REGISTRY
from dingen.utils.seeds import derive_seed

PROMPT = "prompt_"
_IS_PROMPTED = "is_prompted"
_USUAL_LENGTH = 3500
# The reward that led to a state, and whether that is known.
_REWARD_COLUMNS = 2


class PromptLearning(AnnealedLearning):
    """How the learner optimises a policy. The optimiser is AdamW."""

    batch_size: int = Field(48, ge=1)
    """Samples in one training iteration."""
    weight_decay: float = Field(0.1, ge=0)
    """AdamW's decoupled weight decay."""
    max_grad_norm: float | None = Field(1.0, gt=0)
    """Gradient clipping: longer gradients are scaled down to this norm."""


@POLICY_REGISTRY.register("prompt_dt")
class PromptDT(DecisionTransformer):
    """Prompt-DT: solves a new task from a few steps of a demonstration, with no gradient step."""

    class Config(LogSettings, DecisionTransformer.Config):
        """Settings of `prompt_dt`."""

        learn: PromptLearning = Field(default_factory=PromptLearning)
        """How it is optimised."""
        return_noise: float = Field(0.3, ge=0)
        """The standard deviation of a random offset to each training window's scaled returns. Exact returns
        give away the task and the time, and then mislead a policy that has fallen behind its target."""
        head: Head = "mixture_mean"
        """How actions are predicted: as the mean of a mixture of Gaussians, as its likeliest component, or by
        the paper's squared-error head. Discrete actions are always learned by cross-entropy."""
        mixture_min_std: float = Field(0.35, gt=0)
        """The least standard deviation of a Gaussian in the mixture head, with actions in [-1, 1]."""
        use_rewards: bool = True
        """Whether a state's token also carries the reward that led to it: in the prompt, and in a history
        with none. As the difference of two returns-to-go, it is too small for the network to find."""
        prompt_dropout: float = Field(0.2, ge=0, lt=1)
        """The share of training samples with no prompt. With 0 it never learns to begin a task that it has
        not been shown, and cannot adapt."""
        any_prompt_share: float = Field(0.3, ge=0, le=1)
        """The share of training prompts that come from any of the task's episodes and not from its
        demonstrations, so that it learns to read a poor one."""
        use_prompt: bool = True
        """False gives a multi-task Decision Transformer that is never shown its task."""
        prompt_length: int = Field(5, ge=1)
        """Steps in each segment of the prompt (H)."""
        prompt_segments: int = Field(1, ge=1)
        """Segments in the prompt, each drawn on its own from the task's demonstrations (J)."""
        prompt_start: Literal["best", "random", "tail"] = "best"
        """Where a segment lies in its episode: among the best rewarded twentieth, anywhere, or at the end."""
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
    run_defaults: ClassVar = {"pipeline.eval_freq": 1000}

    def __init__(self, config: Config, spec: Spec, extra_columns: int = 0) -> None:
        prompt: PromptKind = "states" if config.prompt_columns else "steps"
        extra_columns += _REWARD_COLUMNS * config.use_rewards
        super().__init__(config, spec, prompt if config.use_prompt else "none", extra_columns)
        self.reward_scaler = Standardizer(()) if config.use_rewards else None
        self.adapts = config.use_prompt and config.prompt_dropout > 0
        self.needs_demonstrations = config.use_prompt
        if not set(config.prompt_columns or ()) <= set(self.columns.tolist()):
            raise UserError(
                f"policy.prompt_columns is {config.prompt_columns}. Choose from the columns that the policy "
                f"sees: {self.columns.tolist()}."
            )
        kept = [index in (config.prompt_columns or ()) for index in raw_columns(spec)[self.columns].tolist()]
        in_prompt = torch.tensor(kept + [False] * extra_columns)
        self.register_buffer("in_prompt", in_prompt, persistent=False)

    def fit_statistics(self, data: TrainingData) -> None:
        """Set the scales of returns and rewards, and hide the columns that mark tasks."""
        super().fit_statistics(data)
        if self.reward_scaler:
            self.reward_scaler.fit(data.episodes.rewards)
        if self.config.hide_task_marks:
            self.observation_scaler.hide(task_marks(data.episodes))

    def usual_length(self, data: TrainingData) -> int:
        """Train longer on more data."""
        return length_for(data.episodes, _USUAL_LENGTH)

    def sampler(self, data: TrainingData) -> Sampler:
        """Draw samples evenly from all tasks. Each has W windows and its own prompt, all of one task."""
        config = self.config
        good = data.episodes.select(good_episodes(data.episodes, config.return_margin))
        histories = self.history_windows(good)
        prompts = self._prompt_sampler(data) if config.use_prompt else None

        def sample(size: int) -> Batch:
            tasks = histories.even_tasks(size)
            history = _joined(histories.draw(tasks.repeat_interleave(config.windows_per_prompt)), size)
            return history | (prompts(tasks) if prompts else {})

        return sample

    def _prompt_sampler(self, data: TrainingData) -> Callable[[Tensor], Batch]:
        config, shown = self.config, self.prompt_windows(data.demonstrations)
        logged = self.prompt_windows(data.episodes) if config.any_prompt_share else None

        def sample(tasks: Tensor) -> Batch:
            prompts = self.draw_prompts(shown, tasks)
            if logged:
                chosen = torch.rand(len(tasks), device=tasks.device) < config.any_prompt_share
                prompts = _replaced(prompts, self.draw_prompts(logged, tasks), chosen)
            if config.prompt_dropout:
                kept = torch.rand(len(tasks), 1, device=tasks.device) >= config.prompt_dropout
                prompts[PROMPT + "mask"] = prompts[PROMPT + "mask"] & kept
            return prompts

        return sample

    def segment(self, batch: Batch, prefix: str = "") -> Segment:
        """Scale raw steps, and join to each state the reward that led to it, where its window shows that."""
        segment = super().segment(batch, prefix)
        if self.reward_scaler is None:
            return segment
        returns, timesteps, mask = (batch[prefix + key] for key in ("returns_to_go", "timesteps", "mask"))
        length = self.config.prompt_length if prefix else self.config.context_length
        # Windows lie end to end, and the step before a window's first is another window's.
        is_inner = torch.arange(mask.shape[1], device=mask.device) % length > 0
        has_returns = bool(prefix or self.config.use_returns)
        is_known = mask & mask.roll(1, 1) & is_inner & (timesteps > 0) & has_returns
        if not prefix and _IS_PROMPTED in batch:
            is_known = is_known & ~batch[_IS_PROMPTED]
        rewards = torch.where(is_known, self.reward_scaler(returns.roll(1, 1) - returns), 0.0)
        joined = torch.cat([segment.states, rewards[..., None], is_known[..., None]], dim=-1)
        return segment._replace(states=joined)

    def features(self, batch: Batch) -> Tensor:
        """Return the network's output at each state. A history shows its rewards only if it has no prompt.

        In good episodes a poor reward nearly always calls for more of the same, as when speeding up. A policy
        that had overshot its goal would trust that over its prompt, and run away.
        """
        if self.config.use_prompt:
            batch = batch | {_IS_PROMPTED: batch[PROMPT + "mask"].any(1, keepdim=True)}
        return super().features(batch)

    def newest_action(self, history: Batch, memory: PromptMemory | None) -> Tensor:
        """Return the raw action at the last state of each history, whose rewards are shown as in training."""
        if memory is not None:
            history = history | {_IS_PROMPTED: memory.real.any(1, keepdim=True)}
        return super().newest_action(history, memory)

    def prompt_windows(self, demonstrations: EpisodeStore) -> Windows:
        """Return the segments that prompts are made of."""
        start = self.config.prompt_start
        starts: Starts = "whole" if start == "random" else start
        return Windows(demonstrations, self.config.prompt_length, self.device, starts)

    def draw_prompts(self, windows: Windows, tasks: Tensor, draw_seeds: Tensor | None = None) -> Batch:
        """Return J segments end to end for each of `tasks` [B], as [B, J * H, ...]."""
        segments = windows.draw(tasks.repeat_interleave(self.config.prompt_segments), draw_seeds)
        return {PROMPT + key: rows for key, rows in _joined(segments, len(tasks)).items()}

    def prompt(self, batch: Batch) -> Segment | None:
        """Scale a batch's prompts. They keep their returns even where the history's are hidden."""
        if not self.config.use_prompt:
            return None
        segment = self.segment(batch, PROMPT)
        states = segment.states * self.in_prompt if self.config.prompt_columns else segment.states
        return segment._replace(states=states)

    def prompt_inputs(self) -> Batch:
        """Return J * H raw steps, as `draw_prompts` gives them."""
        shape = 2, self.config.prompt_segments * self.config.prompt_length
        example = blank_steps(self.spec, shape) | {"mask": torch.ones(shape, dtype=torch.bool)}
        return {PROMPT + key: rows for key, rows in example.items() if self.config.use_prompt}

    def actor(self, briefing: Briefing) -> Actor:
        """Return an actor that is prompted by the demonstrations, or with none by its own episodes."""
        prompts_itself = self.adapts and briefing.demonstrations is None
        return SelfPromptingActor(self, briefing) if prompts_itself else PromptActor(self, briefing)


def _joined(windows: Batch, samples: int) -> Batch:
    """Lay each sample's windows end to end."""
    return {key: rows.reshape(samples, -1, *rows.shape[2:]) for key, rows in windows.items()}


def _replaced(batch: Batch, others: Batch, chosen: Tensor) -> Batch:
    """Take the samples that `chosen` [B] marks from `others`."""
    return {
        key: torch.where(chosen.view(-1, *[1] * (rows.dim() - 1)), others[key], rows)
        for key, rows in batch.items()
    }


class PromptActor(TrajectoryActor):
    """Draws a prompt for each environment, and encodes it once."""

    def __init__(self, policy: PromptDT, briefing: Briefing) -> None:
        super().__init__(policy, _target_returns(policy, briefing))
        self.prompts: Batch = {}
        if policy.config.use_prompt and briefing.demonstrations is not None:
            self.show(_drawn_prompts(policy, briefing.demonstrations, briefing.tasks, briefing.seeds))

    @torch.no_grad()
    def show(self, prompts: Batch) -> None:
        """Act on these prompts from now on."""
        self.prompts, prompt = prompts, self._policy.prompt(prompts)
        self.memory = prompt and self._policy.model.remember(prompt)


class SelfPromptingActor(PromptActor):
    """Begins with no prompt. After each episode it draws one from its own best episodes so far."""

    def __init__(self, policy: PromptDT, briefing: Briefing) -> None:
        super().__init__(policy, briefing)
        self._prompt_dt, self._seeds = policy, briefing.seeds
        self._episodes: list[list[Episode]] = [[] for _ in briefing.seeds]
        # For each environment and step of its episode: the observation, the reward before it, the action.
        self._steps: list[list[list[Tensor]]] = [[] for _ in briefing.seeds]

    def act(self, observations: Tensor, rewards: Tensor) -> Tensor:
        """Act, and keep the step."""
        actions = super().act(observations, rewards)
        for steps, *step in zip(self._steps, observations, rewards, actions, strict=True):
            steps.append(step)
        return actions

    def overrule(self, actions: Tensor) -> None:
        """Keep those actions in place of its own."""
        super().overrule(actions)
        for steps, action in zip(self._steps, actions, strict=True):
            steps[-1][-1] = action

    def end_episode(self, which: Tensor, observations: Tensor, rewards: Tensor) -> None:
        """Keep those episodes, and prompt each of their environments with its best."""
        super().reset(which)
        for index in which.nonzero().flatten().tolist():
            columns = zip(*self._steps[index], strict=True)
            states, earlier_rewards, actions = (torch.stack(column).cpu().numpy() for column in columns)
            episodes, self._steps[index] = self._episodes[index], []
            episodes.append(Episode(states, actions, np.append(earlier_rewards[1:], float(rewards[index]))))
            best = EpisodeStore.from_episodes(episodes).best(BEST_SHARE)
            seed = derive_seed(self._seeds[index], len(episodes))
            drawn = _drawn_prompts(self._prompt_dt, best, [0], [seed])
            for key, rows in drawn.items():
                self.prompts.setdefault(key, rows.new_zeros(len(which), *rows.shape[1:]))[index] = rows[0]
        if self.prompts:
            self.show(self.prompts)

    def reset(self, which: Tensor) -> None:
        """Forget those environments' episodes, and the prompts that came of them."""
        super().reset(which)
        for index in which.nonzero().flatten().tolist():
            self._steps[index], self._episodes[index] = [], []
        if self.prompts:
            self.prompts[PROMPT + "mask"][which] = False
            self.show(self.prompts)


def _drawn_prompts(
    policy: PromptDT, store: EpisodeStore, tasks: Sequence[int], seeds: Sequence[int]
) -> Batch:
    segments = range(policy.config.prompt_segments)
    draw_seeds = [derive_seed(seed, "prompt", segment) for seed in seeds for segment in segments]
    task_ids, draws = (torch.tensor(values, device=policy.device) for values in (tasks, draw_seeds))
    return policy.draw_prompts(policy.prompt_windows(store), task_ids, draws)


def _target_returns(policy: PromptDT, briefing: Briefing) -> list[float]:
    if policy.config.target_return is not None or (store := briefing.demonstrations) is None:
        return [policy.default_target()] * len(briefing.tasks)
    returns = store.returns
    return [returns[store.task_ids == task].max() for task in briefing.tasks]
