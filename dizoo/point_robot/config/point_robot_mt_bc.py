"""Multi-task behaviour cloning on point-robot, with no prompt and no returns."""

from dizoo.point_robot.config import point_robot_prompt_dt as base
from dizoo.recipes import changed

main_config = changed(base.main_config, policy=dict(use_prompt=False, use_returns=False))
create_config = base.create_config
