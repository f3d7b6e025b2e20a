"""The zoo's entry point. It only says where each name lives, so that loading it costs nothing."""

from dingen import CONFIG_REGISTRY, DATASET_REGISTRY, ENV_REGISTRY, EVALUATOR_REGISTRY, REWARD_REGISTRY

RUNNERS = ("hopper", "halfcheetah", "walker2d")
# The policies that each family has a config for that sets nothing.
AT_DEFAULTS = {
    **dict.fromkeys(("ant_dir", "cheetah_dir", "hopper_param", "point_robot", "walker_param"), ("belief",)),
    **dict.fromkeys(("ml1_pick_place", "ml1_reach"), ("belief", "metadiffuser")),
    "cheetah_vel": ("belief", "metadiffuser", "prompt_dt"),
}
_BASELINES = ("focal", "csro", "unicorn", "meta_dt", "ad")
# The policies that each family has a config for on mixed logs.
ON_MIXED_LOGS = {
    **dict.fromkeys(("ant_dir", "cheetah_vel", "point_robot"), _BASELINES),
    "dark_room": ("belief", "prompt_dt", "meta_dt", "ad"),
}
_LOCOMOTION = [f"{env}-medium{mix}" for env in RUNNERS for mix in ("", "-replay", "-expert")]
_MAZES = ("umaze", "umaze-diverse", "medium-play", "medium-diverse", "large-play", "large-diverse")
# The D4RL id and the policy of each config that has published settings for that id.
D4RL_PAPERS = {
    f"{dataset.replace('-', '_')}_{policy}_paper": (f"{dataset}-v2", policy)
    for datasets, policies in (
        (_LOCOMOTION, ("bc", "td3bc", "iql", "rebrac", "dt", "diffuser")),
        ([f"antmaze-{maze}" for maze in _MAZES], ("bc", "td3bc", "iql", "rebrac", "fql")),
    )
    for dataset in datasets
    for policy in policies
}

_TUNED = ("prompt_dt", "metadiffuser")
_SINGLE_TASK = ("bc", "td3bc", "iql", "rebrac", "fql", "dt", "diffusion_bc", "dppo", "ppo")
# Each family's suite, its module there, and the endings of the configs that have a file in that suite.
_FAMILIES = {
    "cheetah_vel": ("mujoco", "cheetah", ("prompt_dt_speeds", "metadiffuser_tuned", "sac")),
    "cheetah_dir": ("mujoco", "cheetah", (*_TUNED, "sac")),
    "ant_dir": ("mujoco", "ant", (*_TUNED, "sac")),
    "hopper_param": ("mujoco", "varied_physics", (*_TUNED, "sac")),
    "walker_param": ("mujoco", "varied_physics", (*_TUNED, "sac")),
    "point_robot": ("point_robot", "family", _TUNED),
    "dark_room": ("dark_room", "family", ()),
    "ml1_reach": ("metaworld", "ml1", ("prompt_dt",)),
    "ml1_pick_place": ("metaworld", "ml1", ("prompt_dt",)),
    "gym_pendulum": ("control", "envs", (*_SINGLE_TASK, "sac")),
    **{f"gym_{env}": ("control", "envs", ("sac",)) for env in RUNNERS},
}
_MULTI_AGENT = (
    "lbf_5x5_sable",
    "lbf_5x5_ppo",
    "lbf_8x8_sable",
    "lbf_8x8_sable_memory",
    "lbf_8x8_ppo",
    "rware_tiny_sable",
    "rware_tiny_ppo",
    "spread_sable",
)

for family, (suite, module, recipes) in _FAMILIES.items():
    ENV_REGISTRY.declare(family, f"dizoo.{suite}.{module}")
    for recipe in recipes:
        name = f"{family.removeprefix('gym_')}_{recipe}"
        CONFIG_REGISTRY.declare(name, f"dizoo.{suite}.config.{name}")

for family, policies in AT_DEFAULTS.items():
    is_ablated = family in ("ant_dir", "cheetah_vel", "point_robot")
    ablations = ("mt_dt", "mt_bc", "prompt_bc", "mt_bc_finetune") if is_ablated else ()
    for ending in (*policies, *ablations, "prompt_dt_paper", "metadiffuser_paper"):
        CONFIG_REGISTRY.declare(f"{family}_{ending}", "dizoo.meta_configs")

for family, policies in ON_MIXED_LOGS.items():
    for policy in policies:
        CONFIG_REGISTRY.declare(f"{family}_{policy}", "dizoo.meta_configs")

for env in RUNNERS:
    for ending in (*_SINGLE_TASK, "diffuser", "diffusion_bc_paper", "dppo_paper"):
        CONFIG_REGISTRY.declare(f"{env}_{ending}", "dizoo.control.runner_configs")

for name in D4RL_PAPERS:
    CONFIG_REGISTRY.declare(name, "dizoo.control.paper_configs")

CONFIG_REGISTRY.declare("cartpole_iql", "dizoo.control.config.cartpole_iql")

for family in ("beacon", "beacon_offset"):
    ENV_REGISTRY.declare(family, "dizoo.beacon.family")
for name in ("beacon_bc", "beacon_iql", "beacon_offset_prompt_dt"):
    CONFIG_REGISTRY.declare(name, "dizoo.beacon.pixel_configs")

ENV_REGISTRY.declare("pusht", "dizoo.pusht.family")
EVALUATOR_REGISTRY.declare("pusht", "dizoo.pusht.protocol")
for policy in ("bc", "diffusion_bc", "pixels_diffusion_bc", "dppo", "ppo"):
    CONFIG_REGISTRY.declare(f"pusht_{policy}", "dizoo.pusht.demonstration_configs")

for family in ("lbf", "rware"):
    ENV_REGISTRY.declare(family, "dizoo.multi_agent.grids")
for name in _MULTI_AGENT:
    CONFIG_REGISTRY.declare(name, f"dizoo.multi_agent.config.{name}")

DATASET_REGISTRY.declare("addition", "dizoo.language.addition")
for name in ("addition_grpo", "addition_mapo", "gsm8k_mapo"):
    CONFIG_REGISTRY.declare(name, f"dizoo.language.config.{name}")

for name in ("digits", "fashion_mnist"):
    DATASET_REGISTRY.declare(name, "dizoo.images.datasets")
REWARD_REGISTRY.declare("bold_strokes", "dizoo.images.rewards")
for name in ("digits_flow", "digits_flow_grpo", "fashion_rae", "fashion_t5", "imagenet_rae_paper"):
    CONFIG_REGISTRY.declare(name, f"dizoo.images.config.{name}")
