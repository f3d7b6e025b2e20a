"""Gaussian PPO on the pendulum, from scratch."""

from easydict import EasyDict

main_config = EasyDict(
    policy=dict(advantage=dict(discount=0.95), learn=dict(learning_rate=1e-3)),
    collector=dict(epochs=10),
    evaluator=dict(episodes_per_task=50),
    pipeline=dict(env_step=128_000, log_freq=1, eval_freq=20, save_freq=20),
)
create_config = EasyDict(env=dict(type="gym_pendulum"), policy=dict(type="ppo"))
