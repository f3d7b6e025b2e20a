"""ReBRAC on the pendulum: the zoo's medium data, or a file in dataset.path."""

from easydict import EasyDict

main_config = EasyDict(
    dataset=dict(quality="medium", episodes_per_task=200, prompt_episodes_per_task=0),
    policy=dict(
        actor_penalty=0.15,
        discount=0.98,
        target_rate=0.04,
        reward_scale=0.1,
        learn=dict(batch_size=256, schedule="cosine"),
    ),
    evaluator=dict(episodes_per_task=100),
    pipeline=dict(train_iter=6000, eval_freq=2000, save_freq=2000),
)
create_config = EasyDict(env=dict(type="gym_pendulum"), policy=dict(type="rebrac"))
