"""Changing single keys of a loaded config."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from dingen.config.load import plain
from dingen.config.text import parse_value
from dingen.errors import UserError
from dingen.utils.limits import DEEPEST_CONFIG


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Turn KEY=VALUE strings into a dict from dotted keys to values."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not all(key.strip().split(".")):
            raise UserError(f"-o {assignment}: write KEY=VALUE, as in -o policy.learn.batch_size=32.")
        overrides[key.strip()] = parse_value(text, f"-o {key}")
    return overrides


def apply_overrides(values: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """Set each dotted key in `values`. A section given as a value is merged into the one there."""
    for dotted, value in overrides.items():
        *parents, last = str(dotted).split(".")
        if len(parents) >= DEEPEST_CONFIG:
            raise UserError(
                f"The key {dotted[:60]}... is nested more than {DEEPEST_CONFIG} deep. Shorten it."
            )
        section = values
        for depth, parent in enumerate(parents, start=1):
            if section.get(parent) is None:
                section[parent] = {}
            section = section[parent]
            if not isinstance(section, dict):
                holder = ".".join(parents[:depth])
                raise UserError(
                    f"Cannot set {dotted}: {holder} is a value, not a section. Set {holder} itself."
                )
        if isinstance(value, Mapping):
            if not isinstance(section.get(last), dict):
                section[last] = {}
            apply_overrides(section[last], value)
        else:
            section[last] = plain(value)


def overridden(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `values` with these overrides."""
    apply_overrides(changed := copy.deepcopy(values), overrides)
    return changed


def flatten(values: Mapping[str, Any], *, keep_empty: bool = False) -> dict[str, Any]:
    """Return nested settings as a dict from dotted keys to values.

    Overrides need `keep_empty`, since an empty section such as `loggers: {mlflow: {}}` turns that logger on.
    """
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and (value or not keep_empty):
            flat |= {f"{key}.{inner}": leaf for inner, leaf in flatten(value, keep_empty=keep_empty).items()}
        else:
            flat[str(key)] = value
    return flat
