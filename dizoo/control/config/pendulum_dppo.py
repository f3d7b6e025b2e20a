"""DPPO on the pendulum, in half a minute. It first pre-trains pendulum_diffusion_bc."""

from easydict import EasyDict

from dizoo.control.config.pendulum_diffusion_bc import main_config as pretraining

main_config = EasyDict(
    policy=dict(
        init_from="pendulum_diffusion_bc",
        model=pretraining.policy.model,
        diffusion=pretraining.policy.diffusion,
        tuned_steps=3,
        clip=0.1,
        advantage=dict(discount=0.9, trace_decay=0.8),
        critic_warmup_iter=2,
        critic_learning_rate=3e-3,
        learn=dict(batch_size=200, learning_rate=1e-3),
    ),
    collector=dict(env_num=32, rollout_length=50, epochs=5),
    evaluator=pretraining.evaluator,
    pipeline=dict(env_step=128_000, log_freq=1, eval_freq=10, save_freq=10),
)
create_config = EasyDict(env=dict(type="gym_pendulum"), policy=dict(type="dppo"))
