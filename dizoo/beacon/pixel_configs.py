"""Learning from pixels alone. With `-o env.pixels=false`, each is the same run from states."""

from collections.abc import Mapping
from typing import Any

from dizoo.recipes import changed

_ONE_TASK = dict(
    env=dict(type="beacon", pixels=True),
    dataset=dict(episodes_per_task=500, prompt_episodes_per_task=0),
    policy=dict(learn=dict(batch_size=128, schedule="cosine")),
    evaluator=dict(episodes_per_task=200),
    pipeline=dict(train_iter=3000, eval_freq=1000),
)

configs: dict[str, tuple[str, Mapping[str, Any]]] = {
    "beacon_bc": ("Behaviour cloning from pixels.", changed(_ONE_TASK, policy=dict(type="bc"))),
    "beacon_iql": (
        "IQL from pixels, on the logs of a slow and noisy controller.",
        changed(
            _ONE_TASK,
            dataset=dict(quality="medium"),
            policy=dict(type="iql", discount=0.9),
            pipeline=dict(train_iter=8000, eval_freq=2000),
        ),
    ),
    "beacon_offset_prompt_dt": (
        "Prompt-DT from pixels, with every setting of the policy at its default.",
        dict(
            env=dict(type="beacon_offset", pixels=True),
            policy=dict(type="prompt_dt"),
            evaluator=dict(episodes_per_task=40),
        ),
    ),
}
