"""LeRobot's datasets, of versions 2 and 3: Parquet tables of frames, and a folder that describes them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path, PureWindowsPath
from string import Formatter
from typing import Any, NamedTuple

import numpy as np

from dingen.data.flat.roles import find_keys
from dingen.data.formats.base import Format, ReadOptions, first_bytes
from dingen.data.formats.episode_lists import store_from_entries
from dingen.data.formats.robots.features import Observed, is_camera, usually_named, with_observations_found
from dingen.data.formats.tables.arrow import open_parquet, to_numpy
from dingen.data.store import EpisodeStore, Provenance
from dingen.errors import UserError
from dingen.registry import FORMAT_REGISTRY
from dingen.utils.files import read_text
from dingen.utils.text import listed

_INFO = "meta/info.json"
_CAMERAS = "image", "video"
_NUMBERS = "bool", "int", "uint", "float"
_OUTCOMES = {"next.reward": "rewards", "next.done": "done"}
_INDICES = "episode_index", "frame_index", "task_index"
_FETCH = "Download it, or copy the whole dataset."


class _Listed(NamedTuple):
    """An episode as the dataset's description has it."""

    number: int
    length: int
    table: Path


@FORMAT_REGISTRY.register("lerobot")
class LeRobot(Format):
    """A LeRobot dataset's folder, of version 2.0, 2.1 or 3.0, whole or partly downloaded."""

    rank = 15

    def recognises(self, path: Path) -> bool:
        """Look for its description."""
        return (path / _INFO).is_file()

    def read(self, path: Path, options: ReadOptions) -> EpisodeStore:
        """Read the episodes whose tables are there. Each task is named by its sentence."""
        info = _parsed(read_text(path / _INFO), path / _INFO)
        if not (version := str(info.get("codebase_version"))).startswith(("v2.", "v3.")):
            raise UserError(
                f"{path} is of LeRobot's version {version}, and dingen reads v2 and v3. Convert it with "
                "LeRobot's scripts."
            )
        episodes, tasks = (_described_in_v2 if version.startswith("v2.") else _described_in_v3)(path, info)
        if not (present := [episode for episode in episodes if episode.table.is_file()]):
            raise UserError(f"{path} has none of its tables of frames, in data/. {_FETCH}")
        features = info["features"].items()
        cameras = [key for key, of in features if of["dtype"] in _CAMERAS or is_camera(of.get("shape", ()))]
        vectors = [key for key, of in features if of["dtype"].startswith(_NUMBERS) and key not in cameras]
        usual = [key for key in vectors if key.startswith("observation.")] or usually_named(vectors)
        observed = Observed.among(vectors, cameras, usual, options, path)
        # A missing action is named here, among the dataset's own keys.
        find_keys(vectors, {**options.columns, "observations": observed.keys}, path)
        entries = (_entry(frames, observed, tasks, path) for frames in _frames(present, vectors))
        provenance = Provenance(str(path), split_by="episode_index", warnings=_gaps(info, episodes, present))
        return observed.noted_in(store_from_entries(entries, provenance, with_observations_found(options)))


def _described_in_v2(path: Path, info: Mapping[str, Any]) -> tuple[list[_Listed], dict[int, str]]:
    def rows(name: str) -> list[dict[str, Any]]:
        file = _required(path / "meta" / name)
        lines = enumerate(read_text(file).split("\n"))
        return [_parsed(line, file, lines_before) for lines_before, line in lines if line.strip()]

    episodes = []
    for row in rows("episodes.jsonl"):
        number = row["episode_index"]
        table = _table_path(path, info, episode_chunk=number // info["chunks_size"], episode_index=number)
        episodes.append(_Listed(number, row["length"], table))
    return sorted(episodes), {row["task_index"]: row["task"] for row in rows("tasks.jsonl")}


def _described_in_v3(path: Path, info: Mapping[str, Any]) -> tuple[list[_Listed], dict[int, str]]:
    episodes, keys = [], ["episode_index", "length", "data/chunk_index", "data/file_index"]
    for file in _required(path / "meta" / "episodes").glob("*/[!.]*.parquet"):
        columns = _table(file, keys).to_pydict()
        for number, length, chunk, index in zip(*map(columns.get, keys), strict=True):
            table = _table_path(path, info, chunk_index=chunk, file_index=index)
            episodes.append(_Listed(number, length, table))
    tasks = _table(_required(path / "meta" / "tasks.parquet")).to_pydict()
    # The sentences are pandas' index, which may have no name.
    sentences = tasks["task" if "task" in tasks else "__index_level_0__"]
    return sorted(episodes), dict(zip(tasks["task_index"], sentences, strict=True))


def _parsed(text: str, file: Path, lines_before: int = 0) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{file}, line {lines_before + error.lineno}: this is not JSON ({error.msg}). Correct it, or "
            "download the file again."
        ) from error


