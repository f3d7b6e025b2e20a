"""Which of a robot's recorded arrays form the observation."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from dingen.data.flat.roles import how_to_map, names_of, plain_name
from dingen.data.formats.base import ReadOptions
from dingen.data.store import EpisodeStore
from dingen.errors import UserError, suggest
from dingen.utils.text import listed

_MOST_LISTED = 30
_SMALLEST_IMAGE = 16


@dataclass(frozen=True)
class Observed:
    """The keys of the observation. Those that the user lists make one vector, in that order."""

    keys: Sequence[str]
    is_listed: bool
    warnings: Sequence[str] = ()

    @classmethod
    def among(
        cls,
        vectors: Collection[str],
        cameras: Collection[str],
        usual: Sequence[str],
        options: ReadOptions,
        place: object,
    ) -> Self:
        """Take the keys that the user has listed, or else the `usual` ones."""
        by_name = {plain_name(key): key for key in (*vectors, *cameras)}
        names, choices = options.columns.get("observations", ()), listed(list(vectors), _MOST_LISTED)
        for name in names:
            if plain_name(name) not in by_name:
                choice = suggest(name, vectors)
                raise UserError(f"{place} has no '{name}', which is to be its observations. {choice}")
            if by_name[plain_name(name)] in cameras:
                raise UserError(f"{place}: {name} is a camera, which is not read. Choose among: {choices}.")
        if names:
            return cls([by_name[plain_name(name)] for name in names], is_listed=True)
        if not usual:
            raise UserError(
                f"{place} has no 'observations'{' but cameras, which are not read' * bool(cameras)}. Choose "
                f"among its other arrays ({choices}) with {how_to_map('observations', 'NAME,NAME')}."
            )
        return cls(usual, False, [f"The cameras are not read: {listed(list(cameras))}."] if cameras else [])

    def taken_from(self, arrays: Mapping[str, Any]) -> Any:
        """Return the observations as one array, a tuple or a dict."""
        if not self.is_listed:
            return {key: arrays[key] for key in self.keys}
        return tuple(arrays[key] for key in self.keys) if len(self.keys) > 1 else arrays[self.keys[0]]

    def noted_in(self, store: EpisodeStore) -> EpisodeStore:
        """Return the store with the warnings, and with no parts if the observation is one vector."""
        store = store.warned(*self.warnings)
        return store.described(observation_parts=()) if self.is_listed else store


def with_observations_found(options: ReadOptions) -> ReadOptions:
    """Return the options for arrays that hold `Observed.taken_from` under the key "observations"."""
    return replace(options, columns={**options.columns, "observations": ["observations"]})


def is_camera(shape: Sequence[int]) -> bool:
    """Tell by the shape of one step whether an array holds images. A depth map may have no channels."""
    return len(shape) > 2 or (len(shape) == 2 and min(shape) >= _SMALLEST_IMAGE)


def usually_named(keys: Collection[str]) -> list[str]:
    """Return the one key that has the likeliest name for an observation, such as `state`, if any has."""
    return [key for name in names_of("observations") for key in keys if plain_name(key) == name][:1]
