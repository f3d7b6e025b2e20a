"""A file's arrays as columns of steps. They are checked by their shapes, and read only when sliced."""

import math
from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np

from dingen.data.store import first_bad_row, name_of_bad_value
from dingen.envs.camera_rows import CameraRows, frames_of
from dingen.envs.cameras import Layout, height_axis
from dingen.envs.nested import Parts, as_parts, leaves
from dingen.errors import UserError
from dingen.utils.system.memory import GrowingArray, check_fits, row_chunks

# With fewer values of float32 across a column's range, rounding hides much of what it says.
_FEWEST_LEVELS = 64
_FLOAT64_NOISE = 1e-13
_MOST_FRAMES_AT_ONCE = 4096
_PROBED_FRAMES, _GREATEST_CODE = 50, 15


class Column:
    """One or more arrays with the same number of rows, side by side. Slicing it gives float32."""

    def __init__(self, value: Any, name: str, place: object) -> None:
        self.name, self._place = name, place
        self.warnings: list[str] = []
        """What `read` has lost."""
        named = [
            (key, as_array(leaf, f"{name}/{key}".strip("/"), place)) for key, leaf in leaves(_by_key(value))
        ]
        self._arrays = [array for _, array in named]
        if not named or len(rows := {array.shape[0] for array in self._arrays}) > 1:
            found = ", ".join(f"{array.shape[0]} of {key}" for key, array in named)
            raise UserError(
                f"{place}: {name} has {found or 'nothing'} in it. Give each part a row for each step."
            )
        self.parts: Parts = as_parts((key, array.shape[1:]) for key, array in named if key)
        width = sum(math.prod(array.shape[1:]) for array in self._arrays)
        row_shape = self._arrays[0].shape[1:]
        self.shape: tuple[int, ...] = (rows.pop(), *(row_shape if row_shape and not self.parts else (width,)))
        self.is_whole_number = width == 1 and self._arrays[0].dtype.kind in "biu"
        if self.shape[0] and not width:
            raise UserError(f"{place}: {name} has the shape {self.shape}. Give each row a number or more.")
        check_fits(f"One row of {name} in {place}", 4 * width)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(self.exact(rows), dtype=np.float32)

    def exact(self, rows: slice) -> np.ndarray:
        """Return these rows with the precision that the file has."""
        pieces = [np.asarray(array[rows]) for array in self._arrays]
        if len(pieces) > 1:
            return np.concatenate([p.reshape(len(p), math.prod(p.shape[1:])) for p in pieces], axis=1)
        return pieces[0].reshape(len(pieces[0]), *self.shape[1:])

    def finite(self, rows: slice) -> np.ndarray:
        """Return these rows, or raise UserError at their first NaN or infinity."""
        values = self[rows]
        if (bad := first_bad_row(values)) is not None:
            raise UserError(
                f"{self._place}, row {(rows.start or 0) + bad} (counted from 0): "
                f"{name_of_bad_value(self.exact(rows)[bad])} in {self.name}. "
                "Repair or remove that episode."
            )
        return values

    def read(self) -> np.ndarray:
        """Return every row, on the disk if there are too many for memory."""
        array = GrowingArray(self.shape[1:], len(self))
        for rows in row_chunks(self.shape):
            array.append(self.finite(rows))
        values = array.finish()
        if len(values) and any(
            array.dtype.itemsize >= 4 and array.dtype != np.float32 for array in self._arrays
        ):
            self.warnings = self._lost_detail(values)
        return values

    def holds_images(self) -> list[bool]:
        """Tell of each array whether it does."""
        return list(map(_holds_images, self._arrays))

    def observations(self) -> Any:
        """Return what `read` does, or `CameraRows` if some of the arrays are images of uint8."""
        if isinstance(self._arrays[0], CameraRows):
            return self._arrays[0]
        if not any(is_image := self.holds_images()):
            return self.read()
        named = dict(zip([name for name, _ in self.parts] or [""], self._arrays, strict=True))
        images = dict(compress(named.items(), is_image))
        vectors = np.zeros((len(self), 0), np.float32)
        if others := tuple(array for key, array in named.items() if key not in images):
            column = Column(others, self.name, self._place)
            vectors, self.warnings = column.read(), column.warnings
        frames = {key: _frames(array) for key, array in images.items()}
        return CameraRows(Layout(self.parts or (("", self.shape[1:]),), tuple(images)), vectors, frames)

    def _lost_detail(self, values: np.ndarray) -> list[str]:
        size = np.abs(values[0])
        is_narrow = values.max(0) - values.min(0) < _FEWEST_LEVELS * np.spacing(size)
        if not (is_narrow := is_narrow & (size > 0)).any():
            return []
        first, value_range, error = self.exact(slice(1)).astype(np.float64)[:, is_narrow], 0.0, 0.0
        for rows in row_chunks(self.shape):
            exact = self.exact(rows)[:, is_narrow]
            value_range = np.maximum(value_range, np.abs(exact - first).max(0))
            error = np.maximum(error, np.abs(exact - values[rows][:, is_narrow].astype(np.float64)).max(0))
        is_lost = (value_range > _FLOAT64_NOISE * size[is_narrow]) & (error > 0)
        return [
            f"Column {np.flatnonzero(is_narrow)[index]} of {self.name} varies by "
            f"{np.ravel(value_range)[index]:.3g} around {first[0, index]:.9g}, and float32 loses most "
            "of that. Subtract that offset from it, in the data and when acting."
            for index in np.flatnonzero(is_lost)[:1]
        ]

    def require_scalars(self) -> "Column":
        """Return the column if it is (N,) or (N, 1)."""
        if math.prod(self.shape[1:]) != 1:
            raise UserError(
                f"{self._place}: {self.name} has the shape {self.shape}. Give it one value a step."
            )
        return self

    def flags(self) -> np.ndarray:
        """Return it as [N] booleans. Any value but 0 and 1 is refused."""
        check_fits(f"{self.require_scalars().name} in {self._place}", len(self))
        flags = np.empty(len(self), dtype=bool)
        for rows in row_chunks(self.shape):
            values = self.finite(rows).reshape(-1)
            if len(odd := np.flatnonzero((values != 0) & (values != 1))):
                raise UserError(
                    f"{self._place}, row {rows.start + odd[0]} (counted from 0): {self.name} is "
                    f"{values[odd[0]]:g}. Make it true or false, or 1 or 0."
                )
            flags[rows] = values
        return flags


