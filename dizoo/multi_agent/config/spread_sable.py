"""Sable with continuous actions, through PettingZoo: three agents must cover three landmarks."""

from easydict import EasyDict

from dizoo.multi_agent.recipes import sable

main_config = sable(300_000)
create_config = EasyDict(
    env=dict(type="pettingzoo", id="mpe/simple_spread-v4", options=dict(continuous_actions=True)),
    policy=dict(type="sable"),
)
