"""Reading a config that an earlier release stored, so that the run keeps its own settings."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

# By section and type: each key that release 1 lacked, with the value that behaves as that release did.
_BEFORE_THE_KEY_EXISTED: dict[tuple[str, str], dict[str, Any]] = {
    ("dataset", "meta_traj"): {"best_episodes": 1.0, "task_ids": "sorted"},
    ("policy", "metadiffuser"): {"return_margin": None, "hide_task_marks": False},
    ("policy", "prompt_dt"): {
        "return_margin": None,
        "hide_task_marks": False,
        "use_rewards": False,
        "prompt_dropout": 0.0,
        "any_prompt_share": 0.0,
    },
}
# Release 1 took these keys for text and images too, and ignored them. Now they are refused there.
_HAD_NO_TASKS = ("grpo", "flow_grpo", "image_generator")
_SPLIT_KEYS: dict[str, dict[str, Any]] = {
    "env": {"test_tasks": None, "train_tasks": None, "validation_tasks": None, "out_of_range": False},
    "collector": {"all_tasks": False},
}
# Leaving one of these out of a config says something, and a stored run must not undo that.
_NOT_DEFAULTS = ("import_names", "init_from", "path", "quality")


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
    config = _without_ignored_splits(config)
    return config | {
        key: config[key] | {name: value for name, value in added.items() if name not in config[key]}
        for (key, kind), added in _BEFORE_THE_KEY_EXISTED.items()
        if isinstance(config.get(key), dict) and config[key].get("type") == kind
    }


def _without_ignored_splits(config: dict[str, Any]) -> dict[str, Any]:
    policy = config.get("policy")
    if not (isinstance(policy, dict) and policy.get("type") in _HAD_NO_TASKS):
        return config
    return config | {
        key: {name: unset.get(name, value) for name, value in config[key].items()}
        for key, unset in _SPLIT_KEYS.items()
        if isinstance(config.get(key), dict)
    }


def keep_earlier_defaults(values: dict[str, Any], path: Path, sections: Sequence[str]) -> None:
    """If release 1 wrote the run or checkpoint at `path`, fill in from it what these sections leave out.

    The config that made a run then still describes that run, although defaults have changed since.
    """
    stored = _config_at(path) or {}
    earlier = migrated(stored)
    for key in sections:
        given = values.get(key) or {}
        if isinstance(given, dict) and earlier.get(key) != stored.get(key):
            values[key] = _filled(given, earlier[key])


def _config_at(path: Path) -> dict[str, Any] | None:
    """A file that cannot be read is left for whatever opens the run, which says what is wrong with it."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        if (manifest := path / "manifest.json").exists():
            return dict(json.loads(manifest.read_bytes())["config"])
        return dict(json.loads((path / "config.json").read_bytes()))
    return None


def _filled(given: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    if given.get("type") not in (None, stored.get("type")):
        return given
    filled = {key: value for key, value in stored.items() if key not in _NOT_DEFAULTS} | given
    return {
        key: _filled(value, stored[key])
        if isinstance(value, dict) and isinstance(stored.get(key), dict)
        else value
        for key, value in filled.items()
    }
