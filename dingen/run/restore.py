"""From a checkpoint back to a policy."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import torch

from dingen.config.incidental import is_among
from dingen.config.load import ConfigSource, load_config
from dingen.config.overrides import flatten
from dingen.config.validate import NEEDS_CONFIG, import_named_modules, validate_section, without_imports
from dingen.errors import UserError
from dingen.policies.algorithm import Algorithm
from dingen.registry import POLICY_REGISTRY
from dingen.run.checkpoint import Checkpoint, open_checkpoint
from dingen.utils.system.devices import choose_device

_SCALERS = "observation_scaler.", "action_scaler."
_SHIFT = "policy.image_encoder.random_shift "

_log = logging.getLogger(__name__)


def load_policy(path: str | os.PathLike[str], config: ConfigSource | None = None, device: str = "cpu") -> Any:
    """Load the policy of a run folder or checkpoint, to `act`, `answer` or `sample` with no dataset.

    A checkpoint imports nothing. If the policy was defined in a config file or through
    `import_names`, pass that `config`; it is read only for what it registers.
    """
    checkpoint = open_checkpoint(path)
    if config is not None:
        import_named_modules(load_config(config))
    try:
        settings = validate_section("policy", without_imports(checkpoint.config["policy"]))
    except UserError as error:
        raise UserError(f"{checkpoint.path}: {error} {NEEDS_CONFIG}: load_policy(path, config).") from error
    # Building draws initial weights, which must not disturb the caller's random numbers.
    with torch.random.fork_rng(devices=[]):
        policy = POLICY_REGISTRY.build(settings, checkpoint.spec_for(POLICY_REGISTRY.get(settings.type)))
    load_weights(policy, checkpoint)
    return policy.to(choose_device(device, "device")).eval()


def load_weights(policy: Algorithm, checkpoint: Checkpoint) -> None:
    """Copy the checkpoint's weights and statistics into `policy`, or say why they do not fit."""
    stored, expected = checkpoint.tensors("policy"), policy.state_dict()
    # Release 1 gave image generators scalers, which they never used.
    stored = {key: stored[key] for key in stored if key in expected or not key.startswith(_SCALERS)}
    trained_as, name = checkpoint.config["policy"].get("type"), policy.config.type
    changed = differences(
        {"policy": checkpoint.config["policy"]},
        {"policy": policy.config.model_dump(mode="json")},
        ignore=("policy.learn", "policy.init_from", *["policy.type"] * (trained_as in policy.starts_from)),
    )
    if trained_as in policy.starts_from:
        stored = policy.inherit(stored)
    elif policy.starts_from and trained_as != name:
        raise UserError(
            f"The checkpoint {checkpoint.path} holds a '{trained_as}' policy, which '{name}' cannot start "
            f"from. Name a run of {' or '.join([*policy.starts_from, name])}."
        )
    settings = [
        *policy.settings_of_weights,
        *["image_encoder.image_size"] * bool(checkpoint.stored_spec.get("cameras")),
    ]
    fixed = tuple(f"policy.{key}{ending}" for key in settings for ending in ". ")
    if unfit := [change for change in changed if change.startswith(fixed) and not change.startswith(_SHIFT)]:
        raise UserError(
            f"The checkpoint {checkpoint.path} does not fit this policy: {'; '.join(unfit)}. Use the "
            "settings that it was trained with."
        )
    for key in sorted(stored.keys() | expected.keys()):
        there, here = (tuple(side[key].shape) if key in side else "absent" for side in (stored, expected))
        if there != here:
            cause = "; ".join([*changed, *_other_shapes(checkpoint, policy)]) or "other weights"
            raise UserError(
                f"The checkpoint {checkpoint.path} does not fit this policy: {key} is {there} there and "
                f"{here} here ({cause}). Use the settings and the env that it was trained with."
            )
    if changed:
        _log.warning("The policy differs from that of %s: %s.", checkpoint.path, "; ".join(changed))
    policy.load_state_dict(stored)


def _other_shapes(checkpoint: Checkpoint, policy: Algorithm) -> list[str]:
    stored = checkpoint.spec_for(type(policy))
    keys = [*vars(stored), *["action_size"] * hasattr(stored, "action_size")]
    return [
        f"it was built for {key} {getattr(stored, key)}, and the env has {getattr(policy.spec, key)}"
        for key in keys
        if getattr(stored, key) != getattr(policy.spec, key) and key not in ("action_low", "action_high")
    ]


def differences(stored: Mapping[str, Any], given: Mapping[str, Any], ignore: tuple[str, ...]) -> list[str]:
    """Describe each key that has different values in both configs and is not among `ignore`."""
    before, now = _comparable(stored), _comparable(given)
    return [
        f"{key} was {before[key]!r} and is now {now[key]!r}"
        for key in now
        if key in before and before[key] != now[key] and not is_among(key, ignore)
    ]


def _comparable(config: Mapping[str, Any]) -> dict[str, Any]:
    """A key that one config lacks passes for a later release's, so give a value to what may come and go."""
    flat = flatten(config := without_imports(config))
    inner_sections = [key.rpartition(".")[0] for key in flat if key.count(".") > 1]
    rewards = env.get("rewards") if isinstance(env := config.get("env"), Mapping) else None
    names = {"env.rewards": sorted(rewards)} if isinstance(rewards, Mapping) else {}
    return flat | dict.fromkeys(inner_sections, "set") | names
