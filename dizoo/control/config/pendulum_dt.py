"""Decision Transformer on the pendulum: the zoo's medium data, or a file in dataset.path."""

from easydict import EasyDict

main_config = EasyDict(
    dataset=dict(quality="medium", episodes_per_task=200, prompt_episodes_per_task=0),
    policy=dict(context_length=3, learn=dict(learning_rate=2e-3, schedule="cosine", warmup_iter=200)),
    evaluator=dict(episodes_per_task=100),
    pipeline=dict(train_iter=2000, eval_freq=1000, save_freq=2000),
)
create_config = EasyDict(env=dict(type="gym_pendulum"), policy=dict(type="dt"))
