"""LeRobot's datasets, of versions 2 and 3: Parquet tables of frames, videos, and a description."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dingen.data.flat.roles import find_keys, how_to_map
from dingen.data.formats.base import Format, ReadOptions
from dingen.data.formats.episode_lists import store_from_entries
from dingen.data.formats.robots.features import (
    Observed,
    Recorded,
    image_size_for,
    is_vector,
    usually_named,
    with_observations_found,
)
from dingen.data.formats.robots.lerobot_files import (
    FETCH,
    INFO,
    Listed,
    described,
    frames_by_episode,
    read_info,
)
from dingen.data.formats.robots.video import cached_frames, video_frames
from dingen.data.store import EpisodeStore, Provenance
from dingen.envs.camera_rows import CameraRows
from dingen.envs.cameras import Layout
from dingen.errors import UserError
from dingen.registry import FORMAT_REGISTRY
from dingen.utils.text import listed

_NUMBERS = "bool", "int", "uint", "float"
_OUTCOMES = {"next.reward": "rewards", "next.done": "done"}


@FORMAT_REGISTRY.register("lerobot")
class LeRobot(Format):
    """A LeRobot dataset's folder, of version 2.0, 2.1 or 3.0, whole or partly downloaded."""

    rank = 15

    def recognises(self, path: Path) -> bool:
        """Look for its description."""
        return (path / INFO).is_file()

    def read(self, path: Path, options: ReadOptions) -> EpisodeStore:
        """Read the episodes whose tables are there. Each task is named by its sentence."""
        info = read_info(path)
        vectors = (recorded := _recorded(info["features"])).vectors
        usual = [key for key in vectors if key.startswith("observation.")] or usually_named(vectors)
        observed = Observed.among(recorded, usual, options, path)
        videos = [key for key in observed.cameras if info["features"][key]["dtype"] == "video"]
        episodes, tasks = described(path, info, videos)
        if not (present := [episode for episode in episodes if episode.table.is_file()]):
            raise UserError(f"{path} has none of its tables of frames, in data/. {FETCH}")
        # A missing action is named here, among the dataset's own keys.
        find_keys([*vectors, *recorded.cameras], {**options.columns, "observations": observed.keys}, path)
        provenance = Provenance(str(path), split_by="episode_index", warnings=_gaps(info, episodes, present))
        observed, present = _with_videos_at_hand(observed, present, path)
        entries = (_entry(frames, observed, tasks, path) for frames in frames_by_episode(present, vectors))
        store = store_from_entries(entries, provenance, with_observations_found(options))
        if observed.cameras:
            store = _with_cameras(store, observed, present, image_size_for(options))
        return observed.noted_in(store)


def _recorded(features: Mapping[str, Any]) -> Recorded:
    def is_depth(of: Mapping[str, Any]) -> bool:
        details = of.get("info") or of.get("video_info") or {}
        return bool(details.get("video.is_depth_map") or details.get("is_depth_map"))

    pictures = [key for key, of in features.items() if of["dtype"] in ("image", "video")]
    numbers = [key for key, of in features.items() if of["dtype"].startswith(_NUMBERS)]
    vectors = [key for key in numbers if is_vector(features[key].get("shape", ()))]
    cameras = [key for key in pictures if not is_depth(features[key])]
    return Recorded(
        vectors, cameras, [key for key in (*pictures, *numbers) if key not in (*vectors, *cameras)]
    )


def _with_videos_at_hand(
    observed: Observed, episodes: list[Listed], path: Path
) -> tuple[Observed, list[Listed]]:
    """In a partial download, give up a camera, or if it was asked for, the episodes that lack it."""
    lacking = {
        key: numbers
        for key in episodes[0].clips
        if (numbers := [episode.number for episode in episodes if not episode.clips[key].file.is_file()])
    }
    if not lacking:
        return observed, episodes
    absent = sorted({number for numbers in lacking.values() for number in numbers})
    kept = [episode for episode in episodes if episode.number not in absent]
    fact = f"{listed(list(lacking))} has no video of the episodes {listed([str(n) for n in absent])}"
    if not observed.is_listed and (keys := [key for key in observed.keys if key not in lacking]):
        listing = how_to_map("observations", ",".join(observed.keys))
        way = f" To read it, from the other episodes alone, add {listing}."
        warning = f"The camera {fact}, and so is not read.{way if kept else ''}"
        cameras = [key for key in observed.cameras if key not in lacking]
        return Observed(keys, cameras, False, [*observed.warnings, warning]), episodes
    if not kept:
        raise UserError(f"{path}: the camera {fact}, which are all that it has. Download videos/.")
    return replace(observed, warnings=[*observed.warnings, f"The camera {fact}, which are left out."]), kept