def _required(file: Path) -> Path:
    if not file.exists():
        raise UserError(f"{file} is missing. {_FETCH}")
    return file


def _table(file: Path, keys: Sequence[str] | None = None) -> Any:
    if first_bytes(file, 4) != b"PAR1":
        raise UserError(f"{file} is no Parquet file. If it is a Git LFS pointer, run `git lfs pull`.")
    with open_parquet(file) as opened:
        if absent := [key for key in keys or () if key not in opened.schema_arrow.names]:
            raise UserError(f"{file} lacks the column {absent[0]}. Add it, or correct {_INFO}.")
        return opened.read(keys)


def _table_path(path: Path, info: Mapping[str, Any], **numbers: int) -> Path:
    """Fill in the dataset's own template. Links may lead anywhere, as those of Hugging Face's cache do."""
    template = info["data_path"]
    for _, field, layout, _ in Formatter().parse(template):
        if field is not None and (field not in numbers or not re.fullmatch(r"\d{0,3}d?", layout or "")):
            raise UserError(
                f"{path / _INFO}: data_path is '{template}', but may hold only the numbers "
                f"{' and '.join(numbers)}. Correct it."
            )
    # A Windows path is parted at both kinds of slash.
    if (filled := PureWindowsPath(template.format(**numbers))).anchor or ".." in filled.parts:
        raise UserError(
            f"{path / _INFO}: data_path is '{template}', which leaves the dataset's folder. Correct it."
        )
    return path.joinpath(*filled.parts)


def _frames(episodes: Sequence[_Listed], keys: Sequence[str]) -> Iterator[dict[str, np.ndarray]]:
    """Yield each episode's columns, in the order of its frames."""
    keys = list(dict.fromkeys([*keys, *_INDICES]))
    for file, in_file in groupby(episodes, lambda episode: episode.table):
        table = _table(file, keys)
        columns = {key: to_numpy(table[key], key, file) for key in keys}
        numbers, frames = columns["episode_index"].ravel(), columns["frame_index"].ravel()
        for episode in in_file:
            rows = np.flatnonzero(numbers == episode.number)
            if len(rows) != episode.length:
                raise UserError(
                    f"{file} has {len(rows):,} frames of episode {episode.number}, but meta/ gives it "
                    f"{episode.length:,}. Download both again, or correct the length."
                )
            yield {key: column[rows[frames[rows].argsort()]] for key, column in columns.items()}


def _entry(
    frames: Mapping[str, np.ndarray], observed: Observed, tasks: Mapping[int, str], path: Path
) -> dict[str, Any]:
    if tasks.get(task := int(frames["task_index"].flat[0])) is None:
        raise UserError(f"{path} has frames of task {task}, which meta/ does not list. Add its sentence.")
    entry: dict[str, Any] = {**frames, "observations": observed.taken_from(frames), "task": tasks[task]}
    entry |= {role: frames[key] for key, role in _OUTCOMES.items() if key in frames}
    # Some sets flag their last two frames.
    if "done" in entry:
        entry["done"] = bool(entry["done"].flat[-1])
    return entry


def _gaps(
    info: Mapping[str, Any], episodes: Sequence[_Listed], present: Sequence[_Listed]
) -> tuple[str, ...]:
    """Say how the tables differ from the declared totals, which are often stale."""
    declared = max(info.get("total_episodes", 0), len(episodes))
    if len(present) < declared:
        absent = [str(episode.number) for episode in sorted(set(episodes) - set(present))]
        missing = f" The tables of these are missing: {listed(absent)}." if absent else ""
        return (f"Only {len(present):,} of its {declared:,} episodes are here.{missing}",)
    frames = sum(episode.length for episode in present)
    if (total := info.get("total_frames", frames)) != frames:
        return (f"{_INFO} declares {total:,} frames, but the tables hold {frames:,}.",)
    return ()
