"""A run as a comparison sees it, and telling apart runs whose datasets have one name but do not compare."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dingen.report.scorings import (
    SAMPLE_SIZES,
    assignments,
    evaluator_of,
    further_settings,
    is_usual,
    origin_settings,
    scored_tasks,
)
from dingen.run.folder import RunFolder
from dingen.run.later import LaterEvaluation
from dingen.run.result import Result


@dataclass(frozen=True)
class Run:
    """One score of one seed of one method. A run that did not finish has no result."""

    folder: RunFolder
    method: str
    data: str
    """Names what it was trained on."""
    settings: Mapping[str, Any]
    """Those of its training, by dotted key."""
    result: Result | None
    config: Mapping[str, Any] = field(default_factory=dict)
    """The config that it was scored under."""
    later: LaterEvaluation | None = None
    """The `-m eval` that gave the score, unless training did."""
    scoring: str = ""
    """How it was scored, in words."""
    marks: str = ""
    """What else sets its score apart from others on that data."""
    shows_scoring: bool = False

    @property
    def scored(self) -> Result:
        """The result, of a run that has one."""
        assert self.result is not None
        return self.result

    @property
    def column(self) -> str:
        """Its dataset's name among scores of one kind."""
        return self.data + self.marks

    @property
    def dataset(self) -> str:
        """Its dataset's name among all. Scores compare if they have the same."""
        return self.data + (f" ({self.scoring})" if self.shows_scoring and self.scoring else "") + self.marks

    @property
    def kind(self) -> str:
        """Names the scores that it may be pooled with, on other datasets."""
        return ", ".join(filter(None, [self.scoring, "" if _is_test(self) else self.scored.scored_on]))

    def curve(self) -> dict[int, float]:
        """Return its score at each iteration where it was evaluated, which a later evaluation lacks."""
        if self.later:
            return {}
        start = {} if not self.result or self.result.initial_score is None else {0: self.result.initial_score}
        return start | {
            line["train_iter"]: line["score"] for line in self.folder.read_metrics() if "score" in line
        }


def apart_by_data(runs: Sequence[Run]) -> list[Run]:
    """Give runs one name for their data only if they read the same, and played in the same env."""
    for tell_apart in (_by_path, _by_content, _by_origin):
        names = _in_groups(runs, lambda run: run.data, tell_apart)
        runs = [replace(run, data=names.get(index, run.data)) for index, run in enumerate(runs)]
    return list(runs)


def apart_by_scoring(runs: Sequence[Run]) -> list[Run]:
    """Give scores one dataset's name only if they were measured on the same tasks, in the same way."""
    scorings = _in_groups(runs, lambda run: run.scoring, _by_repetition)
    differ = len(set(scorings.values())) > 1
    runs = [
        replace(run, scoring=scoring, shows_scoring=differ or not is_usual(scoring))
        for index, run in enumerate(runs)
        for scoring in [scorings.get(index, run.scoring)]
    ]
    for tell_apart in (_by_split, _by_tasks, _by_settings):
        marks = _in_groups(runs, lambda run: run.dataset, tell_apart)
        runs = [replace(run, marks=run.marks + _bracketed(marks.get(i, ""))) for i, run in enumerate(runs)]
    return list(runs)


def _in_groups(
    runs: Sequence[Run], name_of: Callable[[Run], str], work: Callable[[Sequence[Run]], list[str]]
) -> dict[int, str]:
    """Return what `work` gives for each finished run, by its index, when shown all that have its name."""
    groups: dict[str, list[int]] = defaultdict(list)
    for index, run in enumerate(runs):
        groups[name_of(run)] += [index] if run.result else []
    return {
        index: text
        for indices in groups.values()
        for index, text in zip(indices, work([runs[index] for index in indices]), strict=True)
    }


def _bracketed(mark: str) -> str:
    return f" ({mark})" if mark else ""


def _unless_alike(marks: Sequence[str]) -> list[str]:
    return list(marks) if len(set(marks) - {""}) > 1 else [""] * len(marks)


def _marked(runs: Sequence[Run], marks: Sequence[str]) -> list[str]:
    """Return the names of the runs' data, each with its mark unless all have the same."""
    return [run.data + _bracketed(mark) for run, mark in zip(runs, _unless_alike(marks), strict=True)]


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
        return [run.data for run in runs]
    depth = next(
        (n for n in range(1, 99) if len({Path(p).parts[-n:] for p in distinct}) == len(distinct)), 99
    )
    ends = [Path(*Path(path).parts[-depth:]).as_posix() if path else "" for path in paths]
    return [
        end + run.data.removeprefix(Path(end).name) if end and run.data.startswith(Path(end).name) else marked
        for run, end, marked in zip(runs, ends, _marked(runs, ends), strict=True)
    ]


def _by_content(runs: Sequence[Run]) -> list[str]:
    return _marked(runs, [version and f"content {version[:6]}" for version in _versions(runs)])


def _by_origin(runs: Sequence[Run]) -> list[str]:
    """Tell apart envs with other settings, and data that they made in another amount or from another seed."""
    settings = [origin_settings(run.config, run.scored) for run in runs]
    keys = _differing(settings)
    return _marked(runs, [", ".join(_values(own, keys)) for own in settings])


def _is_test(run: Run) -> bool:
    return evaluator_of(run.config).get("split", "test") == "test"


def _by_split(runs: Sequence[Run]) -> list[str]:
    """A score that is not the usual held-out one says so, even where it is the only kind."""
    marks = _unless_alike([run.scored.scored_on for run in runs])
    return [mark if _is_test(run) else run.scored.scored_on for run, mark in zip(runs, marks, strict=True)]


def _by_tasks(runs: Sequence[Run]) -> list[str]:
    if len({tuple(sorted(run.scored.per_task)) for run in runs if run.scored.per_task}) < 2:
        return [""] * len(runs)
    return [f"tasks {scored_tasks(run.scored)}" if run.scored.per_task else "" for run in runs]


def _differing(settings: Sequence[Mapping[str, Any]]) -> set[str]:
    """Return the keys that have several values. An earlier release may lack some."""
    settings = [{"env.old_capsule_inertia": False, **section} for section in settings]
    keys = {key for section in settings for key in section}
    return {key for key in keys if len({str(section[key]) for section in settings if key in section}) > 1}


def _values(settings: Mapping[str, Any], keys: set[str]) -> list[str]:
    return assignments({key: value for key, value in settings.items() if key in keys})


def _by_settings(runs: Sequence[Run]) -> list[str]:
    settings = [further_settings(run.config) for run in runs]
    keys = _differing(settings) - SAMPLE_SIZES
    return [", ".join(_values(own, keys)) for own in settings]


def _by_repetition(runs: Sequence[Run]) -> list[str]:
    """Where one run was scored with two values of a setting, each is a scoring. So none pools a run twice."""
    by_folder = defaultdict(list)
    for run in runs:
        by_folder[run.folder.path].append(further_settings(run.config))
    keys = {key for scores in by_folder.values() for key in _differing(scores)}
    return [", ".join([run.scoring, *_values(further_settings(run.config), keys)]) for run in runs]
