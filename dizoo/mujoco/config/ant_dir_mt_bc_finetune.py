"""Multi-task behaviour cloning on ant-dir, fine-tuned on each scored task's demonstrations."""

from dizoo.mujoco.config import ant_dir_mt_bc as base
from dizoo.recipes import changed

main_config = changed(
    base.main_config, evaluator=dict(type="finetune", steps=50, batch_size=64, learning_rate=3e-3)
)
create_config = base.create_config
