"""Prompt-DT on cheetah-vel with the paper's network, batch and schedule."""

from easydict import EasyDict

from dizoo.recipes import paper_prompt_dt

main_config = paper_prompt_dt(training_tasks=35, target_return=0, return_scale=500)
create_config = EasyDict(env=dict(type="cheetah_vel"), policy=dict(type="prompt_dt"))
