"""DPPO on walker2d. It first pre-trains walker2d_diffusion_bc, on dataset.path if that is set."""

from easydict import EasyDict

from dizoo.control.fine_tuning import dppo

main_config = dppo("walker2d_diffusion_bc")
create_config = EasyDict(env=dict(type="gym_walker2d"), policy=dict(type="dppo"))
