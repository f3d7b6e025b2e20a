"""Minari's datasets, in HDF5, Arrow or Parquet. The `minari` package is not needed."""

import io
import json
import logging
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from dingen.data.finding.names import is_minari_id, minari_root
from dingen.data.formats.base import Format, ReadOptions
from dingen.data.formats.episode_lists import store_from_entries
from dingen.data.formats.hdf5.files import Group, open_hdf5
from dingen.data.formats.minari_writer import HDF5_FILE, METADATA, NOTES, write_minari
from dingen.data.formats.notes import environment_in, plain_options, with_notes
from dingen.data.formats.tables.arrow import open_parquet, to_numpy
from dingen.data.store import EpisodeStore, Provenance
from dingen.errors import UserError
from dingen.registry import FORMAT_REGISTRY
from dingen.utils.extras import import_extra
from dingen.utils.system.memory import check_fits
from dingen.utils.text import listed

_FLAGS = ("terminations", "truncations")
_MARKS = ("task", "is_prompt", "padded")

_log = logging.getLogger(__name__)


@FORMAT_REGISTRY.register("minari")
class Minari(Format):
    """A Minari dataset: its folder, its data/ folder or its HDF5 file."""

    rank = 10

    def recognises(self, path: Path) -> bool:
        """Look for its metadata, or for the file that older releases kept it in."""
        return _data_folder(path) is not None

    def read(self, path: Path, options: ReadOptions) -> EpisodeStore:
        """Read one episode at a time."""
        folder, metadata = _data_folder(path) or path, _metadata(path)
        spaces = {
            key: json.loads(metadata.get(f"{key[:-1]}_space", "{}")) for key in ("observations", "actions")
        }
        stored = (
            _hdf5_episodes(folder) if (folder / HDF5_FILE).is_file() else _arrow_episodes(folder, metadata)
        )
        entries = (_entry(episode, spaces, f"{path}, episode {n}") for n, episode in enumerate(stored))
        store = store_from_entries(
            entries, Provenance(str(path), split_by="episode groups"), ReadOptions(), True
        )
        if 0 < (lacking := int((~store.has_final).sum())) < len(store):
            store = store.warned(f"{lacking:,} of {len(store):,} episodes lack their final observation.")
        if (stated := metadata.get("total_episodes", len(store))) != len(store):
            raise UserError(f"{path} should have {stated} episodes, but has {len(store)}. Download it again.")
        env = self.environment(path)
        is_discrete = (
            spaces["actions"].get("type") == "Discrete" if spaces["actions"] else store.provenance.discrete
        )
        store = store.described(
            env_id=env["id"],
            reference_scores=env["reference_scores"],
            env_options=env["options"],
            time_limit=env["episode_length"],
            discrete=is_discrete,
        )
        return with_notes(store, metadata.get(NOTES, {})).warned(*_unused_settings(_env_spec(metadata)))

    def write(self, store: EpisodeStore, path: Path) -> None:
        """Write it in HDF5. Under Minari's own folder, the rest of the path becomes its id."""
        place, root = path.resolve(), minari_root().resolve()
        name = place.relative_to(root).as_posix() if place.is_relative_to(root) else place.name
        if place.is_relative_to(root) and not (is_minari_id(name) and name.rfind("/") != 1):
            _log.warning(
                "Minari cannot list its datasets while it has one named %s. End the name with a version, "
                "such as -v0, and give any namespace two letters or more.",
                name,
            )
        write_minari(store, path, name if is_minari_id(name) else re.sub(r"[^\w/-]", "_", name) + "-v0")

    def environment(self, path: Path) -> dict[str, Any]:
        """Return the recorded environment, less whatever names code or a file."""
        metadata = _metadata(path)
        spec, noted = _env_spec(metadata), environment_in(metadata.get(NOTES, {}))
        env_id = spec.get("id") or noted["id"]
        limit = spec.get("max_episode_steps") or noted["episode_length"]
        worst, best = (metadata.get(f"ref_{end}_score") for end in ("min", "max"))
        has_scores = worst is not None and best is not None and worst < best
        return {
            "id": env_id if isinstance(env_id, str) and ":" not in env_id else None,
            "reference_scores": (float(worst), float(best)) if has_scores else None,  # type: ignore[arg-type]
            "options": plain_options(_changed_options(spec)) or noted["options"],
            "episode_length": limit if isinstance(limit, int) and limit > 0 else None,
        }


