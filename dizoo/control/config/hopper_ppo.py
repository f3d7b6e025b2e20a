"""Gaussian PPO on hopper, DPPO's baseline. It first pre-trains hopper_bc."""

from easydict import EasyDict

from dizoo.control.fine_tuning import gaussian_ppo

main_config = gaussian_ppo("hopper_bc")
create_config = EasyDict(env=dict(type="gym_hopper"), policy=dict(type="ppo"))
