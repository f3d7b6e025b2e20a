"""Sable on Level-Based Foraging: two agents must load one food together."""

from easydict import EasyDict

from dizoo.multi_agent.recipes import sable

main_config = sable(120_000)
create_config = EasyDict(env=dict(type="lbf"), policy=dict(type="sable"))
