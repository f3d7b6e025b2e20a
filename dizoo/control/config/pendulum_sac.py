"""The behaviour policy that makes the zoo's pendulum data."""

from easydict import EasyDict

main_config = EasyDict(
    policy=dict(learn=dict(batch_size=256, schedule="cosine")),
    collector=dict(random_steps=2000, iters_per_step=4),
    evaluator=dict(explore=True),
    pipeline=dict(env_step=18_000, threads=1, log_freq=500, eval_freq=250, save_freq=10_000),
)
create_config = EasyDict(env=dict(type="gym_pendulum"), policy=dict(type="sac"))
