"""From what the user asked for to validated jobs, for the command line and the Python API alike."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dingen.cluster.place import find_place
from dingen.config.base import absolute_path
from dingen.config.di_engine.detect import is_di_engine
from dingen.config.di_engine.translate import Translation
from dingen.config.load import ConfigSource, load_config
from dingen.config.mistakes import ConfigError, Mistake
from dingen.config.overrides import flatten, overridden
from dingen.config.schema import LENGTH_KEYS, RunConfig
from dingen.config.stored import is_stored, keep_earlier_defaults
from dingen.config.validate import NEEDS_CONFIG, import_named_modules, validate_config, without_imports
from dingen.data.finding.d4rl_ids import DATASETS
from dingen.errors import UserError
from dingen.modes.base import Job
from dingen.registry import CONFIG_REGISTRY, ENV_REGISTRY, PIPELINE_REGISTRY
from dingen.run.folder import RunFolder
from dingen.run.result import Result, finished_result
from dingen.utils.limits import memory_explained
from dingen.utils.text import listed

_log = logging.getLogger(__name__)


def serial_pipeline(
    config: ConfigSource | None = None,
    seed: int | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    train_iter: int | None = None,
    env_step: int | None = None,
    resume: bool = False,
) -> Result:
    """Train and evaluate in this process, as `dingen -m serial_pipeline` does.

    `config` is a zoo name, a path, a dict or `(main_config, create_config)`; a resumed run can do
    without. `overrides` maps dotted keys to values. Raises `UserError` on bad input.
    """
    overrides = with_length(overrides or {}, train_iter, env_step)
    jobs = plan("serial_pipeline", config, [] if seed is None else [seed], overrides, run_dir, resume)
    if len(jobs) > 1:
        raise UserError(
            f"{run_dir} holds the runs of several seeds. Pass one seed, or name one seed's folder."
        )
    return run_job(jobs[0])


def with_length(overrides: Mapping[str, Any], train_iter: int | None, env_step: int | None) -> dict[str, Any]:
    """Add the overrides that --train-iter and --env-step stand for. Either replaces the config's length."""
    limits = {"pipeline.train_iter": train_iter, "pipeline.env_step": env_step}
    given = {key: value for key, value in limits.items() if value is not None}
    return {**{key: None for key in limits if given and key not in given}, **overrides, **given}


def plan(
    mode: str,
    source: ConfigSource | None,
    seeds: Sequence[int],
    overrides: Mapping[str, Any],
    run_dir: str | os.PathLike[str] | None,
    resume: bool,
    quiet: bool = False,
) -> list[Job]:
    """Return a validated job for each seed, so that a mistake in any shows before the first runs."""
    PIPELINE_REGISTRY.module_of(mode)
    if len(set(seeds)) != len(seeds):
        raise UserError(f"A seed is given twice in {list(seeds)}. Give each once.")
    values = None if source is None else load_config(source)
    places = _places(None if run_dir is None else Path(run_dir).expanduser(), seeds)
    jobs: list[Job] = []
    for seed, path in places:
        has_run = path is not None and RunFolder(path).holds_run()
        run_overrides = (
            _with_earlier(RunFolder(path), overrides) if path and has_run and resume else dict(overrides)
        )
        given = {**overrides, "pipeline.type": mode, **({} if seed is None else {"seed": seed})}
        # A seed that had not begun when the others were stopped takes the first one's config.
        stored_in = path if has_run else places[0][1]
        if values is None:
            config = _stored_config(stored_in, given)
        elif mode == "eval" and path and RunFolder(path).config.exists():
            config = _config_to_score(values, RunFolder(path), given)
        else:
            continued = path if resume or mode == "eval" else None
            changes, is_quiet = run_overrides | given, quiet or bool(jobs) or not _speaks_for_the_job(mode)
            config = resolve(values, changes, continued, is_sound=_is_zoo_name(source), quiet=is_quiet)
        jobs.append(Job(config, path, resume, run_overrides))
    PIPELINE_REGISTRY.build(jobs[0].config.pipeline).check(jobs)
    return jobs


