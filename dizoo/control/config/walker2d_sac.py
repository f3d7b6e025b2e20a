"""The behaviour policy that makes the zoo's walker2d data."""

from easydict import EasyDict

main_config = EasyDict(
    policy=dict(discount=0.99, learn=dict(batch_size=256, schedule="cosine")),
    collector=dict(action_repeat=2),
    evaluator=dict(explore=True),
    pipeline=dict(env_step=480_000, threads=1, log_freq=500, eval_freq=4000, save_freq=10_000),
)
create_config = EasyDict(env=dict(type="gym_walker2d"), policy=dict(type="sac"))
