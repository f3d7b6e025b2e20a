"""Prompted behaviour cloning on point-robot: Prompt-DT with no returns in its history."""

from dizoo.point_robot.config import point_robot_prompt_dt as base
from dizoo.recipes import changed

main_config = changed(base.main_config, policy=dict(use_returns=False))
create_config = base.create_config