def _speaks_for_the_job(mode: str) -> bool:
    """Of several ranks only the first does, and none if `--nproc` started them, which has planned already."""
    place = find_place() if mode in ("distributed_pipeline", "sebulba_pipeline") else None
    return place is None or (place.rank == 0 and (place.hosts_store or "TORCHELASTIC_RUN_ID" in os.environ))


def _is_zoo_name(source: ConfigSource | None) -> bool:
    return isinstance(source, str) and source in CONFIG_REGISTRY.names() and not os.path.isfile(source)


def _with_earlier(folder: RunFolder, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Put a resumed run's own overrides first. A length that it has reached no longer counts."""
    earlier = folder.read_overrides()
    dropped = {*overrides, *(LENGTH_KEYS if finished_result(folder) else ())}
    return {key: value for key, value in earlier.items() if key not in dropped} | dict(overrides)


def _config_to_score(values: dict[str, Any], folder: RunFolder, given: Mapping[str, Any]) -> RunConfig:
    """Return the run's own config with the overrides. `values`, from -c, supplies only code."""
    if not is_di_engine(values):
        import_named_modules(values)
        config = _stored_config(folder.path, given)
        _warn_of_unused_settings(values, folder, given)
        return config
    return _stored_config(folder.path, Translation(values, given, DATASETS).overrides())


def _warn_of_unused_settings(values: Mapping[str, Any], folder: RunFolder, given: Mapping[str, Any]) -> None:
    stored, known = flatten(folder.read_config()), flatten(folder.read_overrides()) | flatten(given)
    unused = [
        key
        for key, value in flatten(without_imports(values)).items()
        if key.startswith(("env.", "dataset.", "evaluator.", "policy."))
        and key not in known
        and value is not None
        and stored.get(key) not in (value, isinstance(value, str) and value and absolute_path(value))
    ]
    if unused:
        _log.warning(
            "The run's own settings are used, and -c only supplies code. To take its %s, pass them with -o.",
            listed(unused),
        )


def run_job(job: Job) -> Result:
    """Run one job in its mode."""
    from dingen.utils.system.threads import threads_restored  # Planning needs no torch.

    with memory_explained(), threads_restored():
        return PIPELINE_REGISTRY.build(job.config.pipeline).run(job)


def _places(run_dir: Path | None, seeds: Sequence[int]) -> list[tuple[int | None, Path | None]]:
    """Pair each seed with its folder."""
    if run_dir is not None and not RunFolder(run_dir).holds_run():
        present = RunFolder(run_dir).seed_folders()
        if present or len(seeds) > 1:
            return [(seed, run_dir / f"seed{seed}") for seed in seeds or present]
    return [(seed, run_dir) for seed in seeds] or [(None, run_dir)]


def resolve(
    values: dict[str, Any],
    changes: Mapping[str, Any],
    continued: Path | None = None,
    *,
    is_sound: bool = False,
    quiet: bool = False,
) -> RunConfig:
    """Return a loaded config with these overrides, validated.

    `continued` is a run that it goes on with. If the config `is_sound`, only an override can be wrong.
    One of DI-engine's is translated first, and unless `quiet` the translation is logged.
    """
    if is_di_engine(values):
        return _resolve_translated(Translation(values, changes, DATASETS), continued, quiet)
    changed = overridden(values, changes)
    changed |= _env_of_dataset(changed)
    if continued:
        keep_earlier_defaults(changed, continued, ("dataset", "policy"))
    if isinstance(policy := changed.get("policy"), dict) and isinstance(policy.get("init_from"), str):
        # How the weights were optimised is no setting of theirs.
        learn = policy.get("learn", {})
        keep_earlier_defaults(changed, Path(policy["init_from"]).expanduser(), ("policy",))
        changed["policy"]["learn"] = learn
    try:
        suspects = flatten(changes).keys() - {"pipeline.type"} if is_sound else None
        return validate_config(changed, suspects)
    except ConfigError as error:
        raise ConfigError.of(_with_leftovers_as_one(error.mistakes, flatten(values), changes)) from error


def _resolve_translated(translation: Translation, continued: Path | None, quiet: bool) -> RunConfig:
    try:
        config = resolve(translation.values, translation.changes, continued)
    except ConfigError as error:
        raise ConfigError.of([*translation.mistakes, *map(translation.traced, error.mistakes)]) from error
    if translation.mistakes:
        raise ConfigError.of(translation.mistakes)
    if not quiet:
        translation.announce()
    return config


def _with_leftovers_as_one(
    mistakes: Sequence[Mistake], before: Mapping[str, Any], changes: Mapping[str, Any]
) -> Sequence[Mistake]:
    """Keys that are unknown only because an override has changed their section's type have one fix."""
    for section in _retyped(before, changes):
        leftovers = [
            mistake
            for mistake in mistakes
            if mistake.kind == "unknown_key"
            and mistake.key in before
            and mistake.key.startswith(f"{section}.")
        ]
        if leftovers:
            text = (
                f"{leftovers[0].key} is a setting of '{before[f'{section}.type']}', which the new "
                f"{section}.type lacks. Put -o {section}=null first, to start that section afresh."
            )
            mistakes = [Mistake((), text), *(mistake for mistake in mistakes if mistake not in leftovers)]
    return mistakes


def _retyped(before: Mapping[str, Any], changes: Mapping[str, Any]) -> list[str]:
    """Return the sections of a flattened config whose type is changed."""
    return [
        key.removesuffix(".type")
        for key, name in flatten(changes).items()
        if key.endswith(".type") and before.get(key) not in (None, name)
    ]


def _env_of_dataset(values: dict[str, Any]) -> dict[str, Any]:
    """Return the `env` section with the defaults that its task takes from a dataset's metadata, if any."""
    dataset, env = values.get("dataset"), values.get("env") or {}
    if not (isinstance(dataset, dict) and isinstance(env, dict) and isinstance(dataset.get("path"), str)):
        return {}
    from dingen.data.load import suggested_env

    # A stored run keeps the env that it was scored in.
    settled = ("options", "episode_length") if is_stored(values) else ()
    recorded = {
        key: value for key, value in suggested_env(dataset["path"]).items() if value and key not in settled
    }
    name = env.get("type") or ("gym" if recorded or "id" in env else None)
    if name not in ENV_REGISTRY.names():
        return {}
    defaults = ENV_REGISTRY.get(name).settings_from_data(env, dataset["path"], recorded)
    given = {key: value for key, value in env.items() if value is not None or key not in defaults}
    return {"env": defaults | given | {"type": name}}


def _stored_config(path: Path | None, changes: Mapping[str, Any]) -> RunConfig:
    if path is None:
        raise UserError("No config was given. Add -c CONFIG, or --run-dir DIR to use that run's own.")
    try:
        return resolve(_for_new_types(without_imports(RunFolder(path).read_config()), changes), changes)
    except ConfigError as error:
        if all(mistake.kind != "unknown_type" for mistake in error.mistakes):
            raise
        raise UserError(f"{error} {NEEDS_CONFIG} with -c.") from error


def _for_new_types(stored: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config spells out every default, and those of one env or evaluator do not suit another."""
    retyped = _retyped(flatten(stored), changes)
    if "env" in retyped:
        old, new = (
            ENV_REGISTRY.get(name).default_evaluator if name in ENV_REGISTRY.names() else None
            for name in (stored["env"]["type"], flatten(changes)["env.type"])
        )
        retyped += ["evaluator"] if stored["evaluator"]["type"] == old != new else []
    shared = {"env": ("test_tasks", "train_tasks", "validation_tasks"), "evaluator": ("split", "context")}
    return stored | {
        section: {key: stored[section][key] for key in keys if key in stored[section]}
        for section, keys in shared.items()
        if section in retyped
    }
