"""A column of observations whose images stay uint8, and are never copied to select some of the rows."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from dingen.envs.cameras import Layout, as_pixels, resized
from dingen.utils.cache import digest_of
from dingen.utils.system.memory import GrowingArray, row_chunks, rows_at_once

# More frames than this are kept in a mapped file, whose pages the system can drop.
_MOST_BYTES_IN_MEMORY = 1 << 25


class CameraRows(NDArrayOperatorsMixin):
    """N observations that read as a float32 array [N, *layout.shape], which is built only where it is used.

    Row i is made of `vectors[i]`, and of each camera's `frames[name][numbers[i]]`. A slice is another view.
    """

    dtype = np.dtype(np.float32)

    def __init__(
        self,
        layout: Layout,
        vectors: np.ndarray,
        frames: Mapping[str, np.ndarray],
        numbers: np.ndarray | None = None,
    ) -> None:
        self.layout, self.vectors, self.frames = layout, vectors, frames
        self.numbers = np.arange(len(vectors)) if numbers is None else numbers
        self.shape = (len(vectors), *layout.shape)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    @classmethod
    def of(cls, rows: Any, layout: Layout, what: str) -> "CameraRows":
        """Take the images out of flat rows of numbers."""
        builder = GrowingCameraRows(layout, what)
        builder.append(rows)
        return builder.finish()

    def __len__(self) -> int:
        return len(self.vectors)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return f"CameraRows(rows={len(self)}, parts={self.layout.shapes})"

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.take_rows(index)
        first, *others = index if isinstance(index, tuple) else (index,)
        if first is None or first is Ellipsis or any(np.ndim(other) for other in others):
            return np.asarray(self)[index]
        rows = np.asarray(first) if isinstance(first, int | np.integer) else np.arange(len(self))[first]
        built = np.asarray(self.take_rows(rows.ravel())).reshape(*rows.shape, *self.shape[1:])
        return built[(*[slice(None)] * rows.ndim, *others)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        flat = np.empty((len(self), math.prod(self.shape[1:])), dtype or self.dtype)
        flat[:, self.layout.vector_columns] = self.vectors
        for name in self.layout.cameras:
            columns = self.layout.columns[name]
            flat[:, columns] = self.images(name).reshape(len(self), columns.stop - columns.start)
        return flat.reshape(self.shape)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(output, CameraRows) for output in options.get("out", ())):
            return NotImplemented
        arrays = (np.asarray(each) if isinstance(each, CameraRows) else each for each in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        array = np.asarray(self)
        # A change to this copy would be lost in silence.
        array.flags.writeable = False
        return getattr(array, name)

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process gets only the frames that these rows show.
        return type(self), (self.layout, self.vectors, {name: self.images(name) for name in self.frames})

    def images(self, camera: str) -> np.ndarray:
        """Return one camera's images, as uint8 [N, *its shape]."""
        return self.frames[camera][self.numbers]

    def take_rows(self, rows: np.ndarray | slice) -> Self:
        """Return a view of these rows."""
        return type(self)(self.layout, self.vectors[rows], self.frames, self.numbers[rows])

    def fitted_to(self, layout: Layout, cameras: Sequence[str]) -> Self:
        """Return the rows in another layout, whose cameras are these of its own, resized if need be."""
        frames = {
            name: frames_of(self.frames[source], layout.shapes[name], name)
            for name, source in zip(layout.cameras, cameras, strict=True)
        }
        return type(self)(layout, self.vectors, frames, self.numbers)

    def checksum(self) -> str:
        """Return text that changes with any value."""
        digest = hashlib.sha256(digest_of(self.vectors, self.shape).encode())
        for name in self.layout.cameras:
            for rows in row_chunks(self.shape):
                digest.update(np.ascontiguousarray(self.take_rows(rows).images(name)).data)
        return digest.hexdigest()


class GrowingCameraRows:
    """What `GrowingArray` is to plain rows. Views of the same frames are joined with no copy of them."""

    def __init__(self, layout: Layout, what: str = "An observation") -> None:
        self._layout, self._what = layout, what
        self._vectors = GrowingArray((len(layout.vector_columns),))
        self._views: list[CameraRows] = []
        self._frames: dict[str, GrowingArray] = {}

    def append(self, rows: Any) -> None:
        """Add `CameraRows`, or flat rows of numbers."""
        if not isinstance(rows, CameraRows) or rows.layout != self._layout:
            for chunk in row_chunks(rows.shape):
                self._append_flat(np.asarray(rows[chunk]))
            return
        self._vectors.append(rows.vectors)
        self._views.append(rows)
        if self._frames or rows.frames is not self._views[0].frames:
            self._copy_views()

    def finish(self) -> CameraRows:
        """Return all rows."""
        if self._views:
            numbers = np.concatenate([view.numbers for view in self._views])
            return CameraRows(self._layout, self._vectors.finish(), self._views[0].frames, numbers)
        self._copy_views()
        frames = {name: growing.finish() for name, growing in self._frames.items()}
        return CameraRows(self._layout, self._vectors.finish(), frames)

    def _append_flat(self, rows: np.ndarray) -> None:
        self._copy_views()
        layout, flat = self._layout, rows.reshape(len(rows), -1)
        self._vectors.append(flat[:, layout.vector_columns])
        for name, growing in self._frames.items():
            growing.append(as_pixels(flat[:, layout.columns[name]], f"{self._what}: {name or 'an image'}"))

    def _copy_views(self) -> None:
        layout = self._layout
        self._frames = self._frames or {name: _growing_frames(layout.shapes[name]) for name in layout.cameras}
        for view in self._views:
            for rows in row_chunks(view.shape):
                for name, growing in self._frames.items():
                    growing.append(view.take_rows(rows).images(name))
        self._views = []


def frames_of(images: Any, shape: tuple[int, ...], what: str, least_rows: int = 1) -> np.ndarray:
    """Return anything that slices into images as uint8 [N, *shape]. What is that already is not copied.

    A compressed array should give the rows of one chunk as `least_rows`, so that none is unpacked twice.
    """
    if isinstance(images, np.ndarray) and images.dtype == np.uint8 and images.shape[1:] == shape:
        return images
    frames, step = _growing_frames(shape), least_rows * math.ceil(rows_at_once(images.shape) / least_rows)
    for start in range(0, images.shape[0], step):
        pixels = as_pixels(images[start : start + step], what)
        frames.append(pixels if pixels.shape[1:] == shape else np.stack([resized(p, shape) for p in pixels]))
    return frames.finish()


def columns_of(observations: Any, columns: Any) -> np.ndarray:
    """Return some columns [N, C] of the flattened observations, without building any image."""
    if isinstance(observations, CameraRows):
        known = observations.layout.vector_columns
        if np.isin(columns, known).all():
            return observations.vectors[:, np.searchsorted(known, columns)]
        chunks = row_chunks(observations.shape)
        return np.concatenate([columns_of(np.asarray(observations[rows]), columns) for rows in chunks])
    return observations.reshape(len(observations), -1)[:, columns]


def as_plain_rows(rows: CameraRows) -> np.ndarray:
    """Return the float32 array itself, on the disk if it is too large for memory."""
    plain = GrowingArray(rows.shape[1:], len(rows))
    plain.append(rows)
    return plain.finish()


def _growing_frames(shape: tuple[int, ...]) -> GrowingArray:
    return GrowingArray(shape, dtype=np.uint8, most_in_memory=_MOST_BYTES_IN_MEMORY)
