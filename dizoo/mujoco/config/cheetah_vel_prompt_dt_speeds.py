"""Prompt-DT on cheetah-vel with a prompt of speeds alone, for the published prompt files."""

from easydict import EasyDict

from dizoo.recipes import plain_prompt_dt

main_config = plain_prompt_dt(
    policy=dict(
        context_length=1,
        windows_per_prompt=8,
        prompt_segments=15,
        prompt_length=1,
        prompt_columns=[8],  # The forward speed.
        head="mixture",
        mixture_components=16,
        mixture_min_std=0.08,
        lookahead=3,
        use_timesteps=False,
        ignore_columns=[17, 18, 19],  # The torso's position.
        target_return=0,
        return_scale=500,
        return_noise=0.3,
        model=dict(activation="gelu"),
        learn=dict(
            batch_size=35,
            learning_rate=5e-3,
            schedule="cosine",
            warmup_iter=200,
            weight_decay=0.2,
            max_grad_norm=1.0,
        ),
    ),
    evaluator=dict(episodes_per_task=10),
    pipeline=dict(eval_freq=1000),
)
create_config = EasyDict(env=dict(type="cheetah_vel"), policy=dict(type="prompt_dt"))
