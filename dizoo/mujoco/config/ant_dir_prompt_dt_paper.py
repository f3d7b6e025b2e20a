"""Prompt-DT on ant-dir with the paper's network, batch and schedule."""

from easydict import EasyDict

from dizoo.recipes import paper_prompt_dt

main_config = paper_prompt_dt(training_tasks=45, target_return=500, return_scale=500)
create_config = EasyDict(env=dict(type="ant_dir"), policy=dict(type="prompt_dt"))
