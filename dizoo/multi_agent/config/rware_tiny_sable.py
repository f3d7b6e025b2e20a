"""Sable in the tiny warehouse, with two robots."""

from easydict import EasyDict

from dizoo.multi_agent.recipes import sable
from dizoo.recipes import changed

main_config = changed(
    sable(1_000_000),
    policy=dict(
        advantage=dict(discount=0.99, trace_decay=0.95),
        # Most rollouts have no reward, and standardising would blow the critic's noise up to a signal.
        standardise_advantages=False,
        entropy_weight=0.002,
        track_observations=False,
    ),
    collector=dict(env_num=32, rollout_length=64),
    evaluator=dict(episodes_per_task=20),
)
create_config = EasyDict(env=dict(type="rware"), policy=dict(type="sable"))
