"""Sable with memory over time on the 8x8 foraging task."""

from easydict import EasyDict

from dizoo.multi_agent.recipes import sable

main_config = sable(400_000, memory=True)
create_config = EasyDict(env=dict(type="lbf", id="Foraging-2s-8x8-2p-2f-coop-v3"), policy=dict(type="sable"))
