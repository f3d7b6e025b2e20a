"""Prompt-DT on cheetah-vel with the paper's network, batch and schedule."""

from easydict import EasyDict

main_config = EasyDict(
    dataset=dict(episodes_per_task=100),
    policy=dict(
        context_length=20,
        target_return=0,
        return_scale=500,
        model=dict(width=128, layers=3, dropout=0.1),
        learn=dict(
            batch_size=560,
            micro_batch_size=40,
            learning_rate=1e-4,
            weight_decay=1e-4,
            warmup_iter=10_000,
            max_grad_norm=0.25,
        ),
    ),
    evaluator=dict(episodes_per_task=50),
    pipeline=dict(train_iter=50_000, eval_freq=5000),
)
create_config = EasyDict(env=dict(type="cheetah_vel"), policy=dict(type="prompt_dt"))
