"""Prompt-DT on cheetah-vel, with every setting at its default."""

from easydict import EasyDict

main_config = EasyDict()
create_config = EasyDict(env=dict(type="cheetah_vel"), policy=dict(type="prompt_dt"))
