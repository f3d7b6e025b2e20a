"""Prompt-DT on hopper-param, sized for a laptop."""

from easydict import EasyDict

from dizoo.recipes import plain_prompt_dt

main_config = plain_prompt_dt(
    dataset=dict(episodes_per_task=8, prompt_episodes_per_task=1),
    policy=dict(
        context_length=1,
        windows_per_prompt=16,
        use_timesteps=False,
        return_noise=0.3,
        model=dict(activation="gelu"),
        learn=dict(batch_size=24, learning_rate=3e-3, schedule="cosine", warmup_iter=100, max_grad_norm=1.0),
    ),
    evaluator=dict(episodes_per_task=10),
    pipeline=dict(train_iter=1500, eval_freq=0),
)
create_config = EasyDict(env=dict(type="hopper_param"), policy=dict(type="prompt_dt"))
