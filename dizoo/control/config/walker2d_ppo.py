"""Gaussian PPO on walker2d, DPPO's baseline. It first pre-trains walker2d_bc."""

from easydict import EasyDict

from dizoo.control.fine_tuning import gaussian_ppo

main_config = gaussian_ppo("walker2d_bc")
create_config = EasyDict(env=dict(type="gym_walker2d"), policy=dict(type="ppo"))
