"""Prompt-DT on ML1 reach, sized for a laptop."""

from easydict import EasyDict

from dizoo.recipes import plain_prompt_dt

main_config = plain_prompt_dt(
    dataset=dict(episodes_per_task=2, prompt_episodes_per_task=1),
    policy=dict(
        context_length=1,
        windows_per_prompt=8,
        prompt_segments=8,
        prompt_length=1,
        prompt_columns=[0, 1, 2],
        # All but the hand. The idle puck's place would give away a training task.
        ignore_columns=list(range(3, 39)),
        observation_scale=0.15,  # Fifteen goals leave corners of their box untrained.
        use_timesteps=False,
        return_noise=0.3,
        model=dict(width=32, activation="gelu"),
        learn=dict(batch_size=32, learning_rate=3e-3, schedule="cosine", warmup_iter=100, max_grad_norm=1.0),
    ),
    evaluator=dict(episodes_per_task=2),
    pipeline=dict(train_iter=2000, eval_freq=0),
)
create_config = EasyDict(env=dict(type="ml1_reach"), policy=dict(type="prompt_dt"))
