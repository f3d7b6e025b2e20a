"""Listing a config class's fields, for `dingen -q`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from dingen.config.base import Section, part_of


class Setting(NamedTuple):
    """One config field."""

    key: str
    default: Any
    meaning: str


def settings(section: type[Section], prefix: str = "", type_name: str | None = None) -> Iterator[Setting]:
    """Yield every field of `section`, going down into nested sections and default parts."""
    for name, field in section.model_fields.items():
        part = part_of(section, name)
        if part and part.default:
            yield from settings(part.component(part.default).Config, f"{prefix}{name}.", part.default)
        elif isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from settings(field.annotation, f"{prefix}{name}.")
        else:
            default = "(required)" if field.is_required() else field.get_default(call_default_factory=True)
            meaning = " ".join((field.description or "").split())
            yield Setting(prefix + name, type_name if name == "type" and type_name else default, meaning)
