"""Belief on ant-dir, with every setting at its default."""

from easydict import EasyDict

main_config = EasyDict()
create_config = EasyDict(env=dict(type="ant_dir"), policy=dict(type="belief"))
