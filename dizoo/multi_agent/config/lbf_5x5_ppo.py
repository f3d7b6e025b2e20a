"""Independent PPO with shared weights on the 5x5 foraging task."""

from easydict import EasyDict

from dizoo.multi_agent.recipes import independent_ppo

main_config = independent_ppo(120_000)
create_config = EasyDict(env=dict(type="lbf"), policy=dict(type="ppo"))
