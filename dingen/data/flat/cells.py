"""Cells of text as numbers, flags and labels, in the forms that people and spreadsheets write."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import cached_property

import numpy as np

from dingen.data.flat.roles import FLAGS, LABELS
from dingen.errors import UserError

# Spreadsheets write a flag in their user's language.
_WORD_PAIRS = "true/false t/f yes/no y/n on/off wahr/falsch vrai/faux verdadero/falso vero/falso waar/onwaar"
_FLAG_WORDS = {
    word: value
    for pair in _WORD_PAIRS.split()
    for word, value in zip(pair.split("/"), (1.0, 0.0), strict=True)
}
_BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
_MOST_DIGITS = 100
_OTHER_MARK = {".": ",", ",": "."}
# With the mark as a thousands separator; a number such as 1,234 also fits the other reading.
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{other}\d+)?")
    for mark, other in _OTHER_MARK.items()
}
_DECIMAL = {mark: re.compile(rf"[-+]?\d*\{mark}\d+([eE][-+]?\d+)?") for mark in _OTHER_MARK}
_WHOLE = re.compile(r"\+?(-?)0*(\d+)(?:[.,]0{0,2}|\.0+)?")
_LIST = re.compile(r"(?:\w+\()?[\[({](.*)[\])}](?:, *dtype=[\w.]+)?\)?", re.DOTALL)
_WRAPPED = re.compile(r"(?:np\.\w+|tensor)\(([^()\[\]]*)\)")


class CellReader:
    """Reads the columns of one table. `sample` is part of its numeric columns, and shows its decimal mark."""

    def __init__(self, place: str, sample: Iterable[Sequence[str]], separator: str) -> None:
        self._place, self._sample, self._separator = place, sample, separator

    def read(self, cells: Sequence[str], role: str, name: str, locate: Callable[[int], str]) -> np.ndarray:
        """Return [N] flags, labels as text, or numbers [N, K], with NaN for an empty cell."""
        if role in LABELS:
            return np.array([cell.strip() for cell in cells])
        if role not in FLAGS and (plain := self._plain_numbers(cells)) is not None:
            return plain[:, None]
        parse = self._flag if role in FLAGS else self._numbers
        known: dict[str, list[float]] = {}
        for row, cell in enumerate(cells):
            if cell not in known:
                try:
                    known[cell] = parse(_tidied(cell))
                except ValueError as error:
                    raise UserError(
                        f"{self._place}, {locate(row)}: {name} is '{cell[:60]}', {error}"
                    ) from None
        if role in FLAGS:
            return np.array([known[cell][0] for cell in cells], dtype=bool)
        width = next((len(values) for values in known.values() if values), 1)
        if odd := [row for row, cell in enumerate(cells) if len(known[cell]) not in (0, width)]:
            raise UserError(
                f"{self._place}, {locate(odd[0])}: {name} has {len(known[cells[odd[0]]])} numbers, but "
                f"earlier rows have {width}. Give each row the same."
            )
        return np.array([known[cell] or [np.nan] * width for cell in cells], dtype=np.float64)

    def _plain_numbers(self, cells: Sequence[str]) -> np.ndarray | None:
        """Convert a whole column at once, if it has one kind of mark that can only be the decimal one."""
        text = "\n".join(cells)
        if "_" in text or self._marks == {".", ","} or _OTHER_MARK[self._decimal_mark] in text:
            return None
        with suppress(ValueError):
            return np.array([cell.replace(",", ".") for cell in cells] if "," in text else cells, np.float64)
        return None

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that the sample shows beyond doubt."""
        marks = set()
        for cells in self._sample:
            for mark, other in _OTHER_MARK.items():
                if mark not in marks and mark in "".join(cells):
                    for cell in map(_tidied, cells):
                        is_decimal = _DECIMAL[mark].fullmatch(cell) and not _GROUPED[mark].fullmatch(cell)
                        if is_decimal or (mark in cell and _GROUPED[other].fullmatch(cell)):
                            marks.add(mark)
                            break
        return marks

    @property
    def _decimal_mark(self) -> str:
        return "," if self._marks == {","} else "."

    def _flag(self, cell: str) -> list[float]:
        if cell.lower() in _FLAG_WORDS:
            return [_FLAG_WORDS[cell.lower()]]
        with suppress(ValueError):
            if (values := self._numbers(cell) or [0.0]) in ([0.0], [1.0]):
                return values
        raise ValueError("which is neither true nor false. Write true or false, yes or no, or 1 or 0.")

    def _numbers(self, cell: str) -> list[float]:
        cell = _WRAPPED.sub(r"\1", cell)
        if cell.lower() in _BLANKS:
            return []
        # Accountants put a negative number in brackets. A tuple of one number has a comma after it.
        cell = re.sub(r"^\(([\d.,]*\d)\)$", r"-\1", cell)
        if match := _LIST.fullmatch(cell):
            entries = re.findall(r"[^\s,;\[\]()'\"]+", match[1].partition("dtype")[0])
            return [np.nan if entry.lower() in _BLANKS else _as_number(entry) for entry in entries]
        cell = re.sub(r"(?<=\d)[ '\u2019](?=\d{3}(\D|$))", "", cell)
        for mark, other in _OTHER_MARK.items():
            if _GROUPED[mark].fullmatch(cell):
                if other in cell or cell.count(mark) > 1 or self._marks == {other}:
                    return [_as_number(cell.replace(mark, "").replace(other, "."))]
                is_usual = mark == "." or self._separator == ";"
                if self._marks != {mark} and (self._marks or not is_usual):
                    raise ValueError(f"in which '{mark}' may mark decimals or thousands. Write it plainly.")
        return [_as_number(cell.replace(",", "."))]


