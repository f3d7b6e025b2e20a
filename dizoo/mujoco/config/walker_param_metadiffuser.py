"""MetaDiffuser on walker-param, sized for a laptop. The hopper's settings serve it too."""

from easydict import EasyDict

from dizoo.mujoco.config import hopper_param_metadiffuser as base
from dizoo.recipes import changed

main_config = changed(base.main_config)
create_config = EasyDict(env=dict(type="walker_param"), policy=dict(type="metadiffuser"))
