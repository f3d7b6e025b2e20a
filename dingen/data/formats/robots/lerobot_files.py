"""Where a LeRobot dataset keeps each episode, by the description in its folder meta/."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path, PureWindowsPath
from string import Formatter
from typing import Any, NamedTuple

import numpy as np

from dingen.data.formats.base import first_bytes
from dingen.data.formats.robots.video import Clip
from dingen.data.formats.tables.arrow import open_parquet, to_numpy
from dingen.errors import UserError
from dingen.utils.files import read_text

INFO = "meta/info.json"
FETCH = "Download it, or copy the whole dataset."
_INDICES = "episode_index", "frame_index", "task_index"
_CLIP_KEYS = "chunk_index", "file_index", "from_timestamp", "to_timestamp"


class Listed(NamedTuple):
    """An episode as the dataset's description has it."""

    number: int
    length: int
    table: Path
    clips: Mapping[str, Clip]
    """Where its frames are, for each video."""


def read_info(path: Path) -> dict[str, Any]:
    """Return the description of the whole dataset."""
    info = _parsed(read_text(path / INFO), path / INFO)
    if not (version := str(info.get("codebase_version"))).startswith(("v2.", "v3.")):
        raise UserError(
            f"{path} is of LeRobot's version {version}, and dingen reads v2 and v3. Convert it with "
            "LeRobot's scripts."
        )
    return info


def described(
    path: Path, info: Mapping[str, Any], videos: Sequence[str]
) -> tuple[list[Listed], dict[int, str]]:
    """Return the episodes in order, with their clips of these videos, and each task's sentence."""
    read = _described_in_v2 if info["codebase_version"].startswith("v2.") else _described_in_v3
    episodes, tasks = read(path, info, videos)
    return sorted(episodes, key=lambda episode: episode.number), tasks


def _described_in_v2(
    path: Path, info: Mapping[str, Any], videos: Sequence[str]
) -> tuple[list[Listed], dict[int, str]]:
    def rows(name: str) -> list[dict[str, Any]]:
        file = _required(path / "meta" / name)
        lines = enumerate(read_text(file).split("\n"))
        return [_parsed(line, file, lines_before) for lines_before, line in lines if line.strip()]

    episodes = []
    for row in rows("episodes.jsonl"):
        number, length = row["episode_index"], row["length"]
        place = {"episode_chunk": number // info["chunks_size"], "episode_index": number}
        files = {key: _filled(path, info, "video_path", **place, video_key=key) for key in videos}
        clips = {key: Clip(file, number, length) for key, file in files.items()}
        episodes.append(Listed(number, length, _filled(path, info, "data_path", **place), clips))
    return episodes, {row["task_index"]: row["task"] for row in rows("tasks.jsonl")}


def _described_in_v3(
    path: Path, info: Mapping[str, Any], videos: Sequence[str]
) -> tuple[list[Listed], dict[int, str]]:
    episodes, keys = [], ["episode_index", "length", "data/chunk_index", "data/file_index"]
    clip_keys = [f"videos/{video}/{key}" for video in videos for key in _CLIP_KEYS]
    for file in _required(path / "meta" / "episodes").glob("*/[!.]*.parquet"):
        for row in _table(file, [*keys, *clip_keys]).to_pylist():
            number, length, chunk, index = map(row.get, keys)
            table = _filled(path, info, "data_path", chunk_index=chunk, file_index=index)
            episodes.append(
                Listed(number, length, table, {key: _clip(path, info, row, key) for key in videos})
            )
    tasks = _table(_required(path / "meta" / "tasks.parquet")).to_pydict()
    # The sentences are pandas' index, which may have no name.
    sentences = tasks["task" if "task" in tasks else "__index_level_0__"]
    return episodes, dict(zip(tasks["task_index"], sentences, strict=True))


def _clip(path: Path, info: Mapping[str, Any], row: Mapping[str, Any], video: str) -> Clip:
    chunk, index, start, stop = (row[f"videos/{video}/{key}"] for key in _CLIP_KEYS)
    file = _filled(path, info, "video_path", chunk_index=chunk, file_index=index, video_key=video)
    # Times are rounded, so a clip is cut halfway between two frames.
    margin = 0.5 / info["fps"]
    return Clip(file, row["episode_index"], row["length"], start - margin, stop - margin)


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
        raise UserError(f"{file} is missing. {FETCH}")
    return file


def _table(file: Path, keys: Sequence[str] | None = None) -> Any:
    if first_bytes(file, 4) != b"PAR1":
        raise UserError(f"{file} is no Parquet file. If it is a Git LFS pointer, run `git lfs pull`.")
    with open_parquet(file) as opened:
        if absent := [key for key in keys or () if key not in opened.schema_arrow.names]:
            raise UserError(f"{file} lacks the column {absent[0]}. Add it, or correct {INFO}.")
        return opened.read(keys)


def _filled(path: Path, info: Mapping[str, Any], key: str, **fields: int | str) -> Path:
    """Fill in one of the dataset's own templates. Links may lead anywhere, as in Hugging Face's cache."""
    if not isinstance(template := info.get(key), str):
        raise UserError(f"{path / INFO} has no {key}, which says where the files are. Add it.")
    for _, field, layout, _ in Formatter().parse(template):
        if field is not None and (field not in fields or not re.fullmatch(r"\d{0,3}d?", layout or "")):
            raise UserError(
                f"{path / INFO}: {key} is '{template}', but may hold only the fields "
                f"{' and '.join(fields)}. Correct it."
            )
    # A Windows path is parted at both kinds of slash.
    if (filled := PureWindowsPath(text := template.format(**fields))).anchor or ".." in filled.parts:
        raise UserError(
            f"{path / INFO}: {key} gives '{text}', which leaves the dataset's folder. Correct it."
        )
    return path.joinpath(*filled.parts)


def frames_by_episode(episodes: Sequence[Listed], keys: Sequence[str]) -> Iterator[dict[str, np.ndarray]]:
    """Yield each episode's columns, in the order of its frames."""
    keys = list(dict.fromkeys([*keys, *_INDICES]))
    for file, in_file in groupby(episodes, lambda episode: episode.table):
        table = _table(file, keys)
        columns = {key: to_numpy(table[key], key, file) for key in keys}
        # An image is a struct of its encoded bytes and its former path.
        columns = {
            key: column["bytes"] if isinstance(column, dict) else column for key, column in columns.items()
        }
        numbers, frames = columns["episode_index"].ravel(), columns["frame_index"].ravel()
        for episode in in_file:
            rows = np.flatnonzero(numbers == episode.number)
            if len(rows) != episode.length:
                raise UserError(
                    f"{file} has {len(rows):,} frames of episode {episode.number}, but meta/ gives it "
                    f"{episode.length:,}. Download both again, or correct the length."
                )
            yield {key: column[rows[frames[rows].argsort()]] for key, column in columns.items()}
