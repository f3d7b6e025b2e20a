"""What the formats with a header and a row for each step share: compression, and logs in several files."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dingen.data.flat.roles import PART_KEY
from dingen.data.flat.table import Table, store_from_table
from dingen.data.formats.base import Format, ReadOptions, first_bytes
from dingen.data.store import EpisodeStore, offsets_of
from dingen.envs.nested import is_nested
from dingen.errors import UserError
from dingen.utils.files import as_text, encoding_of
from dingen.utils.system.memory import check_fits, memory_limit

_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_SAMPLE_BYTES = 1 << 20
_PIECE_BYTES = 1 << 24
# The bytes, their text and the arrays are all held at one point.
_MEMORY_PER_BYTE = 3
# DOS ends a text file with it, and so does `copy a.csv+b.csv` on Windows.
_CTRL_Z = "\x1a"


class TableFormat(Format):
    """A format whose files are tables. A subclass writes `recognises` and `table`."""

    def table(self, path: Path, options: ReadOptions) -> Table:
        """Return the columns that play a role."""
        raise NotImplementedError

    def read(self, path: Path, options: ReadOptions) -> EpisodeStore:
        """Find the episodes in its table."""
        return store_from_table(self.table(path, options), options.horizon)


def joined_tables(tables: Sequence[Table], place: str) -> Table:
    """Return one table with the rows of all. Those with no rows add nothing."""
    first, *others = tables = [table for table in tables if table.rows] or tables[:1]
    if odd := [table for table in others if table.names != first.names]:
        raise UserError(
            f"{odd[0].place} has other columns than {first.place}, though they are parts of one log. Give "
            "them the same."
        )
    starts = offsets_of([table.rows for table in tables])

    def locate(row: int) -> str:
        index = int(np.searchsorted(starts, row, side="right")) - 1
        return tables[index].locate(row - starts[index])

    arrays = {role: _stacked([table.arrays[role] for table in tables]) for role in first.arrays}
    arrays["part"] = np.repeat(np.arange(len(tables)), np.diff(starts))
    warnings = dict.fromkeys(warning for table in tables for warning in table.warnings)
    return Table(place, arrays, first.names | {"part": [PART_KEY]}, locate, tuple(warnings))


def _stacked(pieces: Sequence[Any]) -> Any:
    if is_nested(pieces[0]):
        return {key: _stacked([piece[key] for piece in pieces]) for key in pieces[0]}
    return np.concatenate(pieces)


def _opened(path: Path) -> Any:
    start = first_bytes(path)
    return next((opener for mark, opener in _OPENERS.items() if start.startswith(mark)), open)(path, "rb")


def text_sample(path: Path) -> str | None:
    """Return a file's first lines, unpacked if it is compressed, or None if it is not text."""
    if not path.is_file():
        return None
    with _opened(path) as file:
        start = file.read(_SAMPLE_BYTES)
    # In a short file, even one control character passes for a sign of binary data.
    if not (start and (encoding := encoding_of(start) or encoding_of(start.removesuffix(_CTRL_Z.encode())))):
        return None
    text = io.TextIOWrapper(io.BytesIO(start), encoding, "ignore").read().removesuffix(_CTRL_Z)
    return text if len(start) < _SAMPLE_BYTES else text.rpartition("\n")[0] or text


def whole_text(path: Path) -> str:
    """Return a file's text, unpacked if it is compressed, unless that is too long for the memory."""
    check_fits(path, _MEMORY_PER_BYTE * path.stat().st_size)
    raw = bytearray()
    with _opened(path) as file:
        while piece := file.read(min(_PIECE_BYTES, memory_limit())):
            raw += piece
            check_fits(f"{path}, unpacked,", _MEMORY_PER_BYTE * len(raw))
    return as_text(raw, path).removesuffix(_CTRL_Z)
