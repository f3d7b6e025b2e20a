"""The behaviour policy of ant-dir: one SAC for all its tasks."""

from easydict import EasyDict

main_config = EasyDict(
    policy=dict(
        discount=0.97,
        initial_temperature=0.1,
        entropy_per_action=-1.25,
        model=dict(hidden_sizes=[192, 192]),
        learn=dict(batch_size=256, schedule="cosine"),
    ),
    collector=dict(all_tasks=True, relabel=0.4, env_num=12),
    pipeline=dict(env_step=420_000, threads=1, log_freq=500, eval_freq=14_000, save_freq=14_000),
)
create_config = EasyDict(env=dict(type="ant_dir"), policy=dict(type="sac"))
