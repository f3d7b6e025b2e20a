"""The worksheet of one translation: which keys were read, what each became, and what is not honoured."""

import math
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from dingen.config.mistakes import Mistake

# The commonest reasons why a key has no effect.
UNREAD = "not read by DI-engine either"
PLUMBING = "for parts of DI-engine that dingen does not need"


class Setting(NamedTuple):
    """The value of one of dingen's keys, with the keys of DI-engine that decided it."""

    value: Any
    sources: tuple[str, ...]


class Sheet:
    """All keys are dotted. `changes` are the user's overrides, in the keys of either framework."""

    def __init__(self, algorithm: str, written: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
        self.algorithm = algorithm
        self.wrapper = str(written.get("env.type"))
        """DI-engine's name for the env's wrapper. An override of `env.type` is always dingen's."""
        self.changes = changes
        self.given = {**written, **changes}
        self.read: set[str] = set()
        self.settings: dict[str, Setting] = {}
        self.idle: dict[str, str] = {}
        """Why each key has no effect."""
        self.departures: list[tuple[str, str]] = []
        self.mistakes: list[Mistake] = []

    def get(self, key: str, default: Any = None) -> Any:
        """Return a key of DI-engine's, or the `default` that it has there."""
        self.read.add(key)
        return self.given.get(key, default)

    def under(self, section: str) -> list[str]:
        """Return the keys in one of DI-engine's sections, unless an override has emptied it."""
        keys = [key for key in self.given if key.startswith(f"{section}.")]
        self.read.update(keys)
        return [] if self.get(section, True) is None else keys

    def number(self, key: str, default: float, *, positive: bool = False) -> float:
        """Return a key that is to be computed with."""
        value = self.get(key, default)
        is_number = isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
        if is_number and (value > 0 or not positive):
            return value
        self.refuse(key, f"should be a {'positive ' * positive}number, but it is {value!r}.")
        return default

    def count(self, key: str, default: int, least: int = 1, most: float = math.inf) -> int:
        """Return a key that is a whole number, which may be written as 1e5."""
        value = self.number(key, default)
        if value == int(value) and least <= value <= most:
            return int(value)
        limits = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        self.refuse(key, f"should be a whole number {limits}, but it is {value!r}.")
        return default

    def choice(self, key: str, default: Any, choices: Collection[Any]) -> Any:
        """Return a key that has one of a few values."""
        if (value := self.get(key, default)) in list(choices):
            return value
        self.refuse(key, f"should be {' or '.join(map(repr, choices))}, but it is {value!r}.")
        return default

    def flag(self, key: str, default: bool) -> bool:
        """Return a key that is true or false."""
        return bool(self.choice(key, default, (True, False)))

    def put(self, ours: str, value: Any, *sources: str) -> None:
        """Set one of dingen's keys."""
        self.settings[ours] = Setting(value, sources)

    def copy(self, theirs: str, ours: str, default: Any) -> None:
        """Map a key that means the same here. dingen's own validation judges its value."""
        self.put(ours, self.get(theirs, default), theirs)

    def ignore(self, reason: str, *patterns: str) -> None:
        """Say why keys have no effect, where no rule reads them. A pattern may end in `*`."""
        for key in self.given:
            if any(fnmatchcase(key, pattern) for pattern in patterns):
                self.idle.setdefault(key, reason)

    def expect(self, key: str, default: Any, honoured: Any, otherwise: str) -> None:
        """dingen always acts as if the key were `honoured`. For any other value, say what happens instead."""
        if (value := self.get(key, default)) != honoured:
            self.depart(f"{key}={value!r}{'' if key in self.given else ' (its default)'}", otherwise)

    def depart(self, subject: str, text: str) -> None:
        """Record a way in which the run will not be DI-engine's."""
        self.departures.append((subject, text))

    def refuse(self, key: str, text: str) -> None:
        """Record a mistake. The translation goes on, to find the others."""
        self.read.add(key)
        self.mistakes.append(Mistake(tuple(key.split(".")), text))

    def value_of(self, ours: str) -> Any:
        """Return what one of dingen's keys will be, once the overrides are in."""
        return self.changes.get(ours, self.settings[ours].value if ours in self.settings else None)
