"""Independent PPO in the tiny warehouse, as Sable's baseline."""

from easydict import EasyDict

from dizoo.multi_agent.recipes import for_warehouse, independent_ppo

main_config = for_warehouse(independent_ppo)
create_config = EasyDict(env=dict(type="rware"), policy=dict(type="ppo"))
