"""A multi-task Decision Transformer on cheetah-vel: it has no prompt, only its own history."""

from dizoo.mujoco.config import cheetah_vel_prompt_dt as base
from dizoo.recipes import changed

main_config = changed(base.main_config, policy=dict(use_prompt=False))
create_config = base.create_config