def _env_spec(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(metadata.get("eval_env_spec") or metadata.get("env_spec") or "{}")


def _changed_options(spec: Mapping[str, Any]) -> dict[str, Any]:
    """Return the recorded arguments that are not those which the env is registered with."""
    entry = gymnasium.registry.get(str(spec.get("id")))
    usual = json.loads(json.dumps(entry.kwargs, default=str)) if entry else {}
    options = spec.get("kwargs") or {}
    return {key: value for key, value in options.items() if key not in usual or usual[key] != value}


def _unused_settings(spec: Mapping[str, Any]) -> list[str]:
    options = _changed_options(spec)
    unused = [f"the option {key}" for key in options if key not in (*plain_options(options), "render_mode")]
    unused += [f"the wrapper {wrapper.get('name')}" for wrapper in spec.get("additional_wrappers") or ()]
    warning = (
        f"It was recorded with {listed(unused)}, which could name code and is not applied. To score in the "
        "same env, set env.options, or register that env and set env.id."
    )
    return [warning] if unused else []


def _data_folder(path: Path) -> Path | None:
    for folder in [path.parent] if path.name == HDF5_FILE else [path / "data", path]:
        if (folder / HDF5_FILE).is_file() or ((folder / METADATA).is_file() and (folder / "0").is_dir()):
            return folder
    return None


def _metadata(path: Path) -> dict[str, Any]:
    file = (_data_folder(path) or path) / METADATA
    if not file.exists():
        with open_hdf5(file.with_name(HDF5_FILE)) as group:
            return dict(group.attributes)
    check_fits(file, file.stat().st_size)
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is cut off or is not a JSON object. Download the dataset again.") from error


def _hdf5_episodes(folder: Path) -> Iterator[dict[str, Any]]:
    with open_hdf5(folder / HDF5_FILE) as file:
        numbers = sorted(int(match[1]) for key in file if (match := re.fullmatch(r"episode_(\d+)", key)))
        for number in numbers:
            group: Group = file[f"episode_{number}"]
            marks = {key: group.attributes[key] for key in _MARKS if key in group.attributes}
            yield {key: group[key] for key in group if key != "infos"} | marks


def _arrow_episodes(folder: Path, metadata: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    arrow = import_extra("pyarrow", "parquet", f"Reading {folder}")
    for episode_folder in sorted(
        (child for child in folder.iterdir() if child.name.isdecimal()), key=lambda child: int(child.name)
    ):
        tables = []
        for file in sorted(episode_folder.glob("part-*"), key=lambda file: (len(file.name), file.name)):
            check_fits(file, file.stat().st_size)
            is_parquet = metadata.get("data_format") == "parquet"
            tables.append(open_parquet(file).read() if is_parquet else arrow.ipc.open_file(file).read_all())
        if not tables:
            raise UserError(f"{episode_folder} has no table of steps. Download the dataset again.")
        table = arrow.concat_tables(tables)
        # Every column has a row for the final observation, which in the others is padding.
        yield {
            name: to_numpy(table[name] if name == "observations" else table[name][:-1], name, episode_folder)
            for name in ("observations", "actions", "rewards", *_FLAGS)
            if name in table.column_names
        }


def _entry(episode: dict[str, Any], spaces: Mapping[str, Any], place: str) -> dict[str, Any]:
    episode |= {key: _decoded(episode[key], space, place) for key, space in spaces.items() if key in episode}
    if episode.pop("padded", False):
        episode["observations"] = _without_last(episode["observations"])
    return episode


def _without_last(value: Any) -> Any:
    return {key: _without_last(value[key]) for key in value} if isinstance(value, Mapping) else value[:-1]


def _decoded(value: Any, space: Mapping[str, Any], place: str) -> Any:
    """Give stored values the structure and shapes of their space."""
    if isinstance(value, Mapping):
        inner = space.get("subspaces", {})
        if space.get("type") == "Tuple":
            keys = [f"_index_{i}" if f"_index_{i}" in value else str(i) for i in range(len(inner))]
            return tuple(
                _decoded(value[key], subspace, place) for key, subspace in zip(keys, inner, strict=True)
            )
        return {key: _decoded(value[key], inner.get(key, {}), place) for key in value}
    shape = _shape(space)
    if len(shape) < 2 or value.shape[1:] == shape:
        return value
    check_fits(place, 4 * len(value) * math.prod(shape))
    if space.get("dtype") == "uint8" and value.shape[1:] != (math.prod(shape),):
        return np.stack([_image(bytes(frame), shape) for frame in value[:]])
    return value[:].reshape(-1, *shape)


def _shape(space: Mapping[str, Any]) -> tuple[int, ...]:
    """Minari states a shape for a Box alone."""
    if space.get("type") == "MultiBinary":
        return tuple(np.atleast_1d(space["n"]).tolist())
    return np.shape(space["nvec"]) if space.get("type") == "MultiDiscrete" else tuple(space.get("shape", ()))


def _image(jpeg: bytes, shape: tuple[int, ...]) -> np.ndarray:
    from PIL import Image

    with Image.open(io.BytesIO(jpeg), formats=["JPEG"]) as image:
        if image.size[::-1] != shape[:2]:
            raise ValueError(f"an image is {image.size[::-1]} where its space says {shape}")
        return np.asarray(image).reshape(shape)
