"""Writing a dataset that the `minari` package loads."""

import json
import logging
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import h5py
import numpy as np

from dingen.data.formats.notes import notes_of
from dingen.data.store import EpisodeStore
from dingen.data.training import require_rewards
from dingen.envs.episode import Episode
from dingen.envs.nested import Parts
from dingen.utils.files import new_folder

HDF5_FILE = "main_data.hdf5"
METADATA = "metadata.json"
NOTES = "dingen"
# Minari loads only the releases that it lists, so an older one is read by more of them.
_MINARI_VERSION = "0.5.0"

_log = logging.getLogger(__name__)


def write_minari(store: EpisodeStore, path: Path, dataset_id: str) -> None:
    """Write the folder whole or not at all. Tasks and prompts become attributes of the episodes."""
    require_rewards(store, "Minari's format", "Write it as dingen or d4rl.")
    if lacking := int((~store.has_final).sum()):
        _log.warning(
            "%d episodes have no final observations, which Minari needs. Each repeats its last.", lacking
        )
    with new_folder(path) as partial:
        (partial / "data").mkdir()
        with h5py.File(partial / "data" / HDF5_FILE, "w", track_order=True) as file:
            for number, episode in enumerate(store):
                _write_episode(file.create_group(f"episode_{number}"), number, episode, store)
        # `minari list local` fails on a dataset that does not state its megabytes.
        size = round((partial / "data" / HDF5_FILE).stat().st_size / 1e6, 1)
        metadata = _metadata(store, dataset_id) | {"dataset_size": size}
        (partial / "data" / METADATA).write_text(json.dumps(metadata), encoding="utf-8")


def _write_episode(group: h5py.Group, number: int, episode: Episode, store: EpisodeStore) -> None:
    steps, final = len(episode.rewards), episode.final_observation
    group.attrs.update(id=number, total_steps=steps, task=episode.task, is_prompt=episode.is_prompt)
    group.attrs["padded"] = final is None
    rows = np.concatenate([episode.observations, episode.observations[-1:] if final is None else final[None]])
    start = 0
    for name, shape in store.provenance.observation_parts:
        group[f"observations/{name}"] = rows[:, start : (start := start + math.prod(shape))].reshape(
            -1, *shape
        )
    if not start:
        group["observations"] = rows
    group["actions"] = (
        episode.actions[:, 0].astype(np.int64) if store.provenance.discrete else episode.actions
    )
    group["rewards"] = episode.rewards
    is_last = np.arange(steps) == steps - 1
    group["terminations"] = is_last & episode.terminated
    group["truncations"] = is_last & (not episode.terminated)


def _metadata(store: EpisodeStore, dataset_id: str) -> dict[str, Any]:
    provenance, low, high = store.provenance, store.actions.min(0), store.actions.max(0)
    actions = _box(low.shape, low, high)
    if provenance.discrete:
        start = min(int(low[0]), 0)
        actions = {"type": "Discrete", "dtype": "int64", "start": start, "n": int(high[0]) + 1 - start}
    parts = provenance.observation_parts
    metadata = {
        "dataset_id": dataset_id,
        "data_format": "hdf5",
        "minari_version": _MINARI_VERSION,
        "total_episodes": len(store),
        "total_steps": len(store.rewards),
        "observation_space": json.dumps(_dict_space(parts) if parts else _box(store.observations.shape[1:])),
        "action_space": json.dumps(actions),
        NOTES: notes_of(store),
    }
    if provenance.env_id in gymnasium.registry and isinstance(
        gymnasium.spec(provenance.env_id).entry_point, str
    ):
        # An env may be registered with arguments that JSON cannot hold. The notes still name it.
        with suppress(TypeError, ValueError):
            usual = gymnasium.spec(provenance.env_id)
            limit = provenance.time_limit or usual.max_episode_steps
            options = {**usual.kwargs, **provenance.env_options}
            metadata["env_spec"] = replace(usual, kwargs=options, max_episode_steps=limit).to_json()
    if provenance.reference_scores:
        metadata["ref_min_score"], metadata["ref_max_score"] = provenance.reference_scores
    return metadata


def _box(shape: tuple[int, ...], low: Any = -np.inf, high: Any = np.inf) -> dict[str, Any]:
    bounds = {name: np.broadcast_to(bound, shape).tolist() for name, bound in (("low", low), ("high", high))}
    return {"type": "Box", "dtype": "float32", "shape": list(shape), **bounds}


def _dict_space(parts: Parts) -> dict[str, Any]:
    root: dict[str, Any] = {"type": "Dict", "subspaces": {}}
    for name, shape in parts:
        *parents, last = name.split("/")
        space = root
        for parent in parents:
            space = space["subspaces"].setdefault(parent, {"type": "Dict", "subspaces": {}})
        space["subspaces"][last] = _box(shape)
    return root
