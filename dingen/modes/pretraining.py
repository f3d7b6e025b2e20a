"""Finding the checkpoint that `policy.init_from` names. A zoo config is trained once, and cached."""

import json
import logging
from dataclasses import replace
from functools import reduce
from importlib.metadata import version
from operator import getitem
from pathlib import Path
from typing import Any

from dingen.config.load import load_config
from dingen.config.overrides import overridden
from dingen.config.schema import RunConfig
from dingen.config.validate import source_settings, without_imports
from dingen.errors import Interrupted, UserError, nearest
from dingen.modes.base import Job
from dingen.modes.launch import resolve, run_job
from dingen.registry import (
    COLLECTOR_REGISTRY,
    CONFIG_REGISTRY,
    DATASET_REGISTRY,
    ENV_REGISTRY,
    POLICY_REGISTRY,
)
from dingen.run.checkpoint import Checkpoint, open_checkpoint
from dingen.run.folder import RunFolder
from dingen.run.result import finished_result
from dingen.utils.cache import cache_folder, cached_at, digest_of
from dingen.utils.figures import figure

_HARDWARE = ("device", "threads")

_log = logging.getLogger(__name__)


def starting_checkpoint(config: RunConfig) -> Checkpoint | None:
    """Return the checkpoint to start from, if the config names one."""
    source, policy = config.policy.init_from, POLICY_REGISTRY.get(config.policy.type)
    if source is None and policy.needs_pretraining:
        raise UserError(
            f"The policy '{config.policy.type}' fine-tunes a trained one. Set policy.init_from to the run "
            f"folder or the zoo config of a {' or '.join(policy.starts_from)} policy."
        )
    return None if source is None else open_checkpoint(starting_point(config))


def starting_point(config: RunConfig) -> Path:
    """Return the run folder or checkpoint that `policy.init_from` stands for."""
    source = config.policy.init_from
    if not (path := Path(source)).is_absolute():
        return _pretrained(source, config)
    if not path.exists() and (match := nearest(path.name, CONFIG_REGISTRY.names())):
        raise UserError(
            f"policy.init_from: there is no folder {path}. Did you mean the zoo config '{match}'?"
        )
    return path


def _pretrained(name: str, config: RunConfig) -> Path:
    job = Job(resolve(_config_for(name, config), {}))
    path = cache_folder() / "pretrained" / f"{name}-{_cache_key(job.config)}"

    def train(path: Path) -> None:
        _log.info("Pre-training %s first. It is cached, so later runs start at once.", name)
        try:
            run_job(replace(job, run_dir=path, resume=RunFolder(path).holds_run()))
        except Interrupted as interruption:
            raise Interrupted(
                f"Stopped while pre-training {name}, and saved. The same command continues it.",
                interruption.signal_number,
            ) from None

    result = cached_at(path, f"pre-trained {name}", train, lambda path: finished_result(RunFolder(path)))
    assert result.score is not None
    _log.info("Starting from the pre-trained %s, which scored %s, in %s", name, figure(result.score), path)
    return path


def _config_for(name: str, config: RunConfig) -> dict[str, Any]:
    """Return the pre-training run: the zoo's recipe, on this run's hardware and for weights that fit it."""
    recipe, run = load_config(name), config.to_dict()
    policy, trained = POLICY_REGISTRY.get(config.policy.type), recipe["policy"]["type"]
    if trained not in (config.policy.type, *policy.starts_from) or recipe["policy"].get("init_from"):
        raise UserError(
            f"policy.init_from is {name}, which is no pre-training for '{config.policy.type}'. Name a run "
            f"folder, or a config that trains {' or '.join(policy.starts_from or [config.policy.type])}."
        )
    keys = [f"policy.{key}" for key in policy.settings_of_weights]
    keys += ["evaluator.split", *(f"pipeline.{key}" for key in _HARDWARE if run["pipeline"][key])]
    shared = {key: reduce(getitem, key.split("."), run) for key in keys}
    if COLLECTOR_REGISTRY.get(source_settings(config).type).is_online:
        for key in ENV_REGISTRY.get(config.env.type).shared_with_pretraining(config):
            shared[key] = getattr(config, key).model_dump(mode="json", exclude_defaults=True)
    if (dataset := shared.get("dataset")) and dataset["type"] == (recipe.get("dataset") or {}).get(
        "type", "meta_traj"
    ):
        # The zoo's quality would choose among the user's files.
        shared["dataset"] = (
            (recipe.get("dataset") or {}) | ({"quality": None} if "path" in dataset else {}) | dataset
        )
    return overridden(overridden(recipe, dict.fromkeys(shared)), shared)


def _cache_key(config: RunConfig) -> str:
    """Return text that changes with the settings, with dingen's version and with the data."""
    settings = without_imports(config.to_dict())
    settings["pipeline"] = {key: value for key, value in settings["pipeline"].items() if key not in _HARDWARE}
    if not COLLECTOR_REGISTRY.get(source_settings(config).type).reads_logs:
        data = ""
    else:
        data = DATASET_REGISTRY.build(config.dataset, ENV_REGISTRY.build(config.env)).fingerprint()
    return digest_of(version("dingen"), json.dumps(settings, sort_keys=True), data)[:16]
