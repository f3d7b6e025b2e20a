"""Validating a whole config before any work, with the checks that need no import first."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from pydantic import ValidationError
from pydantic_core import PydanticCustomError

from dingen.config.base import VALID_KEYS, ComponentConfig, Part, Section, keys_meant, part_of
from dingen.config.di_engine.detect import is_di_engine
from dingen.config.mistakes import MOST_LISTED, ConfigError, Mistake
from dingen.config.schema import RunConfig
from dingen.errors import UserError
from dingen.registry import (
    COLLECTOR_REGISTRY,
    ENV_REGISTRY,
    HOOK_REGISTRY,
    LOGGER_REGISTRY,
    POLICY_REGISTRY,
    REGISTRIES,
)
from dingen.registry.plugins import import_modules

Settings = TypeVar("Settings", bound=Section)
_Path: TypeAlias = tuple[Any, ...]

NEEDS_CONFIG = "If it was defined in a config file or through import_names, give that config again"


def validate_config(values: Mapping[str, Any], changed: Collection[str] | None = None) -> RunConfig:
    """Return the config with every default filled in, or raise ConfigError naming every bad key.

    `changed` lists the only dotted keys that can be wrong, where the rest is known to be sound.
    """
    try:
        return _validated_run(values, changed)
    except ConfigError as error:
        raise ConfigError.of(_with_its_place(mistake, values) for mistake in error.mistakes) from None


def _with_its_place(mistake: Mistake, values: Mapping[str, Any]) -> Mistake:
    """Where a key resembles none of its own section, look for it in the others."""
    if mistake.kind != "unknown_key" or VALID_KEYS not in mistake.text:
        return mistake
    name = str(mistake.path[-1])
    places = keys_meant(RunConfig, name)
    for key, settings in _settings_by_section(values):
        places += [f"{key}.{path}" for path in keys_meant(settings, name)]
    if not (meant := " or ".join(f"'{place}'" for place in places if place != mistake.key)):
        return mistake
    return replace(mistake, text=mistake.text.replace(VALID_KEYS, f"Did you mean {meant}? Valid keys here:"))


def _settings_by_section(values: Mapping[str, Any]) -> Iterator[tuple[str, type[Section]]]:
    """Yield the `Config` of each top-level component that can be told, in a config that has mistakes."""
    for key in RunConfig.model_fields:
        part, section = part_of(RunConfig, key), values.get(key) or {}
        if not (part and isinstance(section, Mapping)):
            continue
        filled = {**values, key: section}
        with suppress(UserError, PydanticCustomError, KeyError, TypeError):
            if key in ("evaluator", "dataset"):
                _default_for_env(filled, key)
            elif key == "collector" and not section.get("type"):
                filled[key] = {"type": _sources_of(values["policy"])[0]}
            yield key, part.component(part.name_in(filled[key])).Config


def _validated_run(values: Mapping[str, Any], changed: Collection[str] | None) -> RunConfig:
    # A YAML section with nothing under it reads as null.
    values = {key: value for key, value in values.items() if value is not None or key not in _SECTIONS}
    for key in _BY_NAME:
        if isinstance(values.get(key), Mapping):
            values[key] = {name: _named(name, section) for name, section in values[key].items()}
    found = list(_unknown_sections(values))
    values = {key: value for key, value in values.items() if key in RunConfig.model_fields}
    failed_imports = list(_failed_imports(values))
    found += failed_imports
    bad_types = list(_bad_type_names(values))
    # A module that did not import would have registered its names.
    found += [] if failed_imports else bad_types
    # Looking further imports torch, which one slip in a zoo config need not wait for.
    known = tuple(f"{mistake.key}." for mistake in found)
    if found and changed is not None and all(f"{key}.".startswith(known) for key in changed):
        raise ConfigError.of(found)
    unjudged = _leave_out_untyped(values, {mistake.path[0] for mistake in bad_types if len(mistake.path) < 3})
    for key in ("evaluator", "dataset"):
        _default_for_env(values, key)
    try:
        _default_collector(values)
    except UserError as error:
        found.append(Mistake((), str(error)))
        del values["collector"]
    _add_run_defaults(values)
    known_already = [*bad_types, *failed_imports]
    return _validated(
        RunConfig.model_validate, values, found, [*unjudged, *(mistake.path for mistake in known_already)]
    )


def import_named_modules(values: Mapping[str, Any]) -> None:
    """Import what each section lists under `import_names`. Those of a DI-engine config are of no use here."""
    if not is_di_engine(values) and (failed := list(_failed_imports(values))):
        raise ConfigError.of(failed)


def validate_section(key: str, values: Mapping[str, Any]) -> ComponentConfig:
    """Validate one top-level section alone. Its `import_names` are not imported."""
    part = part_of(RunConfig, key)
    assert part is not None
    return _validated(part.validate, values, prefix=(key,))


def validate_settings(section: type[Settings], values: Mapping[str, Any]) -> Settings:
    """Validate settings that are not a run's, or raise ConfigError naming every bad key."""
    return _validated(section.model_validate, values)


