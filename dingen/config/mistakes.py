"""What is wrong with a config, key by key, and the one error that lists it all."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

from pydantic_core import ErrorDetails, PydanticCustomError

from dingen.errors import UserError

# A `rule` may involve several keys. The other kinds are about one key alone.
Kind: TypeAlias = Literal["unknown_key", "unknown_type", "value", "rule"]
MOST_LISTED = 30


@dataclass(frozen=True)
class Mistake:
    """One key, and the cause and the fix of what is wrong with it."""

    path: tuple[Any, ...]
    text: str
    kind: Kind = "value"

    @property
    def key(self) -> str:
        """The dotted key."""
        return ".".join(map(str, self.path))

    def __str__(self) -> str:
        return f"{self.key}: {self.text}" if self.path else self.text

    @classmethod
    def of_custom(cls, location: Sequence[Any], error: PydanticCustomError) -> Self:
        """Take what `config_error` has made, about the section at `location`."""
        return cls._of_context(location, error.context or {})

    @classmethod
    def of_pydantic(cls, problem: ErrorDetails) -> Self:
        """Put one of pydantic's errors in plain words."""
        path = problem["loc"]
        if problem["type"] == "dingen":
            return cls._of_context(path, problem["ctx"])
        if problem["type"].startswith("bool_") and path[-1] == "bool":
            return cls(path[:-1], f"should be true, false or auto, but it is {problem['input']!r}.")
        if problem["type"] == "missing":
            return cls(path, "is required. Give it a value.", "rule")
        if problem["type"] == "value_error":
            return cls(path, str(problem["ctx"]["error"]), "rule")
        rule = problem["msg"].removeprefix("Input ").partition(", unable to")[0]
        if problem["type"] in ("model_type", "dict_type"):
            rule = "should be a section such as dict(key=value)"
        return cls(path, f"{rule}, but it is {problem['input']!r}.")

    @classmethod
    def _of_context(cls, location: Sequence[Any], context: dict[str, Any]) -> Self:
        key, kind = context["key"], context["kind"]
        # An unknown key may have a dot in it, or be a number.
        parts = [key] if kind == "unknown_key" else filter(None, key.split("."))
        return cls((*location, *parts), context["message"], kind)


class ConfigError(UserError):
    """A config has these `mistakes`."""

    mistakes: tuple[Mistake, ...] = ()

    @classmethod
    def of(cls, mistakes: Iterable[Mistake]) -> Self:
        """Return the error whose message has a line for each."""
        found = tuple(dict.fromkeys(mistakes))
        count = len(found) if len(found) <= MOST_LISTED else f"more than {MOST_LISTED}"
        lines = [f"The config has {count} mistakes:", *(f"- {mistake}" for mistake in found[:MOST_LISTED])]
        error = cls("\n".join(lines) if len(found) > 1 else str(found[0]))
        error.mistakes = found
        return error
