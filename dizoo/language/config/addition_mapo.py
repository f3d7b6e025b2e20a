"""addition_grpo with MAPO's advantage."""

from dizoo.language.config import addition_grpo
from dizoo.recipes import changed

main_config = changed(addition_grpo.main_config, policy=dict(advantage=dict(type="mapo")))
create_config = addition_grpo.create_config
