"""Prompt-DT on ant-dir, sized for a laptop."""

from easydict import EasyDict

main_config = EasyDict(
    dataset=dict(episodes_per_task=6, prompt_episodes_per_task=2),
    policy=dict(learn=dict(learning_rate=3e-3, schedule="cosine", warmup_iter=100, max_grad_norm=1.0)),
    evaluator=dict(episodes_per_task=10),
    pipeline=dict(train_iter=3000, eval_freq=0),
)
create_config = EasyDict(env=dict(type="ant_dir"), policy=dict(type="prompt_dt"))
