"""Sable in the tiny warehouse, with two robots."""

from easydict import EasyDict

from dizoo.multi_agent.recipes import for_warehouse, sable

main_config = for_warehouse(sable)
create_config = EasyDict(env=dict(type="rware"), policy=dict(type="sable"))