def _tidied(cell: str) -> str:
    """Undo what spreadsheets add: spaces, a typographic minus, and the marks that force a cell to be text."""
    cell = cell if cell.isascii() else unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    return cell.strip(" \t\u200b\ufeff").removeprefix("=").strip("'\"").strip()


def _as_number(text: str) -> float:
    if text.lower() in ("true", "false"):
        return _FLAG_WORDS[text.lower()]
    with suppress(ValueError):
        if "_" not in text:
            return float(text)
    raise ValueError("which is not a number. Correct that cell.")


def exact_numbers(texts: Sequence[str]) -> list[Decimal] | None:
    """Return these labels as numbers with every digit, or None if one is no number."""
    cells = [_tidied(text) for text in texts]
    marked = [cell for cell in cells if not cell.isdecimal()]
    # Beside 999, 1,000 is the next number.
    is_grouped = len(marked) < len(cells) and all(_GROUPED[","].fullmatch(cell) for cell in marked)
    try:
        numbers = [Decimal(cell.replace(",", "" if is_grouped else ".")) for cell in cells if "_" not in cell]
    except InvalidOperation:
        return None
    is_sound = all(number.is_finite() and abs(number.adjusted()) < _MOST_DIGITS for number in numbers)
    return numbers if is_sound and len(numbers) == len(cells) else None


def as_numbers(cells: np.ndarray) -> np.ndarray:
    """Return a column of text as numbers, if all are and an array can keep them apart, or else as it is."""
    values, which = np.unique(cells, return_inverse=True)
    if (numbers := exact_numbers(values.tolist())) is not None:
        if all(number == int(number) and abs(number) < 2**63 for number in numbers):
            return np.array([int(number) for number in numbers])[which]
        rounded = [float(number) for number in numbers]
        if len(set(rounded)) == len(set(numbers)) and max(map(abs, rounded)) < 2**53:
            return np.array(rounded)[which]
    return cells


def whole_number(label: str) -> str:
    """Return 1 for 01, +1 and 1.0. Any other label stays as it is."""
    return match[1] + match[2] if (match := _WHOLE.fullmatch(_tidied(label))) else label


def as_labels(cells: np.ndarray, name: str, place: str, warnings: list[str]) -> np.ndarray:
    """Return a column of labels as numbers if all are, so that 1 and 1.0 agree, and 2 sorts before 10.

    If that would merge labels such as 1.1 and 1.10, they stay text.
    """
    values, which = np.unique(cells, return_inverse=True)
    if (numbers := as_numbers(values)) is not values:
        firsts: dict[float, str] = {}
        pairs = [
            (firsts.setdefault(n, text), text)
            for n, text in zip(numbers.tolist(), values.tolist(), strict=True)
        ]
        twins = [pair for pair in pairs if pair[0] != pair[1]]
        apart = [pair for pair in twins if whole_number(pair[0]) != whole_number(pair[1])]
        for first, second in (apart or twins)[:1]:
            count = "two labels. Spell them alike if they are one" if apart else "one label"
            warnings.append(f"{name} has both {first} and {second}, which count as {count}.")
        if not apart:
            return numbers[which]
        values = np.array([whole_number(text) for text in values.tolist()])
    # Composed accents, full-width letters and no-break spaces are other encodings of one name.
    names = [unicodedata.normalize("NFKC", value) for value in values.tolist()]
    spellings: dict[str, str] = {}
    for value in names:
        if (other := spellings.setdefault(" ".join(value.casefold().rstrip(".").split()), value)) != value:
            raise UserError(
                f"{place}: {name} has both {other!r} and {value!r}. Spell them alike if they are one, or "
                "name them further apart."
            )
    as_typed = dict(zip(reversed(names), values[::-1].tolist(), strict=True))
    return np.array([as_typed[name] for name in names])[which]
