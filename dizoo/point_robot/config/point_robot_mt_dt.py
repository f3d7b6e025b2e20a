"""A multi-task Decision Transformer on point-robot: it has no prompt, only its own history."""

from dizoo.point_robot.config import point_robot_prompt_dt as base
from dizoo.recipes import changed

main_config = changed(base.main_config, policy=dict(use_prompt=False))
create_config = base.create_config
