"""Prompt-DT on cheetah-vel, with whole-step prompts and 5 steps of history, sized for a laptop."""

from easydict import EasyDict

main_config = EasyDict(
    policy=dict(
        # Acting by the likeliest component holds a gait better than the mean does.
        head="mixture",
        mixture_min_std=0.08,
        windows_per_prompt=2,
        model=dict(activation="gelu"),
        learn=dict(batch_size=32),
    ),
    pipeline=dict(train_iter=3000),
)
create_config = EasyDict(env=dict(type="cheetah_vel"), policy=dict(type="prompt_dt"))
