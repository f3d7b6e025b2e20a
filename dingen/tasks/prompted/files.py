"""Reading the rows of a JSON Lines, JSON, CSV or Parquet file as they are, with text left as text."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from dingen.data.formats.base import first_bytes
from dingen.data.formats.tables.arrow import open_parquet
from dingen.errors import UserError
from dingen.utils.files import read_text

# Where a row is, as in "line 3", and its cells by column.
Row: TypeAlias = tuple[str, dict[str, Any]]

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_SEPARATORS = ",;\t|"
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\ufeff\x1a]|(?://|#|```).*)*")
_LINES_BEFORE_HEADER = 20
_LONGEST_CELL = 1 << 30


def read_rows(path: Path, header_names: Collection[str]) -> list[Row]:
    """Return every row. The format is told from the content.

    A table's header is its first line with one of `header_names`, which are in lower case.
    """
    if path.is_file() and first_bytes(path, 4) == b"PAR1":
        with open_parquet(path) as file:
            return [(f"row {number}", row) for number, row in enumerate(file.read().to_pylist(), start=1)]
    text = read_text(path)
    is_json = text.startswith(("{", "["), _skipped(text, 0))
    return list(_json_rows(text, path) if is_json else _table_rows(text, path, header_names))


def _skipped(text: str, place: int) -> int:
    """Return where the commas, comments and code fences from `place` end."""
    match = _BETWEEN_OBJECTS.match(text, place)
    assert match is not None
    return match.end()


def _json_rows(text: str, path: Path) -> Iterator[Row]:
    """Objects may be one to a line, spread over several, or in one list."""
    decoder, place, line, counted = json.JSONDecoder(strict=False), 0, 1, 0
    while (place := _skipped(text, place)) < len(text):
        line, counted = line + text.count("\n", counted, place), place
        try:
            value, place = decoder.raw_decode(text, place)
        except (json.JSONDecodeError, RecursionError) as error:
            cause = getattr(error, "msg", "It is nested too deeply").removesuffix(" at")
            raise UserError(f"{path}, line {line} is not JSON ({cause}). Correct or remove it.") from error
        for number, row in enumerate(value if isinstance(value, list) else [value], start=1):
            where = f"entry {number}" if isinstance(value, list) else f"line {line}"
            if not isinstance(row, dict):
                raise UserError(
                    f'{path}, {where} is no object. Write it as {{"prompt": ..., "answer": ...}}.'
                )
            yield where, row


def _table_rows(text: str, path: Path, header_names: Collection[str]) -> Iterator[Row]:
    lines = io.StringIO(text.rstrip("\x1a\n").removesuffix("\n```") + "\n").readlines()
    starts = [re.split(f"[{_SEPARATORS}]", line.lower()) for line in lines[:_LINES_BEFORE_HEADER]]
    names_of = [[cell.strip(' \n"\xa0') for cell in cells] for cells in starts]
    ranks = [(any(name in header_names for name in header), any(header)) for header in names_of]
    first = ranks.index(max(ranks))
    separator = max(_SEPARATORS, key=lines[first].count)
    csv.field_size_limit(_LONGEST_CELL)
    reader = csv.reader(lines[first:], delimiter=separator, skipinitialspace=True, strict=True)
    header: list[str] = []
    line = first + 1
    try:
        for cells in reader:
            names = [cell.strip(" \t\xa0\ufeff") for cell in cells]
            if not header:
                header = _checked_header(names, path)
            elif any(names) and names != header:
                if any(names[len(header) :]) or any(header[len(cells) :]):
                    raise UserError(
                        f"{path}, line {line} has {len(cells)} cells, but the header has {len(header)}. Put "
                        "quotes around a cell that holds the separator, or complete the line."
                    )
                yield f"line {line}", {name: cell for name, cell in zip(header, cells, strict=False) if name}
            line = first + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line} has a stray or unclosed quote. Within a quoted cell, write a quote twice."
        ) from error


def _checked_header(names: list[str], path: Path) -> list[str]:
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path} has two columns named '{twice[0]}'. Rename one.")
    return names