def _validated(
    validate: Callable[[Any], Settings],
    values: Mapping[str, Any],
    earlier: Sequence[Mistake] = (),
    unjudged: Sequence[_Path] = (),
    prefix: tuple[str, ...] = (),
) -> Settings:
    """One mistake hides others in its section, so take out each bad key and look again.

    `prefix` is where `values` lie in the config. Nothing is said of what lies in `unjudged`.
    """
    found, removed, problems = list(earlier), list(unjudged), []
    while len(found) <= MOST_LISTED:
        try:
            settings = validate(values)
        except PydanticCustomError as error:
            problems = [Mistake.of_custom((), error)]
        except ValidationError as error:
            problems = [Mistake.of_pydantic(problem) for problem in error.errors()]
        else:
            if not found:
                return settings
            break
        before, removed_earlier = values, list(removed)
        for mistake in problems:
            path = _culprit(before, mistake)
            # Each member of a union complains of the same value, which is then among the removed.
            is_repeat = any(mistake.path[: len(gone)] == gone for gone in removed)
            if not (is_repeat or _may_follow_from(mistake, removed_earlier)):
                found.append(mistake)
            removed.append(path)
            values = _without(values, path) if path else values
        if values == before:
            break
    raise ConfigError.of(replace(mistake, path=(*prefix, *mistake.path)) for mistake in found or problems)


def _may_follow_from(mistake: Mistake, removed: Sequence[_Path]) -> bool:
    """A rule between keys may fail only because a default has taken the place of a bad key."""
    section = mistake.path[:-1]
    return mistake.kind == "rule" and any(gone[: len(section)] == section for gone in removed)


def _culprit(values: Any, mistake: Mistake) -> _Path:
    """Return the key to take out. pydantic's paths go on into lists and unions."""
    # Without its type, a section would be judged as another component's.
    is_type = mistake.path[-1:] == ("type",) and mistake.kind != "unknown_key"
    path = mistake.path[:-1] if is_type else mistake.path
    for depth, name in enumerate(path):
        if not isinstance(values, Mapping):
            return path[:depth]
        values = values.get(name, {})
    return path


def _without(values: Mapping[Any, Any], path: _Path) -> dict[Any, Any]:
    return {
        key: _without(value, path[1:]) if key == path[0] else value
        for key, value in values.items()
        if (key,) != path
    }


