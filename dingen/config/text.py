"""Parsing YAML, JSON and `-o` values, with one meaning for a scalar in all three."""

import json
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any

import yaml

from dingen.errors import UserError
from dingen.utils.limits import DEEPEST_CONFIG, MOST_CONFIG_VALUES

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


class _TooLargeError(Exception):
    pass


def check_extent(content: Any, origin: str) -> None:
    """Raise UserError for settings that are nested too deeply, or that references make too many."""
    try:
        _count(content, _values_in)
    except (RecursionError, _TooLargeError) as error:
        raise _too_large(origin, error) from None


def _too_large(origin: str, error: Exception) -> UserError:
    if isinstance(error, RecursionError):
        return UserError(f"{origin} is nested more than {DEEPEST_CONFIG} deep, or holds itself. Flatten it.")
    return UserError(
        f"{origin} has more than {MOST_CONFIG_VALUES:,} values, once its aliases are written out. Shorten it."
    )


def _count(root: Any, children_of: Callable[[Any], Collection[Any]]) -> None:
    level, total = [root], 0
    for _ in range(DEEPEST_CONFIG + 1):
        below: list[Any] = []
        for children in map(children_of, level):
            if (total := total + len(children)) > MOST_CONFIG_VALUES:
                raise _TooLargeError
            below += children
        level = below
    if level:
        raise RecursionError


def _values_in(value: Any) -> Collection[Any]:
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list | tuple | range) else ()


def _nodes_in(node: yaml.Node) -> Collection[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [value for _, value in node.value]
    return node.value if isinstance(node, yaml.SequenceNode) else ()


def _refuse_repeats(keys: Iterable[Hashable]) -> None:
    seen = set()
    for key in keys:
        if key in seen:
            raise _RepeatedKeyError(key)
        seen.add(key)


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_document(self, node: yaml.Node) -> Any:
        # Merging aliases already writes them out.
        _count(node, _nodes_in)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        _refuse_repeats(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)


for _name, _pattern in _SCALARS.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_name}", re.compile(f"^(?:{_pattern})$"), None)


def parse_document(text: str, origin: str) -> Any:
    """Parse JSON or YAML. As YAML, JSON may have trailing commas, single quotes and comments."""
    try:
        try:
            content = json.loads(text, object_pairs_hook=_json_object)
        except json.JSONDecodeError:
            content = yaml.load(_tidied(text), _Loader)
        check_extent(content, origin)
        return content
    except (RecursionError, _TooLargeError) as error:
        raise _too_large(origin, error) from None
    except _RepeatedKeyError as error:
        raise UserError(f"{origin}: the key '{error}' is given twice in one section. Keep one.") from error
    except (yaml.YAMLError, ValueError) as error:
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
