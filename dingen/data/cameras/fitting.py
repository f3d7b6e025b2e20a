"""Giving a store's images the size and the names that a policy sees them under."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dingen.data.cameras.rows import CameraRows, as_plain_rows
from dingen.data.flat.roles import how_to_map
from dingen.data.store import EpisodeStore
from dingen.envs.cameras import Layout, height_axis
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.utils.text import listed

_PROBED_FRAMES, _MOST_CODES = 100, 15


def layout_of(store: EpisodeStore) -> Layout | None:
    """Return the layout of its observations, if it keeps images."""
    return store.observations.layout if isinstance(store.observations, CameraRows) else None


def cameras_in(store: EpisodeStore) -> tuple[str, ...]:
    """Name its images. A grid of small codes has the type and the shape of one, but not its range."""
    if not isinstance(rows := store.observations, CameraRows):
        return ()
    probed = rows[:: max(len(rows) // _PROBED_FRAMES, 1)]
    has_pictures = any(probed.images(name).max() > _MOST_CODES for name in rows.layout.cameras)
    return rows.layout.cameras if has_pictures else ()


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
            f"{origin} has the camera {_named(extra)}, which {owner} lacks. {_what_to_keep(found, extra)}"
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
    """Pixels that were saved as plain numbers are images where the env has a camera."""
    parts = _parts(store)
    images = tuple(name for name, shape in parts if height_axis(shape) is not None)
    if layout_of(store) or not wanted.cameras:
        return store
    if store.observations.shape[1:] == wanted.shape and not store.provenance.observation_parts:
        layout = wanted
    elif images:
        layout = Layout(parts, tuple(name for name in images if name in wanted.cameras) or images)
    else:
        return store
    return _changed(store, lambda rows: CameraRows.of(rows, layout, store.provenance.origin))


def _parts(store: EpisodeStore) -> Any:
    return store.provenance.observation_parts or (("", store.observations.shape[1:]),)


def _sizes(layout: Layout) -> list[tuple[str, int]]:
    return [(name, math.prod(shape)) for name, shape in layout.vector_parts]


def _named(cameras: list[str]) -> str:
    return listed([name or "image" for name in cameras])


def _what_to_keep(found: Layout, extra: list[str]) -> str:
    if kept := [name for name in found.shapes if name not in extra]:
        return f"Leave it out with {how_to_map('observations', ','.join(kept))}."
    return "Use an env that observes images."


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
