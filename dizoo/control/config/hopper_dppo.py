"""DPPO on hopper. It first pre-trains hopper_diffusion_bc, on dataset.path if that is set."""

from easydict import EasyDict

from dizoo.control.fine_tuning import dppo

main_config = dppo("hopper_diffusion_bc")
create_config = EasyDict(env=dict(type="gym_hopper"), policy=dict(type="dppo"))