def as_array(value: Any, name: str, place: object) -> Any:
    """Return something with `shape`, `dtype` and slices, which holds numbers and has a first axis."""
    try:
        array = value if hasattr(value, "dtype") else np.asarray(value)
    except ValueError:
        raise UserError(f"{place}: the rows of {name} differ in length. Give each the same shape.") from None
    if array.dtype.kind not in "biuf":
        kind = "text" if array.dtype.kind in "SU" else "something else"
        raise UserError(f"{place}: {name} is not an array of numbers, but of {kind}. Store numbers there.")
    if not array.shape:
        raise UserError(f"{place}: {name} is a single value. Give it a row for each step.")
    return array


def _holds_images(array: Any) -> bool:
    """A grid of small codes has the type and the shape of an image, but not its range."""
    if array.dtype != np.uint8 or height_axis(array.shape[1:]) is None:
        return False
    rows = range(0, array.shape[0], max(array.shape[0] // _PROBED_FRAMES, 1))
    return any(np.max(array[row]) > _GREATEST_CODE for row in rows)


def _frames(array: Any) -> np.ndarray:
    chunk_rows = (getattr(array, "chunks", None) or (1,))[0]
    return frames_of(array, array.shape[1:], "", min(chunk_rows, _MOST_FRAMES_AT_ONCE))


def _by_key(value: Any) -> Any:
    """Turn a list with a dict for each step into a dict of lists."""
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        return {key: _by_key([row.get(key) for row in value]) for key in value[0]}
    return value


def side_by_side(columns: list[Any], name: str, place: object) -> Any:
    """Return a table's columns as one array, with the precision that they have. One alone stays as it is."""
    return columns[0] if len(columns) == 1 else Column(tuple(columns), name, place).exact(slice(None))


def joined(arrays: Mapping[Any, Any], keys: list[Any], place: object) -> Column:
    """Return the column that these keys make together."""
    value = arrays[keys[0]] if len(keys) == 1 else tuple(_by_key(arrays[key]) for key in keys)
    column = Column(value, "+".join(map(str, keys)), place)
    if len(keys) > 1:
        # An image needs a name to be kept under.
        names = (
            "/".join([str(keys[int(path[0])]), *path[1:]]) for path in (n.split("/") for n, _ in column.parts)
        )
        shapes = (shape for _, shape in column.parts)
        column.parts = tuple(zip(names, shapes, strict=True)) if any(column.holds_images()) else ()
    return column
