"""Prompted behaviour cloning on cheetah-vel: Prompt-DT with no returns in its history."""

from dizoo.mujoco.config import cheetah_vel_prompt_dt_speeds as base
from dizoo.recipes import changed

main_config = changed(base.main_config, policy=dict(use_returns=False))
create_config = base.create_config