def _entry(
    frames: Mapping[str, np.ndarray], observed: Observed, tasks: Mapping[int, str], path: Path
) -> dict[str, Any]:
    if tasks.get(task := int(frames["task_index"].flat[0])) is None:
        raise UserError(f"{path} has frames of task {task}, which meta/ does not list. Add its sentence.")
    if observed.cameras:
        # The images join later. With nothing else to observe, the frame's number holds their place.
        seen = {key: frames[key] for key in observed.keys if key in frames} or frames["frame_index"]
    else:
        seen = observed.taken_from(frames)
    entry: dict[str, Any] = {**frames, "observations": seen, "task": tasks[task]}
    entry |= {role: frames[key] for key, role in _OUTCOMES.items() if key in frames}
    # Some sets flag their last two frames.
    if "done" in entry:
        entry["done"] = bool(entry["done"].flat[-1])
    return entry


def _with_cameras(
    store: EpisodeStore, observed: Observed, episodes: Sequence[Listed], size: int
) -> EpisodeStore:
    frames = {key: _camera_frames(key, episodes, size) for key in sorted(observed.cameras)}
    frames = frames if observed.has_parts else {"": frames[observed.keys[0]]}
    vector_parts = store.provenance.observation_parts
    parts = sorted([*vector_parts, *((key, images.shape[1:]) for key, images in frames.items())])
    vectors = store.observations if vector_parts else store.observations[:, :0]
    rows = CameraRows(Layout(tuple(parts), tuple(frames)), vectors.reshape(len(vectors), -1), frames)
    return replace(store, observations=rows).described(observation_parts=rows.layout.named_parts)  # type: ignore[arg-type]


def _camera_frames(key: str, episodes: Sequence[Listed], size: int) -> np.ndarray:
    if key in episodes[0].clips:
        return video_frames(key, [episode.clips[key] for episode in episodes], size)
    tables, lengths = [e.table for e in episodes], [(e.number, e.length) for e in episodes]
    count = sum(episode.length for episode in episodes)
    return cached_frames(key, tables, lengths, count, size, lambda: _pictures(key, episodes))


def _pictures(key: str, episodes: Sequence[Listed]) -> Iterator[np.ndarray]:
    """Decode the images that the tables hold themselves."""
    for episode, frames in zip(episodes, frames_by_episode(episodes, [key]), strict=True):
        for number, encoded in enumerate(frames[key]):
            try:
                with Image.open(io.BytesIO(encoded or b""), formats=["PNG", "JPEG"]) as image:
                    is_deep, pixels = image.mode.startswith(("I", "F")), np.asarray(image.convert("RGB"))
            except OSError as error:
                raise UserError(
                    f"{episode.table}: frame {number} of episode {episode.number} has no sound PNG or JPEG "
                    f"in {key}. Download the file again."
                ) from error
            if is_deep:
                raise UserError(
                    f"{episode.table}: {key} has more than 8 bits a pixel, as a depth map does. Leave it out "
                    f"with {how_to_map('observations', 'NAME,NAME')}."
                )
            yield pixels


def _gaps(info: Mapping[str, Any], episodes: Sequence[Listed], present: Sequence[Listed]) -> tuple[str, ...]:
    """Say how the tables differ from the declared totals, which are often stale."""
    declared = max(info.get("total_episodes", 0), len(episodes))
    if len(present) < declared:
        absent = [str(episode.number) for episode in episodes if not episode.table.is_file()]
        missing = f" The tables of these are missing: {listed(absent)}." if absent else ""
        return (f"Only {len(present):,} of its {declared:,} episodes are here.{missing}",)
    frames = sum(episode.length for episode in present)
    if (total := info.get("total_frames", frames)) != frames:
        return (f"{INFO} declares {total:,} frames, but the tables hold {frames:,}.",)
    return ()
