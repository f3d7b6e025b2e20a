"""The values that a sweep may give its keys: lists and ranges."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

from pydantic import Field, model_validator

from dingen.config.base import Section, config_error
from dingen.config.validate import validate_settings
from dingen.errors import UserError
from dingen.modes.grids.settings import MOST_TRIALS

# Decimals kept beyond the first that matters, so that a winner can be typed into a config.
_DIGITS = 4
_FORMS = "Give a list such as [64, 128], or a range such as {low: 1e-4, high: 1e-2, log: true}."


class Range(Section):
    """The numbers from `low` to `high`."""

    low: float
    """The least value."""
    high: float
    """The greatest value."""
    log: bool = False
    """Spread the values evenly in their logarithm, as suits a learning rate."""
    integer: bool = False
    """Take whole numbers alone."""
    points: int | None = Field(None, ge=2, le=MOST_TRIALS)
    """Take only so many evenly spaced values, with both ends among them."""

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if not 0 < self.high - self.low < math.inf:
            raise config_error("low", f"is {self.low:g}, and high is {self.high:g}. Make it the lower one.")
        if self.log and self.low <= 0:
            raise config_error("low", f"is {self.low:g}, which has no logarithm. Raise it, or leave out log.")
        if self.integer and (self.low % 1 or self.high % 1):
            raise config_error("integer", "is set, but low or high has a fraction. Make both whole.")
        if self.points and len(set(self.spaced())) < self.points:
            raise config_error("points", f"is {self.points}, so some would be equal. Lower it.")
        return self

    def spaced(self) -> list[float]:
        """Return its `points`."""
        assert self.points is not None
        inner = (self._between(self.low, self.high, n / (self.points - 1)) for n in range(1, self.points - 1))
        return [self.at(0), *map(self.rounded, inner), self.at(1)]

    def at(self, share: float) -> float:
        """Return the value that has this share of the range below it."""
        if share in (0, 1):
            end = self.high if share else self.low
            return int(end) if self.integer else end
        # Each whole number gets all that rounds to it. Otherwise the ends would be drawn half as often.
        margin = 0.5 * self.integer
        return self.rounded(self._between(self.low - margin, self.high + margin, share))

    def rounded(self, value: float) -> float:
        """Return a value nearby that is in the range, and short to write."""
        if self.integer:
            return int(min(max(round(value), self.low), self.high))
        scale = min(self.high - self.low, value if self.log else math.inf)
        return min(max(round(value, _DIGITS - math.floor(math.log10(scale))), self.low), self.high)

    def _between(self, low: float, high: float, share: float) -> float:
        return low ** (1 - share) * high**share if self.log else low + share * (high - low)


Axis: TypeAlias = list[Any] | Range
Space: TypeAlias = dict[str, Axis]


def parse_space(given: Mapping[str, Any], where: str, prefix: str = "") -> Space:
    """Return each dotted key's values. Sections may be nested, as in a config."""
    space: Space = {}
    for name, values in given.items():
        key = f"{prefix}{name}"
        if isinstance(values, Mapping) and _is_range(values):
            try:
                span = validate_settings(Range, values)
            except UserError as error:
                raise UserError(f"In the range of {where}.{key}, {error}") from error
            space[key] = span.spaced() if span.points else span
        elif isinstance(values, Mapping) and values:
            space |= parse_space(values, where, f"{key}.")
        elif not (isinstance(values, list) and values):
            raise UserError(f"{where}.{key} is {values!r}. {_FORMS}")
        elif any(value in values[:place] for place, value in enumerate(values[:MOST_TRIALS])):
            raise UserError(f"{where}.{key} has a value twice, which would waste trials. Give each once.")
        else:
            space[key] = values
    return space


def _is_range(values: Mapping[str, Any]) -> bool:
    """A section may have a key called `low` too, but would give it a list or a range."""
    return any(key in values and not isinstance(values[key], list | Mapping) for key in ("low", "high"))


def listed_values(axis: Axis) -> Sequence[Any] | None:
    """Return every value, unless there is no end of them."""
    if isinstance(axis, list):
        return axis
    return range(int(axis.low), int(axis.high) + 1) if axis.integer else None


def combinations(space: Space) -> float:
    """Count the different settings. It is infinite with a range of real numbers."""
    return math.prod(
        len(axis) if isinstance(axis, list) else axis.high - axis.low + 1 if axis.integer else math.inf
        for axis in space.values()
    )


def value_at(axis: Axis, share: float) -> Any:
    """Turn a uniform draw from [0, 1) into one of the axis's values."""
    return axis[int(share * len(axis))] if isinstance(axis, list) else axis.at(share)


def as_text(space: Space) -> dict[str, str]:
    """Return each key's values as a grid's file would give them."""
    return {
        key: json.dumps(axis if isinstance(axis, list) else _as_given(axis)) for key, axis in space.items()
    }


def _as_given(span: Range) -> dict[str, Any]:
    return span.model_dump(exclude_defaults=True) | {"low": span.at(0), "high": span.at(1)}
