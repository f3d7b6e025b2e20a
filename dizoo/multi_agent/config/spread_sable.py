"""Sable with continuous actions, through PettingZoo: three agents must cover three landmarks."""

from easydict import EasyDict

from dizoo.multi_agent.recipes import sable
from dizoo.recipes import changed

main_config = changed(
    sable(300_000),
    policy=dict(advantage=dict(discount=0.9), entropy_weight=0.01),
    collector=dict(env_num=64, rollout_length=25),
    evaluator=dict(episodes_per_task=50, explore=False),
)
create_config = EasyDict(
    env=dict(type="pettingzoo", id="mpe/simple_spread-v4", options=dict(continuous_actions=True)),
    policy=dict(type="sable"),
)
