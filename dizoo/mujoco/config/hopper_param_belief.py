"""Belief on hopper-param, with every setting at its default."""

from easydict import EasyDict

main_config = EasyDict()
create_config = EasyDict(env=dict(type="hopper_param"), policy=dict(type="belief"))
