"""Belief on ML1 reach, with every setting at its default."""

from easydict import EasyDict

main_config = EasyDict()
create_config = EasyDict(env=dict(type="ml1_reach"), policy=dict(type="belief"))
