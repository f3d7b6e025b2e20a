"""Prompt-DT on cheetah-vel, sized for a laptop."""

from easydict import EasyDict

main_config = EasyDict(
    policy=dict(
        head="mixture",
        learn=dict(learning_rate=2e-3, schedule="cosine", warmup_iter=200, max_grad_norm=1.0),
    ),
    pipeline=dict(eval_freq=1000),
)
create_config = EasyDict(env=dict(type="cheetah_vel"), policy=dict(type="prompt_dt"))
