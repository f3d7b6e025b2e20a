"""A run as a comparison sees it, and telling apart runs whose datasets have one name but do not compare."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dingen.run.folder import RunFolder
from dingen.run.result import Result


@dataclass(frozen=True)
class Run:
    """One seed of one method on one dataset. A run that did not finish has no result."""

    folder: RunFolder
    method: str
    dataset: str
    settings: Mapping[str, Any]
    result: Result | None

    def curve(self) -> dict[int, float]:
        """Return its score at each iteration where it was evaluated."""
        start = {} if not self.result or self.result.initial_score is None else {0: self.result.initial_score}
        return start | {
            line["train_iter"]: line["score"] for line in self.folder.read_metrics() if "score" in line
        }


def apart_by_data(runs: Sequence[Run]) -> list[Run]:
    """Give runs one dataset's name only if they were scored on the same data and tasks, in the same way."""
    runs = list(runs)
    for tell_apart in (_by_path, _by_content, _by_split, _by_tasks):
        groups: dict[str, list[int]] = defaultdict(list)
        for index, run in enumerate(runs):
            groups[run.dataset] += [index] if run.result else []
        for indices in groups.values():
            for index, name in zip(indices, tell_apart([runs[index] for index in indices]), strict=True):
                runs[index] = replace(runs[index], dataset=name)
    return runs


def _marked(runs: Sequence[Run], marks: Sequence[str]) -> list[str]:
    """Return the runs' datasets, each with its mark unless all have the same."""
    differ = len(set(marks) - {""}) > 1
    return [
        f"{run.dataset} ({mark})" if differ and mark else run.dataset
        for run, mark in zip(runs, marks, strict=True)
    ]


def _versions(runs: Sequence[Run]) -> list[str]:
    """Return a checksum of the file that each run read. Release 1 kept only that of the training data."""
    digests = [run.result.data_digest if run.result else None for run in runs]
    if any(
        not digest and run.settings.get("dataset.path") for run, digest in zip(runs, digests, strict=True)
    ):
        digests = [_training_fingerprint(run.folder).partition(":")[0] for run in runs]
    return [
        (digest or "") if run.settings.get("dataset.path") else ""
        for run, digest in zip(runs, digests, strict=True)
    ]


def _training_fingerprint(folder: RunFolder) -> str:
    for manifest in sorted(folder.checkpoints.glob("iter_*/manifest.json")):
        with suppress(OSError, ValueError, KeyError, TypeError):
            return str(json.loads(manifest.read_bytes())["progress"]["data_fingerprint"])
    return ""


def _by_path(runs: Sequence[Run]) -> list[str]:
    """Add as much of the folders as tells two files of one name apart. A file that has moved is the same."""
    paths, versions = [str(run.settings.get("dataset.path") or "") for run in runs], _versions(runs)
    first = {version: path for version, path in zip(versions[::-1], paths[::-1], strict=True) if version}
    paths = [first.get(version, path) for version, path in zip(versions, paths, strict=True)]
    if len(distinct := set(paths) - {""}) < 2:
        return [run.dataset for run in runs]
    depth = next(
        (n for n in range(1, 99) if len({Path(p).parts[-n:] for p in distinct}) == len(distinct)), 99
    )
    ends = [Path(*Path(path).parts[-depth:]).as_posix() if path else "" for path in paths]
    return [
        end + run.dataset.removeprefix(Path(end).name)
        if end and run.dataset.startswith(Path(end).name)
        else marked
        for run, end, marked in zip(runs, ends, _marked(runs, ends), strict=True)
    ]


def _by_content(runs: Sequence[Run]) -> list[str]:
    return _marked(runs, [version and f"content {version[:6]}" for version in _versions(runs)])


def _by_split(runs: Sequence[Run]) -> list[str]:
    """A score that is not the usual held-out one says so, even where it is the only kind."""
    kinds = [run.result.scored_on if run.result else "" for run in runs]
    return [
        f"{run.dataset} ({kind})" if run.settings.get("evaluator.split", "test") != "test" else marked
        for run, kind, marked in zip(runs, kinds, _marked(runs, kinds), strict=True)
    ]


def _by_tasks(runs: Sequence[Run]) -> list[str]:
    results = [run.result for run in runs if run.result]
    tasks = [
        ", ".join(result.task_names.get(task, str(task)) for task in sorted(result.per_task))
        for result in results
    ]
    if len({tuple(sorted(result.per_task)) for result in results if result.per_task}) < 2:
        return [run.dataset for run in runs]
    return _marked(runs, [label and f"tasks {label}" for label in tasks])
