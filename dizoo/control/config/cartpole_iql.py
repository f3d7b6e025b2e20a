"""IQL with discrete actions on CartPole: logs of random play, or a file in dataset.path."""

from easydict import EasyDict

main_config = EasyDict(
    env=dict(id="CartPole-v1"),
    dataset=dict(quality="random", episodes_per_task=500, prompt_episodes_per_task=0),
    policy=dict(target_rate=0.04, learn=dict(batch_size=256, schedule="cosine")),
    evaluator=dict(episodes_per_task=30),
    pipeline=dict(train_iter=3000),
)
create_config = EasyDict(env=dict(type="gym"), policy=dict(type="iql"))
