"""Belief on ML1 pick-place, with every setting at its default."""

from easydict import EasyDict

main_config = EasyDict()
create_config = EasyDict(env=dict(type="ml1_pick_place"), policy=dict(type="belief"))
