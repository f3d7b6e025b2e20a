"""Gaussian PPO on the pendulum, from scratch."""

from easydict import EasyDict

main_config = EasyDict(
    policy=dict(
        advantage=dict(discount=0.95),
        target_kl=0.05,
        learn=dict(learning_rate=5e-4, schedule="linear", max_grad_norm=0.5),
    ),
    collector=dict(env_num=32, rollout_length=100, epochs=5),
    evaluator=dict(episodes_per_task=50),
    pipeline=dict(env_step=128_000, log_freq=1, eval_freq=20, save_freq=20),
)
create_config = EasyDict(env=dict(type="gym_pendulum"), policy=dict(type="ppo"))
