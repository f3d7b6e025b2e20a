"""Belief on walker-param, with every setting at its default."""

from easydict import EasyDict

main_config = EasyDict()
create_config = EasyDict(env=dict(type="walker_param"), policy=dict(type="belief"))
