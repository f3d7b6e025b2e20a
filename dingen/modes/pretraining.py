"""Finding the checkpoint that `policy.init_from` names. A zoo config is trained once, and cached."""

import json
import logging
from dataclasses import replace
from functools import reduce
from importlib.metadata import version
from operator import getitem
from pathlib import Path
from typing import Any

from filelock import FileLock

from dingen.config.load import load_config
from dingen.config.overrides import apply_overrides
from dingen.config.schema import RunConfig
from dingen.config.validate import without_imports
from dingen.utils.cache import digest_of
from dingen.tasks.prompted.dataset import PromptDataset
from dingen.errors import Interrupted, UserError, cause_of, nearest
from dingen.modes.base import Job
from dingen.modes.launch import resolve, run_job
from dingen.registry import CONFIG_REGISTRY, DATASET_REGISTRY, ENV_REGISTRY, POLICY_REGISTRY
from dingen.run.checkpoint import Checkpoint, open_checkpoint
from dingen.run.folder import RunFolder
from dingen.run.result import Result
from dingen.utils.figures import figure
from dingen.utils.files import cache_folder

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
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Of several runs that start together, one trains and the others wait for it.
        lock = FileLock(f"{path}.lock").acquire()
    except OSError as error:
        raise UserError(
            f"Cannot cache {name} in {path.parent}: {cause_of(error)}. Set DINGEN_CACHE to a writable folder."
        ) from error
    with lock:
        result = Result.read(RunFolder(path))
        if result is None or result.status != "finished":
            _log.info("Pre-training %s first. It is cached, so later runs start at once.", name)
            try:
                result = run_job(replace(job, run_dir=path, resume=RunFolder(path).holds_run()))
            except Interrupted as interruption:
                raise Interrupted(
                    f"Stopped while pre-training {name}, and saved. The same command continues it.",
                    interruption.signal_number,
                ) from None
    assert result.score is not None
    _log.info("Starting from the pre-trained %s, which scored %s, in %s", name, figure(result.score), path)
    return path


def _config_for(name: str, config: RunConfig) -> dict[str, Any]:
    """Return the zoo config, with the run's hardware and the settings that its weights must fit.

    An online run has no other use for a dataset, so its dataset and its env are pre-training's too.
    """
    values, own = load_config(name), config.to_dict()
    policy, trained = POLICY_REGISTRY.get(config.policy.type), values["policy"]["type"]
    if trained not in (config.policy.type, *policy.starts_from) or values["policy"].get("init_from"):
        raise UserError(
            f"policy.init_from is {name}, which is no pre-training for '{config.policy.type}'. Name a run "
            f"folder, or a config that trains {' or '.join(policy.starts_from or [config.policy.type])}."
        )
    for key in policy.settings_of_weights:
        # A section is emptied first, since an override would be merged into it.
        for value in (None, reduce(getitem, key.split("."), own["policy"])):
            apply_overrides(values, {f"policy.{key}": value})
    changes = {f"pipeline.{key}": own["pipeline"][key] for key in _HARDWARE if own["pipeline"][key]}
    changes["evaluator.split"] = config.evaluator.split
    if policy.online and not issubclass(DATASET_REGISTRY.get(config.dataset.type), PromptDataset):
        # Pre-training learns nothing from rewards for images, so one serves whatever they are.
        if policy.medium == "episodes":
            values["env"] = config.env.model_dump(mode="json", exclude_defaults=True)
        changes["dataset"] = config.dataset.model_dump(mode="json", exclude_defaults=True)
        if config.dataset.type != (values.get("dataset") or {}).get("type", "meta_traj"):
            values["dataset"] = {}
        elif changes["dataset"].get("path"):
            # The zoo's quality would choose among the user's files.
            apply_overrides(values, {"dataset.quality": None})
    apply_overrides(values, changes)
    return values


def _cache_key(config: RunConfig) -> str:
    """Return text that changes with the settings, with dingen's version and with the data."""
    settings = without_imports(config.to_dict())
    settings["pipeline"] = {key: value for key, value in settings["pipeline"].items() if key not in _HARDWARE}
    if POLICY_REGISTRY.get(config.policy.type).online:
        data = ""
    else:
        data = DATASET_REGISTRY.build(config.dataset, ENV_REGISTRY.build(config.env)).fingerprint()
    return digest_of(version("dingen"), json.dumps(settings, sort_keys=True), data)[:16]
