"""Sable on Level-Based Foraging: two agents that see two cells far must load two foods together."""

from easydict import EasyDict

from dizoo.multi_agent.recipes import sable

main_config = sable(400_000)
create_config = EasyDict(env=dict(type="lbf", id="Foraging-2s-8x8-2p-2f-coop-v3"), policy=dict(type="sable"))
