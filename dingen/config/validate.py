"""Validating a whole config before any work, with the checks that need no import first."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails, PydanticCustomError

from dingen.config.base import ComponentConfig, Part, Section, part_of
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

NEEDS_CONFIG = "If it was defined in a config file or through import_names, give that config again"


class UnknownKeyError(UserError):
    """A section has a key that it does not take."""

    key = ""


class UnknownTypeError(UserError):
    """A section's `type` is missing, or is in no registry."""


def validate_config(values: Mapping[str, Any]) -> RunConfig:
    """Return the config with every default filled in, or raise UserError naming the bad key."""
    # A YAML section with nothing under it reads as null.
    values = {key: value for key, value in values.items() if value is not None or key not in _SECTIONS}
    for key in _BY_NAME:
        if isinstance(values.get(key), Mapping):
            values[key] = {name: _named(name, section) for name, section in values[key].items()}
    try:
        RunConfig.refuse_unknown_keys(values)
    except PydanticCustomError as error:
        raise UserError(_explain_custom((), error)) from error
    import_named_modules(values)
    _check_type_names(values)
    for key in ("evaluator", "dataset"):
        _default_for_env(values, key)
    _default_collector(values)
    _add_run_defaults(values)
    return validate_settings(RunConfig, values)


def import_named_modules(values: Mapping[str, Any]) -> None:
    """Import what each section lists under `import_names`."""
    for key, section in _sections(values):
        names = section.get("import_names") or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise UserError(f"{key}.import_names: should be a list of module names, but it is {names!r}.")
        import_modules(names, f"{key}.import_names")


def validate_section(key: str, values: Mapping[str, Any]) -> ComponentConfig:
    """Validate one top-level section alone. Its `import_names` are not imported."""
    part = part_of(RunConfig, key)
    assert part is not None
    try:
        return part.validate(values)
    except PydanticCustomError as error:
        raise UserError(_explain_custom((key,), error)) from error
    except ValidationError as error:
        raise UserError(_explain(error.errors()[0], key)) from error


def validate_settings(section: type[Settings], values: Mapping[str, Any]) -> Settings:
    """Validate settings that are not a run's, or raise UserError naming the bad key."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        if not problem.get("ctx", {}).get("is_unknown"):
            raise UserError(_explain(problem)) from error
        unknown = UnknownKeyError(_explain(problem))
        unknown.key = _dotted(*problem["loc"], problem["ctx"]["key"])
        raise unknown from error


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


def _sections(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield f"{prefix}{key}", value
            yield from _sections(value, f"{prefix}{key}.")


def _check_type_names(values: Mapping[str, Any]) -> None:
    """Catch a misspelt type from the declarations alone, before any component imports torch."""
    for key, section in _sections({"env": {}, "policy": {}, **values}):
        parent, _, name = key.rpartition(".")
        if key in _SECTIONS:
            part = part_of(RunConfig, key)
        elif parent in _BY_NAME:
            part = Part(_BY_NAME[parent], None)
        else:
            part = Part(REGISTRIES[name], None) if name in REGISTRIES and section.get("type") else None
        try:
            if part:
                part.name_in(section)
        except PydanticCustomError as error:
            raise UnknownTypeError(_explain_custom((key,), error)) from error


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
    for owner, registry in (("env", ENV_REGISTRY), ("policy", POLICY_REGISTRY)):
        if not isinstance(values.get(owner), Mapping):
            continue
        for dotted, value in getattr(registry.get(str(values[owner]["type"])), "run_defaults", {}).items():
            key, _, name = dotted.partition(".")
            section, part = values.get(key, {}), part_of(RunConfig, key)
            if key == "collector" and key not in values:
                section = {"type": _sources_of(values["policy"])[0]}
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


def _explain_custom(location: tuple[Any, ...], error: PydanticCustomError) -> str:
    context = error.context or {}
    return f"{_dotted(*location, context['key'])}: {context['message']}"


def _explain(problem: ErrorDetails, *prefix: str) -> str:
    key = _dotted(*prefix, *problem["loc"])
    if problem["type"] == "dingen":
        return f"{_dotted(key, problem['ctx']['key'])}: {problem['msg']}"
    if problem["type"].startswith("bool_") and problem["loc"][-1] == "bool":
        return f"{key.removesuffix('.bool')}: should be true, false or auto, but it is {problem['input']!r}."
    if problem["type"] == "missing":
        return f"{key}: is required. Give it a value."
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}"
    rule = problem["msg"].removeprefix("Input ").partition(", unable to")[0]
    if problem["type"] in ("model_type", "dict_type"):
        rule = "should be a section such as dict(key=value)"
    return f"{key}: {rule}, but it is {problem['input']!r}."


def _dotted(*parts: Any) -> str:
    return ".".join(str(part) for part in parts if part != "")
