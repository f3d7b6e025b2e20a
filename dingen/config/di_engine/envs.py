"""DI-engine's envs and their data, as gymnasium's envs and dingen's datasets."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from dingen.config.di_engine.sheet import Sheet
from dingen.errors import nearest


class D4RLEntry(Protocol):
    """What the translation needs to know of a D4RL id."""

    @property
    def env_id(self) -> str | None: ...
    @property
    def env_options(self) -> dict[str, Any]: ...
    @property
    def reference_scores(self) -> tuple[float, float]: ...
    @property
    def file_name(self) -> str: ...


D4RL = Mapping[str, D4RLEntry]

# Each wrapper's gym id, where the config does not give one.
_WRAPPERS = {
    "cartpole": "CartPole-v0",
    "pendulum": "Pendulum-v1",
    "acrobot": "Acrobot-v1",
    "mountain_car": "MountainCar-v0",
    "bipedalwalker": "BipedalWalker-v3",
    "lunarlander": None,
    "mujoco": None,
}
# By name: the version that gymnasium still has with the same observations, and what else that takes.
_SUCCESSORS: dict[str, dict[str, Any]] = {
    **{name: {"id": f"{name}-v5"} for name in ("Hopper", "HalfCheetah", "Swimmer", "InvertedPendulum")},
    **{
        name: {"id": f"{name}-v4"}
        for name in ("Humanoid", "HumanoidStandup", "Reacher", "InvertedDoublePendulum")
    },
    # Some of DI-engine's own configs spell it so.
    **{
        name: {"id": "Walker2d-v5", "options": {"xml_file": "walker2d.xml"}}
        for name in ("Walker2d", "Walk2d")
    },
    "Ant": {"id": "Ant-v4", "options": {"use_contact_forces": True}},
    "LunarLander": {"id": "LunarLander-v3"},
    "LunarLanderContinuous": {"id": "LunarLanderContinuous-v3"},
}
_NEVER_TERMINATE = ("Pendulum", "HalfCheetah", "Swimmer")
_ACT_SCALE = "env.act_scale", "env.use_act_scale"


def single_env(sheet: Sheet, d4rl: D4RL) -> None:
    """Set the `env` section for an algorithm with one task."""
    wrapper, name = sheet.wrapper, sheet.get("env.env_id")
    if wrapper == "d4rl" and str(name) in d4rl:
        entry = d4rl[name]
        env = {"id": entry.env_id or name, "reference_scores": list(entry.reference_scores)}
        env |= {"options": entry.env_options} if entry.env_options else {}
        _put_env(sheet, "gym" if entry.env_id else "d4rl", env)
    elif wrapper == "d4rl":
        match = nearest(str(name), d4rl)
        fix = f"Did you mean '{match}'?" if match else "Give one such as hopper-medium-v2."
        _unless_replaced(sheet, "env.env_id", f"{name!r} is no D4RL id that dingen knows. {fix}")
    elif wrapper not in _WRAPPERS:
        _unless_replaced(
            sheet,
            "env.type",
            f"DI-engine's env {wrapper!r} has no counterpart here. If gymnasium can make it, with vectors "
            "for observations, add -o env.id=ITS_ID.",
        )
    elif isinstance(name := _WRAPPERS[wrapper] or name, str):
        _put_env(sheet, "gym", _gymnasium_env(name))
    else:
        _unless_replaced(sheet, "env.env_id", "is missing. Give a gym id such as Hopper-v3.")
    _wrappers(sheet)


def _gymnasium_env(name: str) -> dict[str, Any]:
    if name == "CartPole-v0":
        return {"id": "CartPole-v1", "episode_length": 200}
    stem, _, version = name.rpartition("-v")
    return _SUCCESSORS.get(stem, {"id": name}) if version in ("2", "3") else {"id": name}


def _is_replaced(sheet: Sheet) -> bool:
    return "env.type" in sheet.changes or "env.id" in sheet.changes


def _unless_replaced(sheet: Sheet, key: str, text: str) -> None:
    # The rest of the config is then still checked.
    sheet.put("env.type", "gym", "env.type")
    if not _is_replaced(sheet):
        sheet.refuse(key, text)


def _put_env(sheet: Sheet, kind: str, env: Mapping[str, Any]) -> None:
    sheet.put("env.type", "gym" if "env.id" in sheet.changes else kind, "env.type")
    if "env.id" in sheet.changes or sheet.value_of("env.type") not in ("gym", kind):
        return
    source = "env.env_id" if "env.env_id" in sheet.given else "env.type"
    for key, value in env.items():
        sheet.put(f"env.{key}", value, source)
    if sheet.wrapper in ("d4rl", "mujoco") and kind == "gym" and env["id"] != sheet.given.get(source):
        sheet.depart(
            source, f"It is scored in gymnasium's {env['id']}, whose MuJoCo is newer than mujoco-py's."
        )


def _wrappers(sheet: Sheet) -> None:
    sheet.expect("env.norm_reward.use_norm", False, False, "The env's rewards are not normalised.")
    sheet.expect("env.rew_clip", False, False, "Rewards are not clipped, so a fall costs all of its 100.")
    sheet.expect("env.delay_reward_step", 0, 0, "Rewards are not delayed.")
    sheet.expect("env.action_bins_per_branch", None, None, "Actions are not made discrete.")
    sheet.expect("env.continuous", True, True, "Actions are not made discrete.")
    sheet.ignore("dingen does its own standardising", "env.norm_obs.*", "env.norm_reward.*")
    sheet.ignore("actions always span the env's bounds", *_ACT_SCALE, "env.action_clip")


def standardised_observations(sheet: Sheet) -> None:
    """For the policies that standardise their observations whatever the config says."""
    sheet.expect("env.norm_obs.use_norm", False, True, "dingen always standardises observations.")


def episode_ends(sheet: Sheet, *, in_logs: bool) -> None:
    """dingen bootstraps past a time limit and never past a true end. DI-engine treats both alike."""
    key, name = "policy.learn.ignore_done", str(sheet.value_of("env.id")).partition("-")[0]
    if sheet.flag(key, False):
        if name not in _NEVER_TERMINATE:
            sheet.depart(f"{key}=True", "Values bootstrap past a time limit, but not past a true terminal.")
    # D4RL's loader leaves out the steps at a time limit.
    elif not (in_logs and sheet.wrapper == "d4rl"):
        sheet.depart(f"{key}=False", "Values bootstrap past a time limit, which is no true terminal.")


def logged_data(sheet: Sheet, d4rl: D4RL, *path_keys: str) -> None:
    """Set `dataset.path`, from the D4RL id or from the first of `path_keys` that is given."""
    path_keys = (*path_keys, "policy.collect.data_path")
    paths = {key: sheet.get(key) for key in path_keys}
    key = next((key for key in path_keys if paths[key]), path_keys[0])
    path, name = paths[key], str(sheet.given.get("env.env_id"))
    is_d4rl = sheet.wrapper == "d4rl" and name in d4rl
    kind = sheet.get("policy.collect.data_type")
    if path is not None and not isinstance(path, str):
        sheet.refuse(key, f"should be a path, but it is {path!r}.")
    elif is_d4rl and kind in ("d4rl", "diffuser_traj", None):
        # There the path is the folder that D4RL downloads into.
        file = Path(path or "").expanduser() / d4rl[name].file_name
        if path and file.is_file():
            sheet.put("dataset.path", str(file), "env.env_id", key)
        else:
            sheet.put("dataset.path", name, "env.env_id")
            if path:
                sheet.depart(f"{key}={path!r}", f"It has no {file.name}, so D4RL's usual folder is used.")
    elif path:
        sheet.put("dataset.path", _file_or_id(sheet, key, path, d4rl), key)
    elif "dataset.path" not in sheet.changes and sheet.wrapper != "d4rl":
        sheet.refuse(key, "is missing, so there is no data to learn from. Add -o dataset.path=FILE.")


def _file_or_id(sheet: Sheet, key: str, path: str, d4rl: D4RL) -> str:
    """The Decision Transformer's pickles are D4RL's datasets, named as in hopper_medium_expert-v2.pkl."""
    name = re.sub(r"\.pkl$", "", Path(path).name).replace("_", "-").lower()
    if os.path.exists(os.path.expanduser(path)) or name not in d4rl or "dataset.path" in sheet.changes:
        return path
    sheet.depart(f"{key}={path!r}", f"There is no such file, so D4RL's {name} is read.")
    return name


def rescaled_actions(sheet: Sheet) -> str | None:
    """Return the key that says so, if the logs hold actions from before the env stretched them."""
    # Of the envs whose wrappers rescale, only the pendulum has other bounds than [-1, 1].
    if sheet.wrapper == "pendulum" and sheet.value_of("dataset.path") and sheet.flag(_ACT_SCALE[0], False):
        return _ACT_SCALE[0]
    return None
