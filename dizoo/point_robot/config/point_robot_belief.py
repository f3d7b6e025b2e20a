"""Belief on point-robot, with every setting at its default."""

from easydict import EasyDict

main_config = EasyDict()
create_config = EasyDict(env=dict(type="point_robot"), policy=dict(type="belief"))
