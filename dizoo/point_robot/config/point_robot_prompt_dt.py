"""Prompt-DT on point-robot, sized for a laptop."""

from easydict import EasyDict

from dizoo.recipes import plain_prompt_dt

main_config = plain_prompt_dt(
    policy=dict(
        context_length=1,
        windows_per_prompt=8,
        prompt_length=3,
        prompt_start="tail",  # A demonstration ends at the goal.
        use_timesteps=False,
        return_noise=0.3,
        model=dict(width=32, activation="gelu"),
        learn=dict(batch_size=32, learning_rate=5e-3, schedule="cosine", warmup_iter=100, max_grad_norm=1.0),
    ),
    evaluator=dict(episodes_per_task=10),
    pipeline=dict(train_iter=2500, eval_freq=500),
)
create_config = EasyDict(env=dict(type="point_robot"), policy=dict(type="prompt_dt"))
