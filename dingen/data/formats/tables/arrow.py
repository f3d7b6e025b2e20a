"""From Arrow's columns to NumPy's arrays. pyarrow is an extra."""

from pathlib import Path
from typing import Any

import numpy as np

from dingen.errors import UserError
from dingen.utils.extras import import_extra
from dingen.utils.system.memory import check_fits


def open_parquet(path: Path) -> Any:
    """Open a Parquet file, once its footer shows that it fits in memory."""
    file = import_extra("pyarrow.parquet", "parquet", f"Reading {path}").ParquetFile(path)
    groups = [file.metadata.row_group(index) for index in range(file.metadata.num_row_groups)]
    values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
    check_fits(path, max(8 * values, sum(group.total_byte_size for group in groups)))
    return file


def to_numpy(column: Any, name: str, place: object) -> Any:
    """Return a column as an array with its lists as further axes, or a struct as a dict. Null becomes NaN."""
    from pyarrow import ChunkedArray, compute, float64, types

    column = column.combine_chunks() if isinstance(column, ChunkedArray) else column
    column.validate(full=True)
    kind = column.type
    if types.is_dictionary(kind):
        return to_numpy(column.dictionary_decode(), name, place)
    if types.is_struct(kind):
        members = zip(kind, column.flatten(), strict=True)
        return {field.name: to_numpy(member, f"{name}/{field.name}", place) for field, member in members}
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        sizes = compute.list_value_length(column).drop_null().unique().to_pylist()
        values = to_numpy(column.flatten(), name, place)
        if len(sizes) > 1 or isinstance(values, dict) or values.dtype.kind not in "biuf":
            raise UserError(
                f"{place}: the rows of {name} are not lists of numbers of one length. Make them so."
            )
        values = values.reshape(len(column) - column.null_count, *(sizes or [1]), *values.shape[1:])
        if not column.null_count:
            return values
        filled = np.full((len(column), *values.shape[1:]), np.nan)
        filled[column.is_valid().to_numpy(zero_copy_only=False)] = values
        return filled
    if types.is_decimal(kind) or types.is_null(kind) or (types.is_boolean(kind) and column.null_count):
        column = column.cast(float64())
    return column.to_numpy(zero_copy_only=False)
