"""Prompt-DT on ML1 reach with the paper's network, batch and schedule."""

from easydict import EasyDict

from dizoo.recipes import paper_prompt_dt

main_config = paper_prompt_dt(training_tasks=15)
create_config = EasyDict(env=dict(type="ml1_reach"), policy=dict(type="prompt_dt"))
