"""Which of a robot's recorded arrays form the observation."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dingen.data.flat.roles import how_to_map, names_of, plain_name
from dingen.data.formats.base import ReadOptions
from dingen.data.store import EpisodeStore
from dingen.envs.cameras import SMALLEST_SIDE, USUAL_IMAGE_SIZE, as_planes, height_axis
from dingen.errors import UserError, suggest
from dingen.utils.text import listed

_MOST_LISTED = 30


@dataclass(frozen=True)
class Recorded:
    """A recording's arrays, by kind."""

    vectors: Sequence[str]
    cameras: Sequence[str]
    others: Sequence[str]
    """Depth maps and the like, which are neither."""

    @classmethod
    def of(cls, arrays: Mapping[str, tuple[Sequence[int], Any]]) -> Self:
        """Sort them by the shape of one step, and by their type."""
        cameras = [key for key, (shape, dtype) in arrays.items() if _is_camera(shape, dtype)]
        vectors = [key for key, (shape, _) in arrays.items() if is_vector(shape)]
        return cls(vectors, cameras, [key for key in arrays if key not in (*vectors, *cameras)])


@dataclass(frozen=True)
class Observed:
    """The keys of the observation. Vectors that the user lists make one, in that order."""

    keys: Sequence[str]
    cameras: Sequence[str]
    """Those of the keys that are images."""
    is_listed: bool
    warnings: Sequence[str] = ()

    @classmethod
    def among(cls, recorded: Recorded, usual: Sequence[str], options: ReadOptions, place: object) -> Self:
        """Take the keys that the user has listed, or else the `usual` ones and every camera."""
        known = [*recorded.vectors, *recorded.cameras]
        by_name = {plain_name(key): key for key in (*known, *recorded.others)}
        names, choices = options.columns.get("observations", ()), listed(known, _MOST_LISTED)
        for name in names:
            if plain_name(name) not in by_name:
                choice = suggest(name, known)
                raise UserError(f"{place} has no '{name}', which is to be its observations. {choice}")
            if by_name[plain_name(name)] in recorded.others:
                raise UserError(f"{place}: {name} is no vector and no picture. Choose among: {choices}.")
        if keys := [by_name[plain_name(name)] for name in names]:
            return cls(keys, [key for key in keys if key in recorded.cameras], is_listed=True)
        if not (keys := [*usual, *recorded.cameras]):
            raise UserError(
                f"{place} has no 'observations'. Choose among its other arrays ({choices}) with "
                f"{how_to_map('observations', 'NAME,NAME')}."
            )
        unread = f"These are no vectors and no pictures, and are not read: {listed(list(recorded.others))}."
        return cls(keys, recorded.cameras, False, [unread] if recorded.others else [])

    @property
    def has_parts(self) -> bool:
        """Whether the keys keep their names. A camera beside other keys needs one."""
        return not self.is_listed or (bool(self.cameras) and len(self.keys) > 1)

    def taken_from(self, arrays: Mapping[str, Any]) -> Any:
        """Return the observations as one array, a tuple or a dict."""
        if self.has_parts:
            return {key: arrays[key] for key in self.keys}
        return tuple(arrays[key] for key in self.keys) if len(self.keys) > 1 else arrays[self.keys[0]]

    def noted_in(self, store: EpisodeStore) -> EpisodeStore:
        """Return the store with the warnings, and with no parts if the observation is one array."""
        store = store.warned(*self.warnings)
        return store if self.has_parts else store.described(observation_parts=())


def with_observations_found(options: ReadOptions) -> ReadOptions:
    """Return the options for arrays that hold `Observed.taken_from` under the key "observations"."""
    return replace(options, columns={**options.columns, "observations": ["observations"]})


def image_size_for(options: ReadOptions) -> int:
    """Return the longest side that a robot's images keep. Its cameras have far more pixels than serve."""
    return options.image_size or USUAL_IMAGE_SIZE


def is_vector(shape: Sequence[int]) -> bool:
    """Tell by the shape of one step whether an array is a few numbers, such as a pose or some keypoints."""
    return len(shape) < 2 or (len(shape) == 2 and min(shape) < SMALLEST_SIDE)


def _is_camera(shape: Sequence[int], dtype: Any) -> bool:
    """Push-T's published store keeps its colour images as float32."""
    return height_axis(shape) is not None and (dtype == np.uint8 or as_planes(shape)[3] == 3)


def usually_named(keys: Collection[str]) -> list[str]:
    """Return the one key that has the likeliest name for an observation, such as `state`, if any has."""
    return [key for name in names_of("observations") for key in keys if plain_name(key) == name][:1]
