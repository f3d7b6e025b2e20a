"""Which parts of an observation are images, where they lie once it is flat, and how they are shrunk."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple
from PIL import Image

from dingen.envs.nested import Parts, is_nested, leaves, unpacked
from dingen.errors import UserError

USUAL_IMAGE_SIZE = 128
# An axis of channels or of stacked frames is shorter than this, and a side of an image is not.
SMALLEST_SIDE = 16


def height_axis(shape: Sequence[int]) -> int | None:
    """Return the axis of an image's height, which its width follows, or None if it is no image's shape."""
    long_axes = [axis for axis, length in enumerate(shape) if length >= SMALLEST_SIDE]
    return long_axes[0] if len(long_axes) == 2 and long_axes[1] == long_axes[0] + 1 else None


def as_planes(shape: Sequence[int]) -> tuple[int, int, int, int]:
    """Return an image's shape as (stacked planes, height, width, channels), wherever it has its channels."""
    axis = height_axis(shape)
    assert axis is not None
    return math.prod(shape[:axis]), shape[axis], shape[axis + 1], math.prod(shape[axis + 2 :])


def shrunk_shape(shape: Sequence[int], size: int | None) -> tuple[int, ...]:
    """Return the shape with its longer side cut down to `size`, as far as its proportions can be kept."""
    if (axis := height_axis(shape)) is None or size is None:
        return tuple(shape)
    sides = shape[axis : axis + 2]
    scale = min(max(size / max(sides), SMALLEST_SIDE / min(sides)), 1)
    return (*shape[:axis], *(round(side * scale) for side in sides), *shape[axis + 2 :])


def resized(image: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return one uint8 image in another size. Files, envs and `policy.act` share it, so that they agree."""
    if image.shape == tuple(shape):
        return image
    _, height, width, channels = as_planes(shape)

    def scaled(picture: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(picture).resize((width, height), Image.Resampling.BOX))

    planes = [
        scaled(plane) if channels == 3 else np.stack([scaled(plane[..., c]) for c in range(channels)], -1)
        for plane in image.reshape(as_planes(image.shape))
    ]
    return np.stack(planes).reshape(shape)


def as_pixels(values: Any, what: str) -> np.ndarray:
    """Return images as uint8, or raise UserError if that would change them."""
    if (values := np.asarray(values)).dtype == np.uint8:
        return values
    with np.errstate(invalid="ignore"):
        pixels = values.astype(np.uint8)
    if (is_changed := pixels != values).any():
        raise UserError(
            f"{what} holds the value {values[is_changed][0]:g}, but pixels are whole numbers from 0 to 255. "
            "If they run from 0 to 1, multiply them by 255 and round."
        )
    return pixels


@dataclass(frozen=True)
class Layout:
    """The parts of an observation, in their flat order. A plain array is one part, whose name is empty."""

    parts: Parts
    cameras: tuple[str, ...]

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each part's shape."""
        return dict(self.parts)

    @cached_property
    def columns(self) -> dict[str, slice]:
        """Where each part lies in the flat observation."""
        start = 0
        return {name: slice(start, start := start + math.prod(shape)) for name, shape in self.parts}

    @property
    def named_parts(self) -> Parts:
        """The parts as a `Spec` lists them, which for a plain array is none."""
        return () if "" in self.shapes else self.parts

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a whole observation."""
        return self.shapes.get("") or (sum(math.prod(shape) for _, shape in self.parts),)

    @property
    def vector_parts(self) -> Parts:
        """The parts that are no images."""
        return tuple((name, shape) for name, shape in self.parts if name not in self.cameras)

    @cached_property
    def vector_columns(self) -> np.ndarray:
        """The columns of those parts."""
        spans = (np.r_[self.columns[name]] for name, _ in self.vector_parts)
        return np.concatenate([np.zeros(0, np.int64), *spans])

    @property
    def image_size(self) -> int:
        """The longest side of any image."""
        return max(max(self.shapes[name]) for name in self.cameras)

    def shrunk(self, size: int | None) -> Self:
        """Return the layout in which no image has a side longer than `size`."""
        parts = ((n, shrunk_shape(shape, size) if n in self.cameras else shape) for n, shape in self.parts)
        return type(self)(tuple(parts), self.cameras)

    def with_images_fitted(self, observation: Any, name: str = "") -> Any:
        """Return one observation with each larger image of the same proportions shrunk to this layout's."""
        if is_nested(observation):
            prefix = f"{name}/" if name else ""
            if isinstance(observation, Mapping):
                return {k: self.with_images_fitted(part, f"{prefix}{k}") for k, part in observation.items()}
            return tuple(self.with_images_fitted(part, f"{prefix}{n}") for n, part in enumerate(observation))
        if name not in self.cameras:
            return observation
        image, shape = as_pixels(observation, f"The observation's {name or 'image'}"), self.shapes[name]
        return resized(image, shape) if shrunk_shape(image.shape, max(shape)) == shape else image


def cameras_of(space: Space) -> tuple[str, ...]:
    """Name the parts of an env's observations that are images."""
    return tuple(name for name, leaf in leaves(unpacked(space)) if _is_camera(leaf))


def shrunk_space(space: Space, size: int | None) -> Space:
    """Return the space in which no image has a side longer than `size`."""
    if isinstance(space, Dict):
        return Dict([(key, shrunk_space(inner, size)) for key, inner in space.items()])
    if isinstance(space, Tuple):
        return Tuple(shrunk_space(inner, size) for inner in space)
    return Box(0, 255, shrunk_shape(space.shape or (), size), np.uint8) if _is_camera(space) else space


def _is_camera(space: Space) -> bool:
    """A grid of small codes has the type and the shape of an image, but not its range."""
    is_bytes = isinstance(space, Box) and space.dtype == np.uint8 and bool((space.high == 255).all())
    return is_bytes and height_axis(space.shape or ()) is not None
