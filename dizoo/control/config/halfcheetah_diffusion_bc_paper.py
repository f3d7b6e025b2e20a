"""The DPPO paper's pre-training on D4RL's halfcheetah-medium-v2."""

from easydict import EasyDict

from dizoo.control.fine_tuning import paper_diffusion_bc

main_config = paper_diffusion_bc("halfcheetah-medium-v2")
create_config = EasyDict(env=dict(type="gym_halfcheetah"), policy=dict(type="diffusion_bc"))
