"""Opening a dataset in whichever format it has."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dingen.data.actions import with_kind_of_actions
from dingen.data.cameras.fitting import CAMERA_FORMATS, layout_of, with_images_shrunk, without_cameras
from dingen.data.finding.folders import members_of, read_members
from dingen.data.finding.names import d4rl_dataset, locate
from dingen.data.finding.parts import by_content, by_name
from dingen.data.flat.roles import NoStepsError, column_map
from dingen.data.flat.table import Table, store_from_table
from dingen.data.formats.base import Format, ReadOptions, first_bytes, name_of_parts
from dingen.data.formats.hdf5.files import open_hdf5
from dingen.data.formats.tables import csv, json_lines
from dingen.data.formats.tables.base import TableFormat, joined_tables
from dingen.data.store import EpisodeStore
from dingen.data.terminals import with_time_limits
from dingen.envs.cameras import SMALLEST_SIDE
from dingen.errors import UserError, cause_of
from dingen.registry import FORMAT_REGISTRY

_BINARY_SUFFIXES = ".h5", ".hdf5", ".hdf", ".pkl", ".pickle", ".npz", ".parquet"
_DATA_SUFFIXES = (*_BINARY_SUFFIXES, *csv.SUFFIXES, *json_lines.SUFFIXES)
# These say whether actions are discrete. In the others, that is guessed from whole numbers.
_DECLARING_FORMATS = ("dingen", "minari", "d3rlpy")
_LFS_POINTER = b"version https://git-lfs"
# What a file that dingen does not read begins with, and what to tell its owner.
_KNOWN_STARTS = {
    (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "is compressed, and no text table. Unpack it.",
    (b"PK\x03\x04",): "is a zip archive, a workbook or a torch file. Unpack it, or save it as CSV or .npz.",
    (b"\x93NUMPY",): "is a single array. Save observations, actions and rewards together with numpy.savez.",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "is a web page, not the data. Download the file itself.",
    (b"/annex/objects",): "is a git-annex pointer, not the data. Run `git annex get` on it.",
}

_log = logging.getLogger(__name__)


def load_dataset(
    path: str | os.PathLike[str],
    quality: str | None = None,
    *,
    horizon: int | None = None,
    columns: Mapping[str, str | Sequence[str] | None] | None = None,
    image_size: int | None = None,
) -> EpisodeStore:
    """Read a file, a folder with a file for each task, a D4RL id or a Minari id.

    `quality` chooses among a folder's files whose names give one. `horizon` is the time limit of an
    episode, for files that do not mark it. `columns` says which columns or keys hold each part of a step,
    as in `{"observations": ["x", "y"], "reward": "score"}`.

    With `image_size`, images stay uint8, and larger ones are shrunk until that is their longer side. Without
    it the robots' formats take 128, and the others give plain float32.
    """
    store = read_dataset(path, quality, horizon, columns, image_size)
    keeps_images = image_size or store.provenance.format in CAMERA_FORMATS
    return store if keeps_images else without_cameras(store)


def read_dataset(
    path: str | os.PathLike[str],
    quality: str | None,
    horizon: int | None,
    columns: Mapping[str, str | Sequence[str] | None] | None,
    image_size: int | None,
) -> EpisodeStore:
    """Do what `load_dataset` does, and keep the images of every format as uint8."""
    if image_size is not None and image_size < SMALLEST_SIDE:
        raise UserError(f"The image size is {image_size}. Give {SMALLEST_SIDE} pixels or more.")
    if horizon is not None and horizon < 1:
        raise UserError(f"The horizon is {horizon}. Give the time limit of an episode, which is 1 or more.")
    name, options = (
        os.fspath(path),
        ReadOptions(horizon, column_map(columns, "The mapping of columns"), image_size),
    )
    place, known = locate(name), d4rl_dataset(name)
    if known and horizon is None and not _has_timeouts(place):
        options = replace(options, horizon=known.time_limit)
    formats = _formats()
    paths = [place] if not place.is_dir() or _format_of(place, formats) else _contents(place, formats)
    quality = quality if place.is_dir() else None
    store = read_members(place, paths, lambda members: _logs(members, formats, options), quality)
    store = with_images_shrunk(store, image_size)
    if known:
        store = store.described(env_id=known.env_id, reference_scores=known.reference_scores)
    if not store.has_rewards:
        # In many layouts it is the rewards' shape that tells an episode from a step.
        store = store.warned(
            f"It has no rewards, so it serves only the policies that imitate. It is read as {len(store):,} "
            f"episodes with {len(store.actions):,} steps, whose observations have the shape "
            f"{store.observations.shape[1:]} and whose actions have {store.actions.shape[1:]}."
        )
    return with_time_limits(store, options.horizon)


def suggested_env(name: str) -> dict[str, Any]:
    """Return the `env` settings that a dataset gives, from its id or its metadata and with no download."""
    if known := d4rl_dataset(name):
        return {"id": known.env_id, "options": known.env_options, "reference_scores": known.reference_scores}
    # What is wrong with the files is said when they are read.
    with suppress(Exception):
        place, formats = locate(name), _formats()
        return formats[_format_of(place, formats) or ""].environment(place)
    return {}


def describe(store: EpisodeStore) -> dict[str, Any]:
    """Return what `dingen data info` prints."""
    provenance, lengths, layout = store.provenance, store.lengths, layout_of(store)
    facts = {
        "format": provenance.format,
        "tasks": len(store.tasks),
        "episodes": len(store),
        "steps": len(store.rewards),
        "obs_shape": list(store.observations.shape[1:]),
        "action_shape": list(store.actions.shape[1:]),
        "discrete_actions": provenance.discrete,
        "mean_return": float(store.returns.mean()) if store.has_rewards else None,
        "min_length": int(lengths.min()),
        "max_length": int(lengths.max()),
        "terminated": int(store.terminated.sum()),
        "truncated": int((~store.terminated).sum()),
        "split_by": provenance.split_by,
    }
    optional = {
        "obs_parts": {name: list(shape) for name, shape in provenance.observation_parts},
        "cameras": [name or "observations" for name in layout.cameras] if layout else [],
        "task_names": list(provenance.task_names),
        "env": provenance.env_id,
        "env_options": provenance.env_options,
        "time_limit": provenance.time_limit,
        "reference_scores": list(provenance.reference_scores or ()),
    }
    return (
        facts
        | {key: value for key, value in optional.items() if value}
        | {"warnings": list(provenance.warnings)}
    )


def _formats() -> dict[str, Format]:
    formats = {}
    for name in FORMAT_REGISTRY.names():
        try:
            formats[name] = FORMAT_REGISTRY.get(name)()
        except UserError as error:
            _log.warning("%s", error)
    return dict(sorted(formats.items(), key=lambda entry: entry[1].rank))


def _format_of(path: Path, formats: Mapping[str, Format]) -> str | None:
    with _damage_explained(path):
        if first_bytes(path, len(_LFS_POINTER)) == _LFS_POINTER:
            raise UserError(
                f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository."
            )
        for name, candidate in formats.items():
            try:
                if candidate.recognises(path):
                    return name
            except Exception as error:
                if FORMAT_REGISTRY.package_of(name) == "dingen":
                    raise
                _log.warning(
                    "The format '%s' failed to look at %s (%r), and is passed over.", name, path, error
                )
    return None


def _logs(
    paths: Sequence[Path], formats: Mapping[str, Format], options: ReadOptions
) -> Iterator[tuple[Path, EpisodeStore | NoStepsError]]:
    """Yield each log, which may lie in several files, under the path of its first."""
    kinds, tables = {path: _format_of(path, formats) or "" for path in paths}, dict[Path, Table | None]()

    def table_of(path: Path) -> Table | None:
        if path not in tables:
            reader, tables[path] = formats.get(kinds[path]), None
            # What is wrong with a file is said when it is read alone.
            with suppress(UserError), _damage_explained(path):
                tables[path] = reader.table(path, options) if isinstance(reader, TableFormat) else None
        return tables[path]

    for group in by_content(by_name(paths), table_of):
        store, kind = None, kinds[group[0]]
        with suppress(NoStepsError), _damage_explained(group[0]):
            if len(paths) > 1 and len(found := [t for t in map(table_of, group) if t]) == len(group):
                store = store_from_table(joined_tables(found, name_of_parts(group)), options.horizon)
            elif len(group) > 1 and kind and all(kinds[path] == kind for path in group):
                store = formats[kind].read_parts(group, options)
        if store is not None:
            yield group[0], _labelled(store, name_of_parts(group), kind)
        for path in group:
            tables.pop(path, None)
            try:
                if store is None:
                    yield path, _read(path, kinds[path], formats, options)
            except NoStepsError as error:
                yield path, error


def _labelled(store: EpisodeStore, origin: str, kind: str) -> EpisodeStore:
    store = store.described(origin=origin, format=kind)
    return store if kind in _DECLARING_FORMATS else with_kind_of_actions(store)


def _read(path: Path, name: str, formats: Mapping[str, Format], options: ReadOptions) -> EpisodeStore:
    if not name:
        raise _unknown(path, formats)
    with _damage_explained(path):
        store = formats[name].read(path, options)
    if not isinstance(store, EpisodeStore):
        raise UserError(
            f"The format '{name}' read a {type(store).__name__}. Return an EpisodeStore from `read`."
        )
    return _labelled(store, str(path), name)


def _unknown(path: Path, formats: Mapping[str, Format]) -> UserError:
    start = first_bytes(path, 64)
    problem = next((text for starts, text in _KNOWN_STARTS.items() if start.startswith(starts)), None)
    if path.is_symlink() and not path.exists():
        problem = "is a link to a file that is not there. Fetch that file, or remove the link."
    elif not start.strip():
        problem = "is empty. Copy or save it again."
    elif problem is None and path.suffix.lower() in _DATA_SUFFIXES:
        problem = f"is cut off, damaged or not a {path.suffix} file. Copy or save it again."
    problem = problem or f"holds no data that dingen reads. The formats are: {', '.join(sorted(formats))}."
    # In a folder, only a file that claims to be data is an error.
    return (UserError if set(map(str.lower, path.suffixes)) & set(_DATA_SUFFIXES) else NoStepsError)(
        f"{path} {problem}"
    )


def _contents(folder: Path, formats: Mapping[str, Format]) -> list[Path]:
    with _damage_explained(folder):
        members = members_of(folder)
        found = [path for path in members if not path.is_dir() or _format_of(path, formats)]
        if found and (len(found) == len(members) or any(_format_of(path, formats) for path in found)):
            return found
        for inner in (path for path in sorted(folder.rglob("[!.]*")) if path not in members):
            is_dataset = inner.is_dir() and _format_of(inner, formats)
            if is_dataset or inner.suffix.lower() in _DATA_SUFFIXES:
                example = inner if is_dataset else inner.parent
                raise UserError(
                    f"{folder} holds no episodes itself. Name a folder inside it, such as {example}."
                )
    problem = "holds no data that dingen reads" if members else "is empty"
    raise UserError(f"The dataset {folder} {problem}. Put a file for each task in it, or name one file.")


def _has_timeouts(path: Path) -> bool:
    with _damage_explained(path), open_hdf5(path) as file:
        return "timeouts" in file


@contextmanager
def _damage_explained(path: Path) -> Iterator[None]:
    """A damaged file can make the library that parses it raise anything at all."""
    try:
        yield
    except UserError:
        raise
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {cause_of(error)}. Check its permissions.") from error
    except MemoryError as error:
        raise UserError(
            f"{path} does not fit in memory. Set DINGEN_MEMORY_LIMIT lower, or split it."
        ) from error
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"{path} is cut off or damaged ({type(error).__name__}: {cause}). Copy or save it again."
        ) from error
