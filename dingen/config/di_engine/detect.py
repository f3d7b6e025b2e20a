"""Telling a DI-engine config from one of dingen's."""

from collections.abc import Mapping
from typing import Any

from dingen.registry import POLICY_REGISTRY

_ENV_KEYS = {"env_id", "collector_env_num", "evaluator_env_num", "n_evaluator_episode", "stop_value"}
_POLICY_KEYS = {"cuda", "collect", "eval", "other"}
_OUR_SECTIONS = {"pipeline", "evaluator", "collector", "hooks", "loggers"}


def is_di_engine(values: Mapping[str, Any]) -> bool:
    """It takes DI-engine's keys in two sections, so that one stray key in a dingen config stays a mistake."""
    env, policy = values.get("env"), values.get("policy")
    if not (isinstance(env, Mapping) and isinstance(policy, Mapping)):
        return False
    in_env, in_policy = bool(_ENV_KEYS & env.keys()), bool(_POLICY_KEYS & policy.keys())
    if "env_manager" in values:
        return in_env or in_policy
    # With no env_manager it may be a sound config of ours, since a plugin's keys can have any names.
    name = str(policy.get("type"))
    is_plugin = bool(policy.get("import_names")) and not _imports_ding(policy)
    is_plugin |= name in POLICY_REGISTRY.names() and POLICY_REGISTRY.package_of(name) != "dingen"
    return in_env and in_policy and not is_plugin and not _OUR_SECTIONS & values.keys()


def _imports_ding(policy: Mapping[str, Any]) -> bool:
    names = policy["import_names"]
    return isinstance(names, list) and all(str(name).startswith("ding.") for name in names)
