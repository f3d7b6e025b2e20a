"""What the zoo's configs share: the papers' settings, and deriving one config from another."""

import copy
from collections.abc import Mapping
from typing import Any

from easydict import EasyDict

from dingen.config.overrides import apply_overrides

_PAPER_SAMPLES_PER_TASK = 16
_EVERY_EPISODE = dict(return_margin=None, hide_task_marks=False)
_STEADY_RATE = dict(learning_rate=1e-3, schedule="constant", warmup_iter=0)
_SCHEDULE = dict(train_iter=3000, eval_freq=500, save_freq=500)
_PLAIN_PROMPT_DT = dict(
    dataset=dict(best_episodes=1.0),
    policy=dict(
        **_EVERY_EPISODE,
        head="squared_error",
        mixture_min_std=0.02,
        prompt_start="random",
        use_rewards=False,
        prompt_dropout=0.0,
        any_prompt_share=0.0,
        return_noise=0.0,
        learn=dict(**_STEADY_RATE, batch_size=64, weight_decay=0.0, max_grad_norm=None),
    ),
    pipeline=_SCHEDULE,
)
_PLAIN_METADIFFUSER = dict(
    dataset=dict(best_episodes=1.0),
    policy=dict(
        **_EVERY_EPISODE,
        horizon=4,
        first_action_weight=10,
        context_model=dict(type="task_context"),
        diffusion=dict(sampling_steps=None),
        learn=_STEADY_RATE,
    ),
    pipeline=_SCHEDULE,
)


def changed(config: Mapping[str, Any], **sections: Mapping[str, Any]) -> EasyDict:
    """Return a copy of a config with these sections merged into its own."""
    values = copy.deepcopy(dict(config))
    apply_overrides(values, sections)
    return EasyDict(values)


def plain_prompt_dt(**sections: Mapping[str, Any]) -> EasyDict:
    """Return these settings on a Prompt-DT that imitates every episode, and always needs a demonstration."""
    return changed(_PLAIN_PROMPT_DT, **sections)


def plain_metadiffuser(**sections: Mapping[str, Any]) -> EasyDict:
    """Return these settings on a MetaDiffuser that imitates every episode, and has the paper's encoder."""
    return changed(_PLAIN_METADIFFUSER, **sections)


def multi_task_dt(prompt_dt: Mapping[str, Any]) -> EasyDict:
    """Take a Prompt-DT's prompt away, and give it what else can tell the task: history and exact returns."""
    policy = dict(use_prompt=False, context_length=5, windows_per_prompt=2, return_noise=0.0)
    return changed(prompt_dt, policy=policy)


def paper_prompt_dt(
    training_tasks: int, target_return: float | None = None, return_scale: float | None = None
) -> EasyDict:
    """Return Prompt-DT's published network, batch and schedule. Target and scale default to the data's."""
    return plain_prompt_dt(
        dataset=dict(episodes_per_task=100, prompt_episodes_per_task=5),
        policy=dict(
            context_length=20,
            target_return=target_return,
            return_scale=return_scale,
            model=dict(width=128, layers=3, dropout=0.1),
            learn=dict(
                batch_size=_PAPER_SAMPLES_PER_TASK * training_tasks,
                cpu_micro_batch_size=40,
                learning_rate=1e-4,
                weight_decay=1e-4,
                warmup_iter=10_000,
                max_grad_norm=0.25,
            ),
        ),
        evaluator=dict(episodes_per_task=50),
        pipeline=dict(train_iter=50_000, eval_freq=5000),
    )


def paper_metadiffuser(
    horizon: int,
    context_length: int,
    condition_dropout: float = 0.3,
    guidance_weight: float = 1.6,
    dynamics_to_reward: float = 1.0,
) -> EasyDict:
    """Return MetaDiffuser's U-Net and schedule. The defaults are the paper's values for cheetah-vel."""
    return plain_metadiffuser(
        dataset=dict(episodes_per_task=100, prompt_episodes_per_task=5),
        policy=dict(
            horizon=horizon,
            context_length=context_length,
            context_share=0.1,
            model=dict(type="temporal_unet"),
            context_model=dict(size=64, width=256, encoder_layers=3, activation="mish"),
            diffusion=dict(
                temperature=0.5, condition_dropout=condition_dropout, guidance_weight=guidance_weight
            ),
            guide=dict(reward_weight=0.1, dynamics_weight=0.1 * dynamics_to_reward),
            learn=dict(batch_size=32, learning_rate=2e-4, ema_decay=0.995),
        ),
        evaluator=dict(episodes_per_task=10),
        pipeline=dict(train_iter=1_100_000, eval_freq=100_000, log_freq=1000, save_freq=10_000),
    )
