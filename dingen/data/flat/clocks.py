"""Reading the column that orders rows, whether it holds counts, dates or times."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np

from dingen.data.flat.cells import exact_numbers
from dingen.errors import UserError

_DAY = 86_400
_FRACTION = re.compile(r"(?<=:\d\d)[.,](\d+)")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAMED_MONTH = re.compile(
    r"(?:[a-z]+,? )??(?:(?P<day>\d\d?)[ -])?(?P<month>[a-z]{3})[a-z]*\.?[ -](?:(?P<later_day>\d\d?),? )?"
    r"(?P<year>\d{4}|\d\d)\b",
    re.IGNORECASE,
)
_DATE_AND_TIME = re.compile(
    r"(?:(?P<date>\d{1,4}[./-]\d{1,2}[./-]\d{1,4})|(?P<days>\d+) days?)?[ T,]*"
    r"(?:(?P<hours>\d+):(?P<minutes>\d\d)(?::(?P<seconds>\d\d(?:[.,]\d+)?))?)?"
    r" ?(?P<half>[ap]m)?(?: ?(?:z|utc|gmt))?",
    re.IGNORECASE,
)


def clock_readings(labels: np.ndarray, name: str, place: str) -> np.ndarray | None:
    """Return numbers [N] that rise as the labels do, or None for text whose order is not known."""
    kind = labels.dtype.kind
    if (kind in "mM" and np.isnat(labels).any()) or (kind == "U" and (labels == "").any()):
        raise UserError(f"{place}: {name} has an empty cell. Fill it in.")
    if kind in "mM":
        return (labels - labels.min()) / np.timedelta64(1, "s")
    if kind != "U":
        return labels.astype(np.float64 if kind == "f" else np.int64)
    values, which = np.unique(labels, return_inverse=True)
    texts = values.tolist()
    numbers = exact_numbers(texts) or _iso_seconds(texts) or _seconds(texts, name, place) or _counts(texts)
    if numbers is None:
        return None
    first = min(numbers)
    return np.array([float(number - first) for number in numbers])[which]


def _iso_seconds(texts: Sequence[str]) -> list[Decimal] | None:
    with suppress(ValueError):
        # Python's times end at microseconds, so the fraction is kept apart.
        times = [datetime.fromisoformat(_FRACTION.sub("", text)) for text in texts]
        fractions = [Decimal(f"0.{match[1]}" if (match := _FRACTION.search(text)) else 0) for text in texts]
        return [
            Decimal(time.replace(tzinfo=time.tzinfo or UTC).timestamp()) + fraction
            for time, fraction in zip(times, fractions, strict=True)
        ]
    return None


def _seconds(texts: Sequence[str], name: str, place: str) -> list[Decimal] | None:
    """Read dates and times as spreadsheets write them."""
    matches = [match for text in texts if (match := _DATE_AND_TIME.fullmatch(_with_month_number(text)))]
    if len(matches) < len(texts):
        return None
    times = [_DAY * int(match["days"] or 0) + _time_of_day(match) for match in matches]
    if not any(match["date"] for match in matches):
        # With no date, times that lie far apart may lie on both sides of midnight.
        return times if matches[0]["days"] or max(times) - min(times) < _DAY / 2 else None
    readings = []
    for layout in ("ymd", "dmy", "mdy"):
        with suppress(ValueError):
            days = [_day(match["date"] or "", layout) for match in matches]
            readings.append([_DAY * day + time for day, time in zip(days, times, strict=True)])
    if len({tuple(sorted(range(len(reading)), key=reading.__getitem__)) for reading in readings}) > 1:
        raise UserError(
            f"{place}: {name} has dates such as '{texts[-1]}', whose order depends on whether the day or "
            "the month comes first. Write them as 2024-05-31."
        )
    return min(readings, key=lambda reading: max(reading) - min(reading), default=None)


def _with_month_number(text: str) -> str:
    match = _NAMED_MONTH.match(text)
    if match is None or (month := match["month"].lower()) not in _MONTHS:
        return text
    day = match["day"] or match["later_day"]
    return f"{int(match['year']):04}-{_MONTHS.index(month) + 1}-{day}{text[match.end() :]}"


def _day(text: str, layout: str) -> int:
    fields = dict(zip(layout, re.split(r"\D", text), strict=True))
    if layout == "ymd" and len(fields["y"]) < 4:
        raise ValueError("A year that comes first has four digits.")
    return date(int(fields["y"]), int(fields["m"]), int(fields["d"])).toordinal()


def _time_of_day(match: re.Match[str]) -> Decimal:
    hours = int(match["hours"] or 0)
    if match["half"]:
        hours = hours % 12 + 12 * (match["half"].lower() == "pm")
    return (
        3600 * hours + 60 * int(match["minutes"] or 0) + Decimal((match["seconds"] or "0").replace(",", "."))
    )


def _counts(texts: Sequence[str]) -> list[Decimal] | None:
    """Read labels that differ in one number, such as step_9 and step_10, or 0.5 s and 1 s."""
    pieces = [re.split(r"(\d+(?:\.\d+)?)", text) for text in texts]
    if len({tuple(parts[::2]) for parts in pieces}) > 1 or len(pieces[0]) != 3:
        return None
    return [Decimal(parts[1]) for parts in pieces]
