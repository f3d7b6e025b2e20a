"""Typed config sections, and the components that own them."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError, core_schema

from dingen.config.mistakes import Kind
from dingen.errors import UserError, nearest
from dingen.registry import CONFIG_REGISTRY
from dingen.registry.registry import Registry
from dingen.utils.limits import GREATEST_SETTING

VALID_KEYS = "Valid keys:"
# What papers and other libraries call a setting, with each name that it has here.
_USUAL_NAMES = {
    "gamma": ("discount",),
    "tau": ("expectile", "target_rate"),
    "polyak": ("target_rate",),
    "beta": ("inverse_temperature", "kl_weight"),
    **dict.fromkeys(("gae_lambda", "lambda", "lambda_", "lam"), ("trace_decay",)),
    **dict.fromkeys(("lr", "actor_lr"), ("learning_rate",)),
    "critic_lr": ("critic_learning_rate",),
    **dict.fromkeys(("clip_range", "clip_ratio", "clip_coef", "epsilon"), ("clip",)),
    **dict.fromkeys(("ent_coef", "entropy_coef"), ("entropy_weight",)),
    "kl_coef": ("kl_weight",),
    "n_steps": ("rollout_length",),
    "n_epochs": ("epochs",),
    **dict.fromkeys(("num_envs", "n_envs"), ("env_num",)),
    "buffer_size": ("capacity",),
    "learning_starts": ("random_steps",),
    "policy_delay": ("actor_every",),
    "num_generations": ("group_size",),
    **dict.fromkeys(("cfg_scale", "guidance_scale"), ("guidance_weight",)),
}


def config_error(key: str, message: str, kind: Kind = "rule") -> PydanticCustomError:
    """Return an error for a validator to raise about `key`, which is relative to its section."""
    return PydanticCustomError("dingen", "{message}", {"key": key, "message": message, "kind": kind})


class Section(BaseModel):
    """A group of settings. Give each field a type, a default and a docstring beneath it."""

    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        validate_default=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            cls.refuse_unknown_keys(values)
            for key, value in values.items():
                annotation = cls.model_fields[key].annotation
                # pydantic would take True for 1.
                if isinstance(value, bool) and _is_numeric(annotation):
                    raise config_error(key, f"should be a number, but it is {value}.", "value")
        return values

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        for key in GREATEST_SETTING.keys() & type(self).model_fields.keys():
            value, limit = getattr(self, key), GREATEST_SETTING[key]
            greatest = (
                max(value, default=0) if isinstance(value, list) and _is_built_in(type(self), key) else value
            )
            if isinstance(greatest, int) and greatest > limit and _is_built_in(type(self), key):
                raise config_error(key, f"is {greatest:,}, and the limit is {limit:,}. Lower it.", "value")
        return self

    @classmethod
    def refuse_unknown_keys(cls, values: Mapping[str, Any]) -> None:
        """Raise for the first key that this section lacks, naming the nearest that it has."""
        for key in values:
            if key in cls.model_fields:
                continue
            # Nested names count too, since a key one level too high is a common slip.
            paths = {path.rpartition(".")[2]: path for path in reversed(list(cls._paths()))}
            usual = [name for name in _USUAL_NAMES.get(str(key).lower(), ()) if name in paths]
            matches = usual or filter(None, [nearest(str(key), paths)])
            meant = " or ".join(f"'{paths[name]}'" for name in matches)
            fix = f"Did you mean {meant}?" if meant else f"{VALID_KEYS} {', '.join(cls.model_fields)}."
            raise config_error(key, f"unknown key. {fix}", "unknown_key")

    @classmethod
    def _paths(cls) -> Iterator[str]:
        yield from cls.model_fields
        for name, field in cls.model_fields.items():
            inner, chosen = field.annotation, part_of(cls, name)
            # The top level's parts would import torch.
            if chosen and chosen.default and issubclass(cls, ComponentConfig):
                inner = chosen.registry.get(chosen.default).Config
            if isinstance(inner, type) and issubclass(inner, Section):
                yield from (f"{name}.{path}" for path in inner._paths())


def keys_meant(section: type[Section], name: str) -> list[str]:
    """Return the dotted keys in a section that have this name, or go by it elsewhere."""
    names = name, *_USUAL_NAMES.get(name.lower(), ())
    return [path for path in section._paths() if path.rpartition(".")[2] in names]


def _is_built_in(section: type[Section], key: str) -> bool:
    """A plugin's key of the same name may mean something else."""
    return any(
        key in getattr(base, "model_fields", ()) and base.__module__.partition(".")[0] in ("dingen", "dizoo")
        for base in section.__mro__
        if issubclass(base, Section)
    )


