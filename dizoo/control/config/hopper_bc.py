"""Behaviour cloning on hopper: the zoo's medium data, or a file or a D4RL id in dataset.path."""

from easydict import EasyDict

from dizoo.control.recipes import runner

main_config = runner("bc")
create_config = EasyDict(env=dict(type="gym_hopper"), policy=dict(type="bc"))
