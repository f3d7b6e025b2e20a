"""The behaviour policy of walker-param: one SAC for all its tasks."""

from easydict import EasyDict

main_config = EasyDict(
    # With one-step targets it learns to lean forwards and dive, and never finds a gait.
    policy=dict(discount=0.99, return_steps=5, learn=dict(batch_size=256, schedule="cosine")),
    collector=dict(all_tasks=True, env_num=12),
    pipeline=dict(env_step=420_000, threads=1, log_freq=500, eval_freq=7000, save_freq=14_000),
)
create_config = EasyDict(env=dict(type="walker_param"), policy=dict(type="sac"))
