"""Diffuser on walker2d: the zoo's medium data, or a file or a D4RL id in dataset.path."""

from easydict import EasyDict

from dizoo.control.recipes import runner

main_config = runner("diffuser")
create_config = EasyDict(env=dict(type="gym_walker2d"), policy=dict(type="diffuser"))
