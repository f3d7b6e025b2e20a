"""Multi-task behaviour cloning on ant-dir, with no prompt and no returns."""

from dizoo.mujoco.config import ant_dir_prompt_dt as base
from dizoo.recipes import changed

main_config = changed(base.main_config, policy=dict(use_prompt=False, use_returns=False))
create_config = base.create_config
