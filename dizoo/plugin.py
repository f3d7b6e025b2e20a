"""The zoo's entry point. It only says where each name lives, so that loading it costs nothing."""

from dingen import CONFIG_REGISTRY, DATASET_REGISTRY, ENV_REGISTRY, REWARD_REGISTRY

_METHODS = ("belief", "prompt_dt", "prompt_dt_paper", "metadiffuser", "metadiffuser_paper")
_BASELINES = ("mt_dt", "mt_bc", "prompt_bc", "mt_bc_finetune")
_OFFLINE = ("bc", "td3bc", "iql", "dt", "sac")
_FINE_TUNING = ("diffusion_bc", "dppo", "ppo")
# Each family's suite, its module there, and the endings of its configs' names.
_FAMILIES = {
    "cheetah_vel": ("mujoco", "cheetah", (*_METHODS, *_BASELINES, "prompt_dt_speeds", "sac")),
    "cheetah_dir": ("mujoco", "cheetah", (*_METHODS, "sac")),
    "ant_dir": ("mujoco", "ant", (*_METHODS, *_BASELINES, "sac")),
    "hopper_param": ("mujoco", "varied_physics", (*_METHODS, "sac")),
    "walker_param": ("mujoco", "varied_physics", (*_METHODS, "sac")),
    "point_robot": ("point_robot", "family", (*_METHODS, *_BASELINES)),
    "ml1_reach": ("metaworld", "ml1", _METHODS),
    "ml1_pick_place": ("metaworld", "ml1", _METHODS),
    "gym_pendulum": ("control", "envs", (*_OFFLINE, *_FINE_TUNING)),
    **dict.fromkeys(
        ("gym_hopper", "gym_halfcheetah", "gym_walker2d"),
        ("control", "envs", (*_OFFLINE, *_FINE_TUNING, "diffuser", "diffusion_bc_paper", "dppo_paper")),
    ),
}
_MULTI_AGENT = (
    "lbf_5x5_sable",
    "lbf_5x5_ppo",
    "lbf_8x8_sable",
    "lbf_8x8_sable_memory",
    "lbf_8x8_ppo",
    "rware_tiny_sable",
    "spread_sable",
)

for family, (suite, module, recipes) in _FAMILIES.items():
    ENV_REGISTRY.declare(family, f"dizoo.{suite}.{module}")
    for recipe in recipes:
        name = f"{family.removeprefix('gym_')}_{recipe}"
        CONFIG_REGISTRY.declare(name, f"dizoo.{suite}.config.{name}")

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
