"""Parsing YAML, JSON and `-o` values, with one meaning for a scalar in all three."""

import json
import re
from collections.abc import Hashable, Iterable
from typing import Any

import yaml

from dingen.errors import UserError

# YAML 1.2's rules. Under PyYAML's own, 1e-3 is text, 010 is 8, and `no` or a date cannot be a name.
_SCALARS = {
    "null": r"~|null|Null|NULL|None|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*(_[0-9]{3})*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}


class _RepeatedKeyError(Exception):
    pass


def _refuse_repeats(keys: Iterable[Hashable]) -> None:
    seen = set()
    for key in keys:
        if key in seen:
            raise _RepeatedKeyError(key)
        seen.add(key)


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        _refuse_repeats(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)


for _name, _pattern in _SCALARS.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_name}", re.compile(f"^(?:{_pattern})$"), None)


def parse_document(text: str, origin: str) -> Any:
    """Parse JSON or YAML. As YAML, JSON may have trailing commas, single quotes and comments."""
    try:
        try:
            return json.loads(text, object_pairs_hook=_json_object)
        except json.JSONDecodeError:
            return yaml.load(_tidied(text), _Loader)
    except _RepeatedKeyError as error:
        raise UserError(f"{origin}: the key '{error}' is given twice in one section. Keep one.") from error
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise UserError(f"{place}: syntax error ({problem}). Correct it there or just before.") from error


def parse_value(text: str, origin: str) -> Any:
    """Parse the right side of KEY=VALUE: a number, true, false, null, [a list], {a: section} or text."""
    text = text.strip()
    structured = text.startswith(("[", "{", '"', "'"))
    if structured or (text != "<<" and any(re.fullmatch(pattern, text) for pattern in _SCALARS.values())):
        return parse_document(text, origin)
    return text


def _tidied(text: str) -> str:
    """Rewrite what editors and web pages leave but YAML refuses: tabs, no-break spaces and // comments."""
    text = re.sub(r"(?m)^[ \t\xa0]+", lambda indent: indent[0].replace("\xa0", " ").expandtabs(4), text)
    text = re.sub(r"(?m)^([^:\n]*:)[\t\xa0]+", r"\1 ", text)
    return re.sub(r"(?m)(^ *|[,{\[] +)//.*", r"\1", text)


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _refuse_repeats(key for key, _ in pairs)
    return dict(pairs)
