"""A multi-task Decision Transformer on cheetah-vel: it has no prompt, only its own history."""

from dizoo.mujoco.config import cheetah_vel_prompt_dt_speeds as base
from dizoo.recipes import multi_task_dt

main_config = multi_task_dt(base.main_config)
create_config = base.create_config
