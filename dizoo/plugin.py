"""The zoo's entry point. It only says where each name lives, so that loading it costs nothing."""

from dingen import CONFIG_REGISTRY, ENV_REGISTRY

for family in ("cheetah_vel", "cheetah_dir"):
    ENV_REGISTRY.declare(family, "dizoo.mujoco.cheetah")
    for recipe in ("prompt_dt", "prompt_dt_paper", "metadiffuser", "metadiffuser_paper", "sac"):
        CONFIG_REGISTRY.declare(f"{family}_{recipe}", f"dizoo.mujoco.config.{family}_{recipe}")
