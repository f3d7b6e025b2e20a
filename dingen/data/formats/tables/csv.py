"""CSV logs with a row for each step, however they were saved."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from dingen.data.flat.cells import CellReader
from dingen.data.flat.roles import FLAGS, LABELS, ColumnMap
from dingen.data.flat.table import Table, find_columns, recognised_count
from dingen.data.formats.base import ReadOptions, unpacked
from dingen.data.formats.tables.base import TableFormat, text_sample, whole_text
from dingen.errors import UserError
from dingen.registry import FORMAT_REGISTRY

SUFFIXES = (".csv", ".tsv", ".tab")
_USUAL_SEPARATORS = ",;\t|"
_LINES_BEFORE_HEADER = 100
_NUMBER = re.compile(r"\s*[-+\u2212]?[\d.,]*\d([eE][-+]?\d+)?\s*")
_CELLS_AT_ONCE = 200_000
# Each column of a chunk costs a call, so a wide table takes more cells at once.
_LEAST_ROWS_AT_ONCE = 64
_LONGEST_CELL = 2**31 - 1
_CHARACTERS_JUDGED = 200


@FORMAT_REGISTRY.register("csv")
class Csv(TableFormat):
    """A text table with a header and a row for each step, with any separator and in any common encoding."""

    rank = 50

    def recognises(self, path: Path) -> bool:
        """Tell whether it is text with a header of known names, or with a table's suffix or shape."""
        text = text_sample(path)
        if not text or text.lstrip().startswith(("{", "[", "<")):
            return False
        if unpacked(path).suffix.lower() in SUFFIXES:
            return True
        header = _find_header(text, {})
        rows = [cells for _, cells in islice(_rows(text, header, str(path), strict=False), 3)]
        is_numeric = any(_NUMBER.fullmatch(cell) for cells in rows for cell in cells)
        return len(header.names) > 2 and is_numeric and {len(cells) for cells in rows} == {len(header.names)}

    def table(self, path: Path, options: ReadOptions) -> Table:
        """Find the header, and convert the columns that are needed."""
        text, place = whole_text(path), str(path)
        header = _find_header(text, options.columns)
        _require_names(header, options.columns, place)
        found, warnings = find_columns(header.names, options.columns, place)
        pieces: dict[str, list[np.ndarray]] = {role: [] for role in found}
        rows, reader, lines = _rows(text, header, place), None, [np.zeros(0, dtype=int)]
        while chunk := list(islice(rows, max(_LEAST_ROWS_AT_ONCE, _CELLS_AT_ONCE // len(header.names)))):
            lines.append(np.array([line for line, _ in chunk]))
            cells = list(zip(*(row for _, row in chunk), strict=True))
            numeric = [
                cells[i] for role, indices in found.items() if role not in (*FLAGS, *LABELS) for i in indices
            ]
            reader = reader or CellReader(place, numeric, header.separator)
            for role, indices in found.items():
                read = [
                    reader.read(cells[i], role, header.names[i], lambda r: f"line {lines[-1][r]}")
                    for i in indices
                ]
                pieces[role].append(np.concatenate(read, axis=-1))
        names = {role: [header.names[index] for index in indices] for role, indices in found.items()}
        if reader is None:
            return Table(place, {}, names, str)
        uses_last_column = any(len(cells) - 1 in indices for indices in found.values())
        if uses_last_column and not text.endswith("\n") and _ends_short(cells[-1]):
            warnings.append(
                "The last line has no end and its last cell is short, so the file may be cut off."
            )
        arrays = {role: np.concatenate(blocks) for role, blocks in pieces.items()}
        line_of = np.concatenate(lines)
        return Table(place, arrays, names, lambda row: f"{place}, line {line_of[row]}", warnings)


def _require_names(header: "_Header", columns: ColumnMap, place: str) -> None:
    """pandas numbers the columns that have no name, and those numbers can be mapped."""
    numbers = sum(bool(_NUMBER.fullmatch(name)) for name in header.names)
    is_numbered = [name for name in header.names if name][:3] == ["0", "1", "2"]
    if 2 * numbers > len(header.names) and not (columns and is_numbered):
        raise UserError(
            f"{place} has no header: its first row holds numbers. Add a line above it that names the "
            "columns, such as obs_0,obs_1,action,reward,terminated."
        )


def _ends_short(last_column: Sequence[str]) -> bool:
    """Many editors leave off the last line end, so only a number that is oddly short gives a cut away."""
    *others, last = (len(cell) for cell in last_column)
    return len(others) > 10 and last < min(others) - 2


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    names: list[str]


def _lines(text: str) -> Iterator[str]:
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def _split(lines: Iterator[str], separator: str) -> Iterator[list[str]]:
    # A wide header that is tried with the wrong separator is one long cell.
    csv.field_size_limit(_LONGEST_CELL)
    return csv.reader(
        map(str.strip, lines) if separator == " " else lines, delimiter=separator, skipinitialspace=True
    )


def _find_header(text: str, columns: ColumnMap) -> _Header:
    """Take the line and separator that give the most known names above numbers, or else the most cells."""
    best, best_score = _Header(0, ",", []), (False, 0, False, 0)
    lines = list(islice(_lines(text), _LINES_BEFORE_HEADER))
    for number, line in enumerate(lines, start=1):
        if best_score[0] and number > best.line:
            break
        if (
            number > 1
            and _NUMBER.fullmatch(re.sub(r"[\s,;|eE+-]", "", line[:_CHARACTERS_JUDGED]))
            and best.names
        ):
            continue
        line = line.lstrip("#\ufeff")
        below = next((later for later in lines[number:] if re.search(r"\w", later)), "")
        others = sorted(set(re.findall(r"""[^\w"'.\[\]()\n+-]""", line)) - set(_USUAL_SEPARATORS))
        for separator in (*_USUAL_SEPARATORS, *others):
            if separator in line:
                names = [name.strip() for name in next(_split(iter([line]), separator))]
                count, is_usual = recognised_count(names, columns), separator in _USUAL_SEPARATORS
                is_above_numbers = any(map(_NUMBER.fullmatch, next(_split(iter([below]), separator), [])))
                score = count > 1 and is_above_numbers, count, is_usual, sum(map(bool, names))
                if score > best_score:
                    best, best_score = _Header(number, separator, names), score
    return best


def _rows(text: str, header: _Header, place: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Yield each step's line number and cells. Blank rows, comments and repeated headers are no steps."""
    reader = _split(islice(_lines(text), header.line, None), header.separator)
    width, needed = len(header.names), max((i + 1 for i, name in enumerate(header.names) if name), default=0)
    count = 0
    for cells in reader:
        line, joined = header.line + reader.line_num, "".join(cells)  # type: ignore[attr-defined]
        if not joined.strip(" \t\xa0-:=`\x1a\ufeff"):
            continue
        # A step may begin with # too, as a spreadsheet's error or a task's name does.
        if joined[0] == "#" and (cells[0] == "#" or sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) < 2):
            continue
        if cells[-1].strip() == header.names[-1] and [c.strip("#\ufeff ") for c in cells] == header.names:
            continue
        count += 1
        if len(cells) == width + 1 and cells[-1].strip() and cells[0] == str(count):
            cells = cells[1:]  # R numbers its rows in a column that has no header.
        if strict and (len(cells) < needed or any(cell.strip() for cell in cells[width:])):
            cause = (
                "It may be cut off" if len(cells) < needed else "A cell that holds the separator needs quotes"
            )
            raise UserError(
                f"{place}, line {line} has {len(cells)} cells, but the header has {needed}. {cause}. "
                "Correct or remove that line."
            )
        yield line, cells if len(cells) == width or not strict else (cells + [""] * width)[:width]
