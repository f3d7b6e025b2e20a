"""Prompt-DT on cheetah-dir with the paper's network, batch and schedule."""

from easydict import EasyDict

from dizoo.recipes import paper_prompt_dt

main_config = paper_prompt_dt(training_tasks=2, target_return=1500, return_scale=1000)
create_config = EasyDict(env=dict(type="cheetah_dir"), policy=dict(type="prompt_dt"))
