"""Parquet logs with a row for each step."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from dingen.data.flat.cells import CellReader
from dingen.data.flat.columns import Column
from dingen.data.flat.roles import FLAGS, LABELS
from dingen.data.flat.table import find_columns, store_from_table
from dingen.data.formats.arrow import open_parquet, to_numpy
from dingen.data.formats.base import Format, ReadOptions, first_bytes
from dingen.data.store import EpisodeStore, Provenance
from dingen.errors import UserError
from dingen.registry import FORMAT_REGISTRY


@FORMAT_REGISTRY.register("parquet")
class Parquet(Format):
    """A Parquet table with a row for each step. A column may hold a number, a list or a struct."""

    rank = 40

    def recognises(self, path: Path) -> bool:
        """Look at its first bytes."""
        return first_bytes(path, 4) == b"PAR1"

    def read(self, path: Path, options: ReadOptions) -> EpisodeStore:
        """Read the columns that are needed."""
        with open_parquet(path) as file:
            header = file.schema_arrow.names
            found, warnings = find_columns(header, options.columns, str(path))
            if not file.metadata.num_rows:
                raise UserError(
                    f"{path} holds no steps: it has columns and no rows. Use a file with an episode."
                )
            table = file.read([header[index] for own in found.values() for index in own])
        arrays = {
            role: _side_by_side([_column(table, header[index], role, path) for index in own], role, path)
            for role, own in found.items()
        }
        provenance = Provenance(str(path), warnings=tuple(warnings))
        return store_from_table(arrays, found, header, provenance, options.horizon, _locate)


def _locate(row: int) -> str:
    return f"row {row} (counted from 0)"


def _column(table: Any, name: str, role: str, path: Path) -> Any:
    values = to_numpy(table[name], name, path)
    if isinstance(values, dict):
        if role in (*FLAGS, *LABELS, "rewards"):
            raise UserError(f"{path}: {name} is a struct. Give it one value a step.")
        return values
    if values.dtype.kind == "O":
        cells = ["" if cell is None else str(cell) for cell in values]
        return CellReader(str(path), [cells], ",").read(cells, role, name, _locate)
    if role in FLAGS:
        return Column(np.nan_to_num(values), name, path).flags()
    return values.view(np.int64) if values.dtype.kind in "mM" and role in LABELS else values


def _side_by_side(columns: list[Any], role: str, path: Path) -> Any:
    if len(columns) == 1:
        return columns[0]
    flat = [Column(column, role, path)[:] for column in columns]
    return np.concatenate([rows.reshape(len(rows), math.prod(rows.shape[1:])) for rows in flat], axis=1)
