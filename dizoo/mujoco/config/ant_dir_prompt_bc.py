"""Prompted behaviour cloning on ant-dir: Prompt-DT with no returns in its history."""

from dizoo.mujoco.config import ant_dir_prompt_dt as base
from dizoo.recipes import changed

main_config = changed(base.main_config, policy=dict(use_returns=False))
create_config = base.create_config
