"""Prompt-DT on walker-param with the paper's network, batch and schedule."""

from easydict import EasyDict

from dizoo.recipes import paper_prompt_dt

main_config = paper_prompt_dt(training_tasks=45)
create_config = EasyDict(env=dict(type="walker_param"), policy=dict(type="prompt_dt"))
