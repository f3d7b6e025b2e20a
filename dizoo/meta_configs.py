"""The meta-RL configs that follow from a family and a method. One that is tuned has a file of its own."""

from collections.abc import Mapping
from typing import Any

from dizoo.mujoco.config import ant_dir_prompt_dt, cheetah_vel_prompt_dt_speeds
from dizoo.plugin import AT_DEFAULTS, ON_MIXED_LOGS
from dizoo.point_robot.config import point_robot_prompt_dt
from dizoo.recipes import changed, multi_task_dt, paper_metadiffuser, paper_prompt_dt

# Training tasks, and the target return and scale where the paper gives them.
_PAPER_PROMPT_DT = {
    "ant_dir": (45, 500, 500),
    "cheetah_dir": (2, 1500, 1000),
    "cheetah_vel": (35, 0, 500),
    "hopper_param": (45,),
    "ml1_pick_place": (45,),
    "ml1_reach": (15,),
    "point_robot": (45,),
    "walker_param": (45,),
}
_PAPER_METADIFFUSER: dict[str, dict[str, Any]] = {
    "ant_dir": dict(horizon=32, context_length=10),
    "hopper_param": dict(horizon=32, context_length=20),
    "point_robot": dict(horizon=4, context_length=4, guidance_weight=1.2, dynamics_to_reward=0.5),
    "walker_param": dict(
        horizon=32, context_length=20, condition_dropout=0.2, guidance_weight=1.8, dynamics_to_reward=2
    ),
    # The paper has no Meta-World task, so those take the cheetah's.
    **{
        family: dict(horizon=16, context_length=10)
        for family in ("cheetah_dir", "cheetah_vel", "ml1_pick_place", "ml1_reach")
    },
}
# The Prompt-DT that a family's ablations derive from, and the steps and rate of fine-tuning.
_ABLATED = {
    "ant_dir": (ant_dir_prompt_dt.main_config, 50, 3e-3),
    "cheetah_vel": (cheetah_vel_prompt_dt_speeds.main_config, 50, 1e-3),
    "point_robot": (point_robot_prompt_dt.main_config, 200, 1e-3),
}

configs: dict[str, tuple[str, Mapping[str, Any]]] = {}


def _add(family: str, ending: str, policy: str, summary: str, settings: Mapping[str, Any]) -> None:
    config = changed(settings, env=dict(type=family), policy=dict(type=policy))
    configs[f"{family}_{ending}"] = summary.format(family.replace("_", "-")), config


for family, policies in AT_DEFAULTS.items():
    for policy in policies:
        _add(family, policy, policy, f"`{policy}` on {{}}, with every setting at its default.", {})

for family, policies in ON_MIXED_LOGS.items():
    for policy in policies:
        mixed: dict[str, Any] = dict(dataset=dict(quality="mixed"))
        if family == "dark_room":
            mixed["evaluator"] = dict(type="adaptation")
        _add(family, policy, policy, f"`{policy}` at its defaults, on mixed logs of {{}}.", mixed)

for family, arguments in _PAPER_PROMPT_DT.items():
    summary = "Prompt-DT on {} with the paper's network, batch and schedule."
    _add(family, "prompt_dt_paper", "prompt_dt", summary, paper_prompt_dt(*arguments))

for family, options in _PAPER_METADIFFUSER.items():
    summary = "MetaDiffuser on {} with the paper's U-Net, horizon and schedule."
    _add(family, "metadiffuser_paper", "metadiffuser", summary, paper_metadiffuser(**options))

for family, (prompt_dt, steps, rate) in _ABLATED.items():
    cloning = changed(prompt_dt, policy=dict(use_prompt=False, use_returns=False))
    fine_tuning = dict(type="finetune", steps=steps, batch_size=64, learning_rate=rate)
    for ending, summary, settings in (
        ("mt_dt", "A multi-task Decision Transformer on {}: it has no prompt.", multi_task_dt(prompt_dt)),
        ("mt_bc", "Multi-task behaviour cloning on {}, with no prompt and no returns.", cloning),
        (
            "mt_bc_finetune",
            "Multi-task behaviour cloning on {}, fine-tuned on each scored task's demonstrations.",
            changed(cloning, evaluator=fine_tuning),
        ),
        (
            "prompt_bc",
            "Prompted behaviour cloning on {}: Prompt-DT with no returns in its history.",
            changed(prompt_dt, policy=dict(use_returns=False)),
        ),
    ):
        _add(family, ending, "prompt_dt", summary, settings)
