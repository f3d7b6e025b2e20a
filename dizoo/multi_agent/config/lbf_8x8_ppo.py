"""Independent PPO with shared weights on the 8x8 foraging task."""

from easydict import EasyDict

from dizoo.multi_agent.recipes import independent_ppo

main_config = independent_ppo(800_000)
create_config = EasyDict(env=dict(type="lbf", id="Foraging-2s-8x8-2p-2f-coop-v3"), policy=dict(type="ppo"))
