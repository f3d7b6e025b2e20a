"""Images as a run holds them, and the base class of the datasets that supply them."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import Field

from dingen.errors import UserError
from dingen.tasks.dataset import TaskData
from dingen.utils.cache import digest_of
from dingen.utils.seeds import derive_seed

_MOST_HELD_OUT = 10_000


@dataclass(frozen=True)
class Images:
    """N images of one size, each with a text. Make it with `Images.of`."""

    pixels: np.ndarray
    """Bytes [M, C, H, W], which several subsets may share."""
    pixels_digest: str
    rows: np.ndarray
    """[N], each one's place in `pixels`. An image with several captions comes several times."""
    texts: tuple[str, ...]
    """The classes' names or the distinct captions. An image with neither has the empty text."""
    text_ids: np.ndarray
    has_classes: bool
    held_out: np.ndarray
    """[N], true on those that the source keeps for testing."""

    @classmethod
    def of(
        cls,
        pixels: np.ndarray,
        texts: Sequence[str],
        *,
        classes: Sequence[str] = (),
        held_out: Sequence[bool] | np.ndarray | None = None,
        rows: Sequence[int] | None = None,
        digest: str | None = None,
    ) -> Self:
        """Take uint8 `pixels` [N, C, H, W] with 1 or 3 channels, and a caption or one of `classes` for each.

        `digest` saves reading all the pixels, if the caller has a checksum of them.
        """
        places = np.arange(len(pixels)) if rows is None else np.asarray(rows)
        if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[1] not in (1, 3) or not len(pixels):
            raise UserError(
                f"The images are {pixels.dtype} of shape {pixels.shape}. Give uint8 of shape [N, 1 or 3, H, "
                "W]."
            )
        ids = {text: index for index, text in enumerate(dict.fromkeys(classes or texts))}
        if len(texts) != len(places) or not ids.keys() >= set(texts):
            raise UserError(f"There are {len(places)} images. Give each a caption, or one of the classes.")
        is_held_out = np.zeros(len(places), bool) if held_out is None else np.asarray(held_out, bool)
        text_ids = np.array([ids[text] for text in texts])
        return cls(
            pixels, digest or digest_of(pixels), places, tuple(ids), text_ids, bool(classes), is_held_out
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: np.ndarray | slice) -> np.ndarray:
        return np.asarray(self.pixels[self.rows[chosen]])

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes, if it has any."""
        return self.texts if self.has_classes else ()

    @cached_property
    def digest(self) -> str:
        """Changes with any pixel or text."""
        return digest_of(self.pixels_digest, self.rows, self.texts, self.text_ids, self.held_out)

    def select(self, chosen: np.ndarray) -> Self:
        """Return those that a mask or a list of places names."""
        return replace(
            self, rows=self.rows[chosen], text_ids=self.text_ids[chosen], held_out=self.held_out[chosen]
        )

    def at_most(self, count: int | None) -> Self:
        """Return that many, drawn in the same way on every call."""
        if count is None or count >= len(self):
            return self
        return self.select(np.sort(np.random.default_rng(0).permutation(len(self))[:count]))

    def set_aside(self, purpose: str) -> tuple[Self, Self]:
        """Return the rest and a tenth, up to 10,000. Their pixels decide, so copies stay together."""
        marks = np.array([derive_seed(zlib.crc32(self.pixels[row].tobytes()), purpose) for row in self.rows])
        distinct = np.unique(marks)
        if len(distinct) < 2:
            raise UserError(
                f"There is one distinct image, so setting some aside for {purpose} leaves none. Add images."
            )
        aside = marks < distinct[min(math.ceil(len(distinct) / 10), _MOST_HELD_OUT)]
        return self.select(~aside), self.select(aside)


class ImageDataset(TaskData):
    """Supplies images in place of episodes. A subclass writes `images`."""

    class Config(TaskData.Config):
        """Settings of every image dataset."""

        caption: str = Field("{}", pattern=r"\{\}")
        """Turns a class's name into its prompt, as "a photo of a {}" does."""
        limit: int | None = Field(None, ge=1)
        """Train on only this many of the images."""

    config: Config

    def images(self) -> Images:
        """Return all the images. If none is marked as held out, a tenth will be."""
        raise self.not_written("images")

    def split(self) -> tuple[Images, Images]:
        """Return the images to train on, and the held-out ones."""
        images = self.images()
        if images.has_classes:
            images = replace(
                images, texts=tuple(self.config.caption.replace("{}", name) for name in images.texts)
            )
        if images.held_out.any() and not images.held_out.all():
            train, test = images.select(~images.held_out), images.select(images.held_out)
        else:
            train, test = images.set_aside("testing")
        return train.at_most(self.config.limit), test

    def fingerprint(self) -> str:
        """Return text that changes when the images do."""
        return self.images().digest
