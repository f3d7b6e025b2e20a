"""Finding runs in folders, and naming the method and the dataset of each."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dingen.config.incidental import INCIDENTAL, is_among
from dingen.config.overrides import flatten
from dingen.errors import UserError
from dingen.report.datasets import Run, apart_by_data, apart_by_scoring
from dingen.report.names import plain_name
from dingen.report.scorings import evaluator_of, other_conditions, other_policy, protocol, scale_suffix
from dingen.run.folder import RunFolder
from dingen.run.later import read_later
from dingen.run.result import Result

# A benchmark writes this beside the seeds' folders: their `method`, `dataset` and planned `seeds`.
LABELS = "labels.json"
# None of these makes a run another experiment.
_SAME_EXPERIMENT = (*INCIDENTAL, "seed", "evaluator.video")
_SPLIT = "evaluator.split"


def find_runs(folders: Iterable[str | os.PathLike[str]]) -> list[Run]:
    """Return every run in or below these folders, and every seed that a benchmark there has yet to finish."""
    paths: dict[Path, Path] = {}
    for folder in map(Path, folders):
        if not folder.expanduser().is_dir():
            raise UserError(f"{folder} is not a folder. Name a run's folder, or one with runs in it.")
        if not (found := list(_run_paths(folder.expanduser()))):
            raise UserError(f"There is no run in {folder}. Name a run's folder, or one with runs in it.")
        paths |= {path.resolve(): path for path in found}
    return read_runs(paths.values())


def read_runs(paths: Iterable[Path]) -> list[Run]:
    """Read these run folders, with their later evaluations. Names say how runs of one name differ."""
    trained = apart_by_data([_read(RunFolder(path)) for path in paths])
    # Methods are told apart by how they were trained, so that each keeps its name however it is scored.
    methods = [run.method for run in _apart_by_settings(apart_by_scoring(trained))]
    trained = [replace(run, method=method) for run, method in zip(trained, methods, strict=True)]
    later = [scored for run in trained if run.result for scored in _later_scores(run)]
    return _apart_by_settings(apart_by_scoring([*trained, *later]))


def _apart_by_settings(runs: Sequence[Run]) -> list[Run]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.method, run.dataset].append(run)
    keys = {
        names: differing_keys([_essential(run.settings) for run in group if run.settings])
        for names, group in groups.items()
    }
    return [
        replace(run, method=with_settings(run.method, run.settings, keys[run.method, run.dataset]))
        for run in runs
    ]


def _later_scores(run: Run) -> Iterator[Run]:
    """Yield a score for each later evaluation. It counts for the seed that trained the weights."""
    # The split stays the run's own, since it decided what was learned from.
    training = {k: v for k, v in run.settings.items() if k == _SPLIT or not k.startswith("evaluator.")}
    for later in read_later(run.folder):
        acting = other_policy(later, run.config)
        yield replace(
            run,
            method=f"{run.method} ({acting})" if acting else run.method,
            settings=flatten({"evaluator": evaluator_of(later.config)}) | training,
            result=replace(later.result, seed=run.scored.seed),
            config=later.config,
            later=later,
            scoring=", ".join([*protocol(later.config), *other_conditions(later, run.config, run.scored)]),
        )


def differing_keys(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the dotted keys whose values are not the same in all. Another policy is a difference enough."""
    keys = dict.fromkeys(key for flat in settings for key in flat)
    differing = [key for key in keys if _differs(key, settings)]
    if "policy.type" in differing:
        kinds = {flat.get("policy.type") for flat in settings}
        within = (
            differing_keys([flat for flat in settings if flat.get("policy.type") == kind]) for kind in kinds
        )
        return ["policy.type", *sorted({key for found in within for key in found})]
    return differing


def _differs(key: str, settings: Sequence[Mapping[str, Any]]) -> bool:
    """A switch that is off does not tell a run from an older one, which lacks its key."""
    values = [flat[key] for flat in settings if key in flat]
    if len(values) < len(settings):
        return any(value is not None and value is not False for value in values)
    return any(value != values[0] for value in values)


def _essential(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in settings.items()
        if not is_among(key, _SAME_EXPERIMENT) and not key.endswith(".import_names")
    }


def with_settings(name: str, settings: Mapping[str, Any], keys: Sequence[str]) -> str:
    """Return the name, followed by its values of those keys."""
    shown = ", ".join(f"{key.removeprefix('policy.')}={settings[key]}" for key in keys if key in settings)
    return f"{name} ({shown})" if shown else name


def method_name(config: Mapping[str, Any]) -> str:
    """Return the experiment's name without its env's, so that hopper_iql and walker2d_iql are one method."""
    name, env = str(config["exp_name"]), config["env"]
    return name.removeprefix(f"{str(env.get('id') or env['type']).lower().partition('-')[0]}_") or name


def dataset_name(config: Mapping[str, Any]) -> str:
    """Return the name of the data's file or id, or else of the env with the data's quality or type."""
    return _data_name(config) + scale_suffix(config)


def _data_name(config: Mapping[str, Any]) -> str:
    env, dataset = config["env"], config["dataset"]
    if path := dataset.get("path"):
        return Path(path).name if os.path.isabs(path) else path
    name = str(env.get("id") or env["type"])
    kind = dataset.get("quality") or dataset.get("type")
    return name if kind in (None, "meta_traj", name) else f"{name} {kind}"


def _run_paths(folder: Path) -> Iterator[Path]:
    for parent, children, files in os.walk(folder):
        children.sort()
        if "config.json" in files and {"result.json", "metrics.jsonl"} & set(files):
            children.clear()
            yield Path(parent)
        elif LABELS in files:
            yield from (Path(parent, f"seed{seed}") for seed in _labels(Path(parent)).get("seeds", ()))


def _labels(folder: Path) -> dict[str, Any]:
    try:
        labels = json.loads((folder / LABELS).read_bytes())
        return {
            "method": str(labels["method"]),
            "dataset": str(labels["dataset"]),
            "seeds": list(labels["seeds"]),
        }
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _read(folder: RunFolder) -> Run:
    labels = _labels(Path(os.path.abspath(folder.path)).parent)
    if labels and not folder.config.exists():
        return Run(folder, labels["method"], labels["dataset"], {}, None)
    config, result = folder.read_config(), Result.read(folder)
    try:
        name = method_name(config)
        method, dataset = labels.get("method") or name, labels.get("dataset") or dataset_name(config)
        # A benchmark's label is the config's name, with any settings that vary, unless the user chose one.
        # A chosen name may be the config's own, which must not depend on the env that it ran in.
        if f"_{config['exp_name']}".endswith("_" + (chosen := method.partition(" (")[0])):
            name = chosen
        if method == name or method.startswith(f"{name} ("):
            method = plain_name(name, config) + method.removeprefix(name)
        scoring = ", ".join(protocol(config))
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{folder.config} was not written by a run. Name other folders.") from error
    is_scored = result and result.status == "finished" and isinstance(result.score, int | float)
    data = dataset.removesuffix(scale_suffix(config))
    return Run(folder, method, data, flatten(config), result if is_scored else None, config, scoring=scoring)
