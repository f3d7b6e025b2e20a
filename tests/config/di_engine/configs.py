"""Small configs in DI-engine's keys."""

import json
from pathlib import Path

from dingen.config.overrides import overridden

_TRANSFORMER = {
    "policy.model": {"h_dim": 8, "n_blocks": 1, "n_heads": 2, "drop_p": 0.1, "context_len": 3},
    "policy.rtg_target": -5,
    "policy.learning_rate": 0.002,
    "dataset.rtg_scale": 10,
}
_PLANNER = {
    "policy.model.diffuser_model_cfg": {
        "horizon": 4,
        "n_timesteps": 2,
        "predict_epsilon": False,
        "model_cfg": {"dim": 4, "dim_mults": [1]},
    },
    "policy.learn": {"batch_size": 4, "plan_batch_size": 2},
}
_D4RL = {"env": {"type": "d4rl", "env_id": "hopper-medium-v2"}, "policy.collect.data_type": "d4rl"}
_META = {
    "env": {"type": "meta", "env_id": "PointRobot-v0"},
    "dataset": {"data_dir_prefix": "absent/buffers", "test_id": [1]},
    "policy.task_num": 4,
}
_KEYS = {
    "td3_bc": _D4RL,
    "iql": _D4RL,
    "bc": _D4RL | {"policy.continuous": True},
    "dt": _TRANSFORMER
    | {"env": {"type": "mujoco", "env_id": "Hopper-v3"}, "dataset.data_dir_prefix": "x.pkl"},
    "pd": _D4RL | _PLANNER,
    "promptdt": _META | _TRANSFORMER | {"policy.max_len": 2, "policy.model.use_prompt": True},
    "metadiffuser": _META | _PLANNER,
    "sac": {"env.type": "pendulum", "policy.random_collect_size": 8},
    "ppo": {"env.type": "cartpole", "policy.collect.n_sample": 16},
}
ALGORITHMS = list(_KEYS)


def their_config(name, changes=None):
    """Both halves in one dict. Neither of the modules that it names can be imported."""
    config = {
        "exp_name": f"logs/{name}_seed0",
        "env": {"n_evaluator_episode": 1, "evaluator_env_num": 1, "import_names": ["dizoo.their.env"]},
        "env_manager": {"type": "base"},
        "policy": {"type": name, "cuda": False, "import_names": [f"ding.policy.{name}"]},
    }
    return overridden(overridden(config, _KEYS[name]), changes or {})


def their_file(name, changes=None):
    path = Path(f"{name}_config.json")
    path.write_text(json.dumps(their_config(name, changes)))
    return path
