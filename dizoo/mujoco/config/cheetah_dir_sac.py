"""The behaviour policy of cheetah-dir: one SAC for all its tasks."""

from easydict import EasyDict

main_config = EasyDict(
    policy=dict(discount=0.98, ignore_columns=[17, 18, 19], learn=dict(batch_size=256, schedule="cosine")),
    collector=dict(all_tasks=True, relabel=0.4),
    pipeline=dict(env_step=280_000, threads=1, log_freq=500, eval_freq=2000, save_freq=10_000),
)
create_config = EasyDict(env=dict(type="cheetah_dir"), policy=dict(type="sac"))
