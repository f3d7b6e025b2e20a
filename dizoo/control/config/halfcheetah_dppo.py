"""DPPO on halfcheetah. It first pre-trains halfcheetah_diffusion_bc, on dataset.path if that is set."""

from easydict import EasyDict

from dizoo.control.fine_tuning import dppo

main_config = dppo("halfcheetah_diffusion_bc")
create_config = EasyDict(env=dict(type="gym_halfcheetah"), policy=dict(type="dppo"))
