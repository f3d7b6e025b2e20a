"""Listing a config class's fields, for `dingen -q`."""

from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

from dingen.config.base import Section, part_of


class Setting(NamedTuple):
    """One config field."""

    key: str
    default: Any
    meaning: str


def settings(
    section: type[Section], prefix: str = "", type_name: str | None = None, into_parts: bool = True
) -> Iterator[Setting]:
    """Yield every field of `section`, going down into nested sections and, if asked, default parts."""
    for name, field in section.model_fields.items():
        part = part_of(section, name)
        meaning = " ".join((field.description or "").split())
        nested: list[Any] = [
            candidate
            for candidate in (field.annotation, *get_args(field.annotation))
            if _is_section(candidate)
        ]
        if part and not into_parts:
            default = None if field.default is None else part.default or "(required)"
            yield Setting(prefix + name, default, f"{meaning} A section of the kind `{part.registry.kind}`.")
        elif part and part.default:
            yield from settings(part.component(part.default).Config, f"{prefix}{name}.", part.default)
        elif nested and not part:
            if field.default is None:
                yield Setting(prefix + name, None, meaning)
            yield from settings(nested[0], f"{prefix}{name}.", into_parts=into_parts)
        else:
            default = "(required)" if field.is_required() else field.get_default(call_default_factory=True)
            yield Setting(prefix + name, type_name if name == "type" and type_name else default, meaning)


def _is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, Section)
