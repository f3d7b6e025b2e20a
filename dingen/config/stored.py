"""Reading a config that an earlier release stored, so that the run keeps its own settings."""

from typing import Any

# By section and type: each key that release 1 lacked, with the value that behaves as that release did.
_BEFORE_THE_KEY_EXISTED: dict[tuple[str, str], dict[str, Any]] = {
    ("dataset", "meta_traj"): {"best_episodes": 1.0},
    ("policy", "metadiffuser"): {"return_margin": None, "hide_task_marks": False},
    ("policy", "prompt_dt"): {
        "return_margin": None,
        "hide_task_marks": False,
        "use_rewards": False,
        "prompt_dropout": 0.0,
        "any_prompt_share": 0.0,
    },
}


def is_stored(config: dict[str, Any]) -> bool:
    """Tell a run's config.json, which spells out every key, from a config that a person wrote."""
    pipeline = config.get("pipeline")
    return (
        {"hooks", "loggers", "collector"} <= config.keys()
        and isinstance(pipeline, dict)
        and {"keep_checkpoints", "stall_timeout"} <= pipeline.keys()
    )


def migrated(config: dict[str, Any]) -> dict[str, Any]:
    """Return a stored config with the keys that have been added since it was written."""
    return config | {
        key: config[key] | {name: value for name, value in added.items() if name not in config[key]}
        for (key, kind), added in _BEFORE_THE_KEY_EXISTED.items()
        if isinstance(config.get(key), dict) and config[key].get("type") == kind
    }
