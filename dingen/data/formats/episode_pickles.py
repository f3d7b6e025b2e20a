"""Pickled lists of episodes, as Prompt-DT publishes them: one or two files for each task."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dingen.data.safe_pickle import load_data_pickle
from dingen.data.store import STEP_COLUMNS, EpisodeStore, Provenance, as_arrays
from dingen.envs.episode import Episode
from dingen.errors import UserError

NAMING = "<family>-<task>-<quality>.pkl and <family>-<task>-prompt-<quality>.pkl"
_NAME = re.compile(r"(?P<family>.+)-(?P<task>\d+)(?P<prompt>-prompt)?-(?P<quality>[a-z_]+)", re.IGNORECASE)
_SUFFIXES = (".pkl", ".pickle")


@dataclass(frozen=True, order=True)
class _TaskFile:
    task: int
    is_prompt: bool
    path: Path
    family: str | None = None
    quality: str | None = None


def recognises(path: Path) -> bool:
    """Tell whether `path` is a pickle, or a folder with some."""
    return bool(_pickles(path))


def qualities(path: Path) -> set[str]:
    """Return the qualities that the files' names give."""
    return {match["quality"].lower() for file in _pickles(path) if (match := _NAME.fullmatch(file.stem))}


def read(path: Path, quality: str | None) -> EpisodeStore:
    """Read one file, or a folder's files of one quality."""
    warnings: list[str] = []
    files = _of_quality(_task_files(path, warnings), path, quality, warnings)
    episodes: list[Episode] = []
    for file in files:
        episodes += _read_file(file, like=episodes[0] if episodes else None)
    lengths = {len(episode.rewards) for episode in episodes}
    if len(episodes) > 1 and len(lengths) == 1 and all(episode.terminated for episode in episodes):
        episodes = [replace(episode, terminated=False) for episode in episodes]
        warnings.append(
            f"Every episode is flagged as terminal at step {lengths.pop()}. That is taken as a time limit, "
            "so the episodes count as truncated."
        )
    provenance = Provenance(str(path), "prompt-dt", "list entries", files[0].family, tuple(warnings))
    return EpisodeStore.from_episodes(episodes, provenance)


def _pickles(path: Path) -> list[Path]:
    # Hidden files include the "._" twins that macOS leaves in archives.
    files = [file for file in path.iterdir() if not file.name.startswith(".")] if path.is_dir() else [path]
    return sorted(file for file in files if file.suffix.lower() in _SUFFIXES)


def _task_files(path: Path, warnings: list[str]) -> list[_TaskFile]:
    matches = {file: _NAME.fullmatch(file.stem) for file in _pickles(path)}
    files = sorted(
        _TaskFile(int(match["task"]), bool(match["prompt"]), file, match["family"], match["quality"].lower())
        for file, match in matches.items()
        if match
    )
    if not files:
        if len(matches) > 1:
            raise UserError(f"The pickles in {path} do not say which task they hold. Name them {NAMING}.")
        return [_TaskFile(0, False, next(iter(matches)))]
    if others := [file.name for file, match in matches.items() if not match]:
        warnings.append(f"Left out, since the name gives no task: {', '.join(others)}.")
    if len(families := sorted({str(file.family) for file in files})) > 1:
        raise UserError(f"{path} mixes the families {', '.join(families)}. Give each a folder of its own.")
    return files


def _of_quality(
    files: list[_TaskFile], path: Path, wanted: str | None, warnings: list[str]
) -> list[_TaskFile]:
    present = sorted({file.quality for file in files if file.quality})
    if not present or (wanted is None and len(present) == 1):
        return files
    chosen = wanted or ("expert" if "expert" in present else present[0])
    if chosen not in present:
        raise UserError(f"{path} has no {chosen} files. It has the qualities: {', '.join(present)}.")
    if wanted is None:
        warnings.append(f"The folder has {', '.join(present)} files. The {chosen} ones were read.")
    return [file for file in files if file.quality == chosen]


def _read_file(file: _TaskFile, like: Episode | None) -> list[Episode]:
    content = load_data_pickle(file.path)
    if not isinstance(content, list) or not all(isinstance(entry, dict) for entry in content):
        raise UserError(
            f"{file.path} is not a list of episodes. Save a list with a dict for each episode, "
            f"with the keys {', '.join(STEP_COLUMNS)}."
        )
    if not content:
        raise UserError(f"{file.path} holds no episodes. Fill it or remove it.")
    episodes = []
    for number, entry in enumerate(content):
        place = f"{file.path}, episode {number}"
        episodes.append(as_arrays(_episode(entry, file, place), place, like))
        like = like or episodes[0]
    return episodes


def _episode(entry: dict[Any, Any], file: _TaskFile, place: str) -> Episode:
    def column(*names: str) -> Any:
        keys = [key for name in names for key in (name, name.removesuffix("s")) if key in entry]
        return entry[keys[0]] if keys else None

    def last_row(*names: str) -> Any:
        rows = column(*names)
        is_sequence = isinstance(rows, list) or (isinstance(rows, np.ndarray) and rows.ndim > 0)
        return rows[-1] if is_sequence and len(rows) else None

    for name in STEP_COLUMNS:
        if column(name) is None:
            raise UserError(
                f"{place} has no '{name}', only {', '.join(map(str, entry)) or 'nothing'}. Add it."
            )
    return Episode(
        column("observations"),
        column("actions"),
        column("rewards"),
        task=file.task,
        terminated=bool(np.any(last_row("terminals", "dones"))),
        final_observation=last_row("next_observations"),
        is_prompt=file.is_prompt,
    )
