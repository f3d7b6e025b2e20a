"""A folder of files as one dataset, with a task for each log."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dingen.data.finding.parts import without_part
from dingen.data.flat.cells import exact_numbers, whole_number
from dingen.data.flat.roles import NoStepsError, how_to_map
from dingen.data.formats.base import unpacked
from dingen.data.store import EpisodeStore, Provenance, StoreBuilder
from dingen.envs.cameras import height_axis
from dingen.errors import UserError
from dingen.utils.text import listed

_PROMPT_DT_NAME = re.compile(r"(?P<family>.+)-(?P<task>\d+)(?P<prompt>-prompt)?-(?P<quality>[a-z_]+)", re.I)
_TASK_NUMBER = re.compile(r"(\d+)_sub_task_\d+$|task[_-]?(\d+)", re.I)
# Descriptions of tasks that MACAW and Meta-DT keep beside the data, and what operating systems leave.
_SIDE_FILE = re.compile(
    r"[._~].*|task_goals\.pkl|task_info.*\.json|env_.+_task\d+\.pkl|(readme|licen[cs]e).*|.*\.lock"
    r"|thumbs\.db|desktop\.ini|namespace_metadata\.json",
    re.I,
)
_MOST_WARNINGS = 5


@dataclass(frozen=True)
class _Member:
    path: Path
    provenance: Provenance
    task_ids: np.ndarray


def members_of(folder: Path) -> list[Path]:
    """Return what may hold episodes, with numbers in names sorted as numbers."""
    found = (path for path in folder.iterdir() if not _SIDE_FILE.fullmatch(path.name))
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))


def qualities(path: Path) -> set[str]:
    """Return the qualities that files named as Prompt-DT's give."""
    files = members_of(path) if path.is_dir() else [path]
    return {match["quality"].lower() for file in files if (match := _prompt_dt_name(file))}


def read_members(
    origin: Path,
    paths: Sequence[Path],
    read: Callable[[Sequence[Path]], Iterator[tuple[Path, EpisodeStore | NoStepsError]]],
    quality: str | None,
) -> EpisodeStore:
    """Read the files into one store. One that holds no steps at all is left out, with a warning.

    `read` yields each log under the path of its first file.
    """
    warnings, rewarded = list[str](), dict[bool, Path]()
    builder, members, shapes, skipped = StoreBuilder(), [], dict[object, Path](), []
    paths, family = _as_prompt_dt(origin, paths, quality, warnings)
    for path, found in read(paths):
        if isinstance(found, NoStepsError):
            skipped.append((path.name, found))
            continue
        store = found
        # Images of other proportions may have as many pixels.
        images = (shape for _, shape in store.provenance.observation_parts if height_axis(shape) is not None)
        shapes.setdefault((store.observations.shape[1:], *images, store.actions.shape[1:]), path)
        if len(shapes) > 1:
            (before, first), (now, _) = shapes.items()
            raise UserError(
                f"{path} has observations and actions of the shapes {now}, but {first.name} has {before}. "
                "Keep each environment's data apart."
            )
        rewarded.setdefault(store.has_rewards, path)
        if len(rewarded) > 1:
            raise UserError(
                f"{rewarded[False]} has no 'rewards', but {rewarded[True].name} has. Give them to all, or "
                f"leave them unread with {how_to_map('rewards', '')}."
            )
        if (match := _prompt_dt_name(path)) and match["prompt"]:
            store = replace(store, is_prompt=np.ones_like(store.is_prompt))
        members.append(_Member(path, store.provenance, store.task_ids))
        if len(paths) > 1:
            try:
                builder.add_store(store)
            except UserError as error:
                raise UserError(f"{path}: {error}") from error
    if not members:
        raise skipped[0][1]
    if skipped:
        warnings.append(f"Left out, since they hold no steps: {listed([name for name, _ in skipped])}.")
    task_ids, names = _tasks(members, warnings)
    store = store if len(paths) == 1 else EpisodeStore(**builder.columns())
    provenance = replace(_merged(members, warnings), origin=str(origin), task_names=names)
    return replace(
        store, task_ids=task_ids, provenance=replace(provenance, family=family or provenance.family)
    )


def _prompt_dt_name(path: Path) -> re.Match[str] | None:
    return _PROMPT_DT_NAME.fullmatch(unpacked(path).stem)