def without_imports(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored config with no `import_names`, so that opening it runs no code."""
    return {
        key: without_imports(value) if isinstance(value, Mapping) else value
        for key, value in values.items()
        if key != "import_names"
    }


_BY_NAME = {"hooks": HOOK_REGISTRY, "loggers": LOGGER_REGISTRY}
_SECTIONS = {*_BY_NAME, *(key for key in RunConfig.model_fields if part_of(RunConfig, key))}


def _named(name: str, hook: Any) -> Any:
    return {"type": name, **(hook or {})} if hook is None or isinstance(hook, Mapping) else hook


def _sections(values: Mapping[str, Any], prefix: _Path = ()) -> Iterator[tuple[_Path, Mapping[str, Any]]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield (*prefix, key), value
            yield from _sections(value, (*prefix, key))


def _unknown_sections(values: Mapping[str, Any]) -> Iterator[Mistake]:
    for key in values:
        try:
            RunConfig.refuse_unknown_keys({key: None})
        except PydanticCustomError as error:
            yield Mistake.of_custom((), error)


def _failed_imports(values: Mapping[str, Any]) -> Iterator[Mistake]:
    for location, section in _sections(values):
        names, path = section.get("import_names") or [], (*location, "import_names")
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            yield Mistake(path, f"should be a list of module names, but it is {names!r}.")
            continue
        try:
            import_modules(names, "import_names")
        except UserError as error:
            yield Mistake(path, str(error).removeprefix("import_names: "))


def _bad_type_names(values: Mapping[str, Any]) -> Iterator[Mistake]:
    """Catch a misspelt type from the declarations alone, before any component imports torch."""
    for path, section in _sections({"env": {}, "policy": {}, **values}):
        name = path[-1]
        if len(path) == 1 and name in _SECTIONS:
            part = part_of(RunConfig, name)
        elif len(path) == 2 and path[0] in _BY_NAME:
            part = Part(_BY_NAME[path[0]], None)
        elif name in REGISTRIES and section.get("type") and not _is_registered(section["type"]):
            # A section's name only hints at its kind: a reward may be called `format`.
            part = Part(REGISTRIES["reward" if path[-2:-1] == ("rewards",) else name], None)
        else:
            part = None
        try:
            if part:
                part.name_in(section)
        except PydanticCustomError as error:
            yield Mistake.of_custom(path, error)


def _is_registered(name: object) -> bool:
    return any(name in registry.names() for registry in REGISTRIES.values())


def _leave_out_untyped(values: dict[str, Any], untyped: set[str]) -> list[_Path]:
    """Take out these sections, and those whose default type they would have decided."""
    decided = {"env": ("dataset", "evaluator"), "policy": ("collector", "evaluator")}
    untyped |= {
        key
        for owner in untyped
        for key in decided.get(owner, ())
        if isinstance(values.get(key), Mapping) and not values[key].get("type")
    }
    for key in untyped:
        values.pop(key, None)
    return [(key,) for key in untyped]


def _default_for_env(values: dict[str, Any], key: str) -> None:
    """Where a section names no type, take the one that suits the env."""
    env, section = values.get("env"), values.get(key, {})
    if isinstance(env, Mapping) and isinstance(section, Mapping) and not section.get("type"):
        suited = getattr(ENV_REGISTRY.get(str(env["type"])), f"default_{key}", None)
        if suited == "meta" and isinstance(policy := values.get("policy"), Mapping):
            suited = getattr(POLICY_REGISTRY.get(str(policy["type"])), "default_evaluator", suited)
        values[key] = {**section, "type": suited}


def _add_run_defaults(values: dict[str, Any]) -> None:
    """Fill in what the env, and after it the policy, suggests for keys that other sections leave out."""
    has_policy = isinstance(values.get("policy"), Mapping)
    for owner, registry in (("env", ENV_REGISTRY), ("policy", POLICY_REGISTRY)):
        if not isinstance(values.get(owner), Mapping):
            continue
        for dotted, value in getattr(registry.get(str(values[owner]["type"])), "run_defaults", {}).items():
            key, _, name = dotted.partition(".")
            section, part = values.get(key, {}), part_of(RunConfig, key)
            if key == "collector" and key not in values:
                section = {"type": _sources_of(values["policy"])[0]} if has_policy else None
            if part and isinstance(section, Mapping) and name not in section:
                settings = getattr(part.registry.get(part.name_in(section)), "Config", Section)
                if name in settings.model_fields:
                    values[key] = {**section, name: value}


def _default_collector(values: dict[str, Any]) -> None:
    """Where a collector section names no type, take the policy's default."""
    policy, collector = values.get("policy"), values.get("collector")
    if not (isinstance(policy, Mapping) and isinstance(collector, Mapping)):
        return
    sources, given = _sources_of(policy), collector.get("type")
    choices = " or ".join(f"'{name}'" for name in sources)
    # A plugin's collector may serve any policy.
    if given and given not in sources and COLLECTOR_REGISTRY.package_of(given) == "dingen":
        raise UserError(
            f"collector.type is '{given}', but the policy '{policy['type']}' learns from {choices}. "
            "Leave it out."
        )
    if not given and sources[0] == "dataset" and collector.keys() - ComponentConfig.model_fields:
        fix = f"Remove it, or set collector.type to {sources[1]}." if sources[1:] else "Remove it."
        raise UserError(f"collector is set, but the policy '{policy['type']}' learns from logged data. {fix}")
    values["collector"] = {**collector, "type": given or sources[0]}


def _sources_of(policy: Mapping[str, Any]) -> tuple[str, ...]:
    return getattr(POLICY_REGISTRY.get(str(policy["type"])), "sources", ("dataset",))


def source_settings(config: RunConfig) -> Any:
    """Return the `collector` section, which where the config has none is the policy's default."""
    return config.collector or validate_section("collector", {"type": _sources_of(vars(config.policy))[0]})