def _is_numeric(annotation: Any) -> bool:
    return annotation in (int, float) or (
        bool not in get_args(annotation) and any(map(_is_numeric, get_args(annotation)))
    )


class ComponentConfig(Section):
    """The section of a registered component."""

    type: str = ""
    """The component's name in its registry."""
    import_names: list[str] = Field(default_factory=list)
    """Modules to import first, so that their decorators register the name."""


class Component:
    """Anything that a registry holds. Its settings are the fields of its nested `Config`."""

    kind: ClassVar[str]

    class Config(ComponentConfig):
        """No settings of its own."""

    def not_written(self, method: str) -> UserError:
        """Return the error for a method that a subclass should have written."""
        return UserError(f"The {self.kind} {type(self).__name__} has no `{method}` method. Write one.")


@dataclass(frozen=True)
class Part:
    """How a field that `part` declared is validated: by the component that its `type` names."""

    registry: Registry
    default: str | None
    interface: type = Component
    optional: bool = False

    def name_in(self, values: Mapping[str, Any]) -> str:
        """Return the section's type name, checked against the registry with no import."""
        name = values.get("type") or self.default
        if name is None:
            names = ", ".join(self.registry.names())
            raise config_error("type", f"is missing. Set it to one of: {names}.", "unknown_type")
        try:
            self.registry.module_of(str(name))
        except UserError as error:
            raise config_error("type", str(error), "unknown_type") from error
        return str(name)

    def component(self, name: str) -> type[Component]:
        """Return the class registered as `name`, if it can play this part."""
        entry = self.registry.get(name)
        kind = self.registry.kind
        if not (
            isinstance(entry, type) and issubclass(entry, Component) and getattr(entry, "kind", "") == kind
        ):
            raise config_error("type", f"'{name}' must subclass dingen's base class for a {kind}.")
        if not issubclass(entry, self.interface):
            raise config_error("type", f"'{name}' does not fit here. Choose a {self.interface.__name__}.")
        root: Any = next(base for base in reversed(entry.__mro__) if "kind" in vars(base))
        if not issubclass(entry.Config, root.Config):
            raise config_error("type", f"the Config of '{name}' must subclass the Config of its base class.")
        return entry

    def validate(self, values: Any) -> ComponentConfig:
        """Validate a section against the `Config` of the component that it names."""
        if isinstance(values, ComponentConfig):
            return values
        if not isinstance(values, Mapping):
            message = f"should be a section such as dict(type=...), but it is {values!r}."
            raise config_error("", message, "value")
        name = self.name_in(values)
        return self.component(name).Config.model_validate({**values, "type": name})

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(
            lambda values: None if values is None and self.optional else self.validate(values),
            serialization=core_schema.plain_serializer_function_ser_schema(
                lambda section, info: section and section.model_dump(mode=info.mode), info_arg=True
            ),
        )


def part(
    registry: Registry,
    default: str | None,
    interface: type = Component,
    optional: bool = False,
    nullable: bool = False,
) -> Any:
    """Declare a field that holds another component's section, such as a policy's `model`.

    `default` is the type used when the config names none; `interface` is the class that any
    other choice must subclass. An `optional` part is None until the config gives it, and a
    `nullable` one only if the config says so.
    """
    field: Any = Field(default=None) if optional else Field(default_factory=dict)
    field.metadata.append(Part(registry, default, interface, optional or nullable))
    return field


def part_of(section: type[Section], name: str) -> Part | None:
    """Return how the field `name` is resolved, if it holds a component's section."""
    return next((item for item in section.model_fields[name].metadata if isinstance(item, Part)), None)


def absolute_path(path: str) -> str:
    """Return a config's path as an absolute one."""
    if not path.strip():
        raise ValueError("is empty. Give a path, or leave the key out.")
    return os.path.abspath(os.path.expanduser(path))


# Stored configs hold absolute paths, so that a run resumes and evaluates from any working folder.
AbsolutePath = Annotated[str, AfterValidator(absolute_path)]


def _path_or_zoo_name(name: str) -> str:
    return name if name in CONFIG_REGISTRY.names() and not os.path.exists(name) else absolute_path(name)


PathOrZooName = Annotated[str, AfterValidator(_path_or_zoo_name)]
