"""The behaviour policy of walker-param: one SAC for all its tasks."""

from easydict import EasyDict

main_config = EasyDict(
    policy=dict(discount=0.97, task_scale=0.15, learn=dict(batch_size=256, schedule="cosine")),
    # A step lasts 8 ms. Without held actions it is slow to get past leaning forwards and diving.
    collector=dict(all_tasks=True, action_repeat=3),
    pipeline=dict(env_step=404_000, threads=1, log_freq=500, eval_freq=5000, save_freq=10_000),
)
create_config = EasyDict(env=dict(type="walker_param"), policy=dict(type="sac"))
