"""Sable in the tiny warehouse, with two robots."""

from easydict import EasyDict

from dizoo.multi_agent.recipes import sable

main_config = sable(1_000_000)
create_config = EasyDict(env=dict(type="rware"), policy=dict(type="sable"))
