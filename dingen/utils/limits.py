"""Limits that lie far above real use, so that a slip is refused at once. docs/configs.md states them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from dingen.errors import UserError

MOST_ENVS = 32_768
MOST_CATEGORIES = 65_536
MOST_PROCESSES = 256
DEEPEST_CONFIG = 32
MOST_CONFIG_VALUES = 200_000
# The greatest value of dingen's own settings, by the last part of their key.
_SETTINGS_BY_LIMIT = {
    MOST_PROCESSES: "actors workers",
    1024: "encoder_layers head_layers heads kernel_radius layers mlp_ratio multipliers threads",
    MOST_ENVS: "env_num",
    65_536: "action_repeat batches candidates chunk_length context_length encoder_size episodes epochs "
    "group_size head_width hidden_sizes iters_per_step lookahead mixture_components patch prompt_length "
    "prompt_segments rank replan_every reward_features rollout_steps sampling_steps shown size steps "
    "trials_per_task tuned_steps width windows_per_prompt",
    100_000: "episodes_per_task prompt_episodes_per_task",
    524_288: "max_new_tokens max_prompt_tokens max_tokens max_tasks rollout_length",
    2**24: "batch_size episode_length random_steps samples train_size",
    2**28: "capacity",
}
GREATEST_SETTING = {name: limit for limit, names in _SETTINGS_BY_LIMIT.items() for name in names.split()}

_ALLOCATION_FAILURE = re.compile(
    r"can't allocate memory|not enough memory|out of memory|std::bad_alloc", re.I
)


@contextmanager
def memory_explained() -> Iterator[None]:
    """Sizes that are each within their limit can still be too large together."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _ALLOCATION_FAILURE.search(str(error)):
            raise
        asked = re.search(r"allocate ([\d.]+ \w+)", str(error))
        raise UserError(
            f"The memory ran out{f' at a request for {asked[1]}' if asked else ''}. Lower "
            "policy.learn.batch_size or set policy.learn.micro_batch_size, or make the models, the windows "
            "or the number of environments smaller."
        ) from error
