"""A diffusion policy on hopper: the zoo's medium data, or a file or a D4RL id in dataset.path."""

from easydict import EasyDict

from dizoo.control.fine_tuning import diffusion_bc

main_config = diffusion_bc()
create_config = EasyDict(env=dict(type="gym_hopper"), policy=dict(type="diffusion_bc"))
