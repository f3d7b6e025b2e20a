"""A multi-task Decision Transformer on ant-dir: it has no prompt, only its own history."""

from dizoo.mujoco.config import ant_dir_prompt_dt as base
from dizoo.recipes import multi_task_dt

main_config = multi_task_dt(base.main_config)
create_config = base.create_config
