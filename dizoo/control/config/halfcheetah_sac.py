"""The behaviour policy that makes the zoo's halfcheetah data."""

from easydict import EasyDict

main_config = EasyDict(
    policy=dict(discount=0.98, learn=dict(batch_size=256, schedule="cosine")),
    collector=dict(iters_per_step=2),
    evaluator=dict(explore=True),
    pipeline=dict(env_step=400_000, threads=1, log_freq=500, eval_freq=4000, save_freq=10_000),
)
create_config = EasyDict(env=dict(type="gym_halfcheetah"), policy=dict(type="sac"))
