"""DPPO on walker2d with the paper's settings: 72 million steps, for a GPU and many cores."""

from easydict import EasyDict

from dizoo.control.fine_tuning import paper_dppo

main_config = paper_dppo("walker2d_diffusion_bc_paper")
create_config = EasyDict(env=dict(type="gym_walker2d"), policy=dict(type="dppo"))
