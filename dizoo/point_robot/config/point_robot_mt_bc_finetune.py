"""Multi-task behaviour cloning on point-robot, fine-tuned on each scored task's demonstrations."""

from dizoo.point_robot.config import point_robot_mt_bc as base
from dizoo.recipes import changed

main_config = changed(
    base.main_config, evaluator=dict(type="finetune", steps=200, batch_size=64, learning_rate=1e-3)
)
create_config = base.create_config
