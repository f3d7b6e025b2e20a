"""Gaussian PPO on halfcheetah, DPPO's baseline. It first pre-trains halfcheetah_bc."""

from easydict import EasyDict

from dizoo.control.fine_tuning import gaussian_ppo

main_config = gaussian_ppo("halfcheetah_bc")
create_config = EasyDict(env=dict(type="gym_halfcheetah"), policy=dict(type="ppo"))
