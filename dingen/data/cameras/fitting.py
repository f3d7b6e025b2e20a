"""Giving a store's images the size and the names that a policy sees them under."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dingen.data.flat.roles import how_to_map
from dingen.data.store import EpisodeStore
from dingen.envs.camera_rows import CameraRows, as_plain_rows
from dingen.envs.cameras import Layout, height_axis
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.utils.text import listed

CAMERA_FORMATS = "lerobot", "robomimic", "zarr"


def layout_of(store: EpisodeStore) -> Layout | None:
    """Return the layout of its observations, if it keeps images."""
    return store.observations.layout if isinstance(store.observations, CameraRows) else None


def cameras_in(store: EpisodeStore) -> tuple[str, ...]:
    """Name the parts that it keeps as images."""
    return layout.cameras if (layout := layout_of(store)) else ()


def without_cameras(store: EpisodeStore) -> EpisodeStore:
    """Return the store with any pixels as plain float32 numbers."""
    return _changed(store, as_plain_rows) if layout_of(store) else store


def with_images_shrunk(store: EpisodeStore, size: int | None) -> EpisodeStore:
    """Return the store in which no image has a side longer than `size`."""
    layout = layout_of(store)
    return _relaid(store, layout.shrunk(size), layout.cameras) if layout else store


def seen_as(store: EpisodeStore, spec: Spec, owner: str) -> EpisodeStore:
    """Return the store with the cameras of `spec`, which is `owner`'s, or raise UserError if they differ.

    A lone camera matches a lone camera whatever their names, and so does a lone vector.
    """
    wanted, origin = spec.layout, store.provenance.origin
    if not spec.cameras and store.observations.shape[1:] == spec.observation_shape:
        return without_cameras(store)
    store = _with_cameras_of(store, wanted)
    found = layout_of(store) or Layout(_parts(store), ())
    if not (found.cameras or wanted.cameras):
        return store
    is_lone = len(found.cameras) == len(wanted.cameras) == 1
    if extra := [name for name in found.cameras if name not in wanted.cameras and not is_lone]:
        raise UserError(
            f"{origin} has the camera {_named(extra)}, which {owner} lacks. {_what_to_keep(store, extra)}"
        )
    if absent := [name for name in wanted.cameras if name not in found.cameras and not is_lone]:
        raise UserError(
            f"{origin} lacks the camera {_named(absent)}, which {owner} has. Use episodes that were recorded "
            "with it, and check any dataset.columns."
        )
    cameras = found.cameras if is_lone else wanted.cameras
    for name, source in zip(wanted.cameras, cameras, strict=True):
        if found.shrunk(max(shape := wanted.shapes[name])).shapes[source] != shape:
            raise UserError(
                f"{origin} has images of shape {found.shapes[source]}, but {owner} has {shape}. They need "
                "the same proportions and channels. If the logged ones are only smaller, set "
                f"policy.image_encoder.image_size={max(found.shapes[source])}."
            )
    logged, seen = (_sizes(layout) for layout in (found, wanted))
    if logged != seen and not (len(logged) == len(seen) == 1 and logged[0][1] == seen[0][1]):
        raise UserError(
            f"{origin} has observations with the parts {found.shapes}, but {owner} has {wanted.shapes}. "
            f"Choose those that it has with {how_to_map('observations', 'NAME,NAME')}."
        )
    return _relaid(store, wanted, cameras)


def _with_cameras_of(store: EpisodeStore, wanted: Layout) -> EpisodeStore:
    """Let the env decide which of the parts that both have are images, whatever type they were saved as."""
    parts, kept = _parts(store), cameras_in(store)
    shaped = [name for name, shape in parts if height_axis(shape) is not None]
    if not wanted.cameras:
        return store
    if not (kept or store.provenance.observation_parts) and store.observations.shape[1:] == wanted.shape:
        layout = wanted
    else:
        by_name = [n for n in shaped if (n in wanted.cameras if n in wanted.shapes else n in kept)]
        layout = Layout(parts, tuple(by_name or shaped))
    if not layout.cameras or layout == layout_of(store):
        return store
    return _changed(store, lambda rows: CameraRows.of(rows, layout, store.provenance.origin))


def _parts(store: EpisodeStore) -> Any:
    return store.provenance.observation_parts or (("", store.observations.shape[1:]),)


def _sizes(layout: Layout) -> list[tuple[str, int]]:
    return [(name, math.prod(shape)) for name, shape in layout.vector_parts]


def _named(cameras: list[str]) -> str:
    return listed([name or "image" for name in cameras])


def _what_to_keep(store: EpisodeStore, extra: list[str]) -> str:
    if not (kept := [name for name, _ in _parts(store) if name not in extra]):
        return "Use an env that observes images."
    if store.provenance.format in CAMERA_FORMATS:
        return f"Leave it out with {how_to_map('observations', ','.join(kept))}."
    return "Add it to the env, or take it out of the logged observations."


def _relaid(store: EpisodeStore, layout: Layout, cameras: tuple[str, ...]) -> EpisodeStore:
    if layout != layout_of(store):
        store = _changed(store, lambda rows: rows.fitted_to(layout, cameras))
    return store.described(observation_parts=layout.named_parts)


def _changed(store: EpisodeStore, change: Callable[[Any], Any]) -> EpisodeStore:
    finals = store.final_observations
    return replace(
        store,
        observations=change(store.observations),
        final_observations=None if finals is None else change(finals),
    )
