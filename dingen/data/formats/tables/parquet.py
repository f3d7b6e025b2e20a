"""Parquet logs with a row for each step."""

from pathlib import Path
from typing import Any

import numpy as np

from dingen.data.flat.cells import CellReader
from dingen.data.flat.columns import Column, side_by_side
from dingen.data.flat.roles import FLAGS, LABELS
from dingen.data.flat.table import Table, find_columns
from dingen.data.formats.base import ReadOptions, first_bytes
from dingen.data.formats.tables.arrow import open_parquet, to_numpy
from dingen.data.formats.tables.base import TableFormat
from dingen.errors import UserError
from dingen.registry import FORMAT_REGISTRY


@FORMAT_REGISTRY.register("parquet")
class Parquet(TableFormat):
    """A Parquet table with a row for each step. A column may hold a number, a list or a struct."""

    rank = 40

    def recognises(self, path: Path) -> bool:
        """Look at its first bytes."""
        return first_bytes(path, 4) == b"PAR1"

    def table(self, path: Path, options: ReadOptions) -> Table:
        """Read the columns that are needed."""
        with open_parquet(path) as file:
            header = file.schema_arrow.names
            found, warnings = find_columns(header, options.columns, str(path))
            names = {role: [header[index] for index in indices] for role, indices in found.items()}
            if not file.metadata.num_rows:
                return Table(str(path), {}, names, str)
            table = file.read([header[index] for indices in found.values() for index in indices])
        arrays = {
            role: side_by_side([_column(table, name, role, path) for name in fields], role, path)
            for role, fields in names.items()
        }
        return Table(str(path), arrays, names, lambda row: f"{path}, {_locate(row)}", warnings)


def _locate(row: int) -> str:
    return f"row {row} (counted from 0)"


def _column(table: Any, name: str, role: str, path: Path) -> Any:
    # A decimal would pass through a float, which merges long labels.
    is_decimal = role in LABELS and str(table[name].type).startswith("decimal")
    values = to_numpy(table[name].cast("string") if is_decimal else table[name], name, path)
    if isinstance(values, dict) and role == "time":
        values = np.array(table[name].to_pylist())
    if isinstance(values, dict):
        if role in (*FLAGS, *LABELS, "rewards"):
            raise UserError(f"{path}: {name} is a struct. Give it one value a step.")
        return values
    if values.dtype.kind == "O":
        cells = ["" if cell is None else str(cell) for cell in values]
        return CellReader(str(path), [cells], ",").read(cells, role, name, _locate)
    if role in FLAGS:
        return Column(np.nan_to_num(values), name, path).flags()
    return (
        values.view(np.int64) if values.dtype.kind in "mM" and role in ("episode", "task", "env") else values
    )
