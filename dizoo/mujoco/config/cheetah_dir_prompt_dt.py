"""Prompt-DT on cheetah-dir, sized for a laptop."""

from easydict import EasyDict

from dizoo.recipes import plain_prompt_dt

main_config = plain_prompt_dt(
    policy=dict(
        target_return=1500,
        return_scale=1000,
        learn=dict(learning_rate=2e-3, schedule="cosine", warmup_iter=200, max_grad_norm=1.0),
    ),
    evaluator=dict(episodes_per_task=10),
    pipeline=dict(eval_freq=1000),
)
create_config = EasyDict(env=dict(type="cheetah_dir"), policy=dict(type="prompt_dt"))