def _as_prompt_dt(
    origin: Path, paths: Sequence[Path], wanted: str | None, warnings: list[str]
) -> tuple[Sequence[Path], str | None]:
    """Where files are named <family>-<task>[-prompt]-<quality>, keep those of one quality."""
    named = {path: match for path in paths if (match := _prompt_dt_name(path))}
    if not named:
        return paths, None
    if others := [path.name for path in paths if path not in named]:
        warnings.append(f"Left out, since the name gives no task: {listed(others)}.")
    if len(families := sorted({match["family"] for match in named.values()})) > 1:
        raise UserError(f"{origin} mixes the families {', '.join(families)}. Give each a folder of its own.")
    present = sorted({match["quality"].lower() for match in named.values()})
    chosen = wanted or ("expert" if "expert" in present else present[0])
    if chosen not in present:
        raise UserError(f"{origin} has no {chosen} files. It has the qualities: {', '.join(present)}.")
    if wanted is None and len(present) > 1:
        warnings.append(f"The folder has {', '.join(present)} files. The {chosen} ones were read.")
    return [path for path, match in named.items() if match["quality"].lower() == chosen], families[0]


def _tasks(members: Sequence[_Member], warnings: list[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Keep the tasks that files give themselves. Otherwise take each file's from its name, or its place."""
    if any(member.provenance.task_names for member in members):
        return _named_tasks(members)
    if any(member.task_ids.any() for member in members):
        return np.concatenate([member.task_ids for member in members]), ()
    stems = [without_part(unpacked(member.path).stem) for member in members]
    counts = [len(member.task_ids) for member in members]
    numbers = next((found for found in _numberings(stems) if None not in found), None)
    if numbers is not None:
        return np.repeat(np.array(numbers, dtype=np.int64), counts), ()
    files = [without_part(unpacked(member.path).name) for member in members]
    files = stems if len(set(stems)) == len(set(files)) and all(stems) else files
    places = {name: number for number, name in enumerate(dict.fromkeys(files))}
    if len(places) == 1:
        return np.zeros(sum(counts), dtype=np.int64), ()
    numbering = listed([f"{name} is {number}" for name, number in places.items()])
    warnings.append(f"The names give no task numbers, so the tasks are numbered in order: {numbering}.")
    return np.repeat([places[name] for name in files], counts), tuple(places)


def _named_tasks(members: Sequence[_Member]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Number the files' task names in sorted order. One file's 1 is another's 01 or 1.0."""
    labels, spellings = [], dict[str, str]()
    for member in members:
        given = member.provenance.task_names
        names = [given[task] if given else str(task) for task in member.task_ids.tolist()]
        labels += [spellings.get(whole_number(name), name) for name in names]
        spellings = {whole_number(name): name for name in names} | spellings
    names = sorted(set(labels))
    if numbers := exact_numbers(names):
        # Stored runs know tasks by their rank in this order.
        names = [name for _, name in sorted(zip((str(float(n)) for n in numbers), names, strict=True))]
    ids = {name: task for task, name in enumerate(names)}
    return np.array([ids[name] for name in labels]), tuple(names)


def _numberings(stems: Sequence[str]) -> Iterator[list[int | None]]:
    """Yield each way in which names may give a task, the surest first."""
    yield [int(match["task"]) if (match := _PROMPT_DT_NAME.fullmatch(stem)) else None for stem in stems]
    if len({re.sub(r"\d+", "", stem) for stem in stems}) > 1:
        return
    yield [int(match[1] or match[2]) if (match := _TASK_NUMBER.search(stem)) else None for stem in stems]
    columns = zip(*(re.findall(r"\d+", stem) for stem in stems), strict=False)
    varying = [column for column in columns if len(set(column)) > 1]
    # A date or a time stamp is no task.
    if len(varying) == 1 and max(map(len, varying[0])) < 6:
        yield list(map(int, varying[0]))


def _merged(members: Sequence[_Member], warnings: list[str]) -> Provenance:
    def values(name: str) -> list[object]:
        found = (getattr(member.provenance, name) for member in members)
        return list({repr(value): value for value in found}.values())

    counts = Counter(warning for member in members for warning in member.provenance.warnings)
    by_file = [
        text if count == len(members) else f"{_files_with(text, members)}: {text}"
        for text, count in counts.items()
    ]
    warnings += by_file[:_MOST_WARNINGS]
    if len(by_file) > _MOST_WARNINGS:
        warnings.append(
            f"{len(by_file) - _MOST_WARNINGS} more warnings are shown if you name one file at a time."
        )
    shared = "family", "discrete", "observation_parts", "end_flags"
    of_env = "env_id", "env_options", "time_limit", "reference_scores"
    return replace(
        Provenance(**{name: values(name)[0] for name in (*shared, *of_env) if len(values(name)) == 1}),  # type: ignore[arg-type]
        format=", ".join(map(str, values("format"))),
        split_by="; ".join(map(str, values("split_by"))),
        warnings=tuple(warnings),
    )


def _files_with(warning: str, members: Sequence[_Member]) -> str:
    return listed([member.path.name for member in members if warning in member.provenance.warnings])
