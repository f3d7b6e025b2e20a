import importlib
import pkgutil

import pytest

import dingen
import dizoo
from dingen.config.describe import settings
from dingen.config.schema import RunConfig
from dingen.registry import REGISTRIES
from dingen.registry.registry import Registry
from dingen.registry.summaries import summary

OURS = [
    (kind, name)
    for kind, registry in REGISTRIES.items()
    for name in registry.names()
    if registry.package_of(name) in ("dingen", "dizoo")
]


@pytest.mark.parametrize(("kind", "name"), OURS)
def test_each_declaration_is_real_and_documented(kind, name):
    registry = REGISTRIES[kind]
    assert summary(registry, name)
    if kind != "config":
        component = registry.get(name)
        assert component.__module__ == registry.module_of(name)
        assert component.kind == kind
        own = () if kind == "format" else settings(component.Config)
        assert [setting.key for setting in own if not setting.meaning] == []


def test_each_decorator_and_zoo_config_has_a_declaration():
    for package in (dingen, dizoo):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not module.name.endswith("__main__"):
                imported = importlib.import_module(module.name)
                if hasattr(imported, "main_config"):
                    assert dingen.CONFIG_REGISTRY.module_of(module.name.rpartition(".")[2]) == module.name
                for name in getattr(imported, "configs", ()):
                    assert dingen.CONFIG_REGISTRY.module_of(name) == module.name
    registered = {(kind, name) for kind, registry in REGISTRIES.items() for name in registry.names()}
    assert {
        entry for entry in registered if REGISTRIES[entry[0]].package_of(entry[1]) in ("dingen", "dizoo")
    } == set(OURS)


def test_top_level_keys_are_documented():
    assert all(field.description for field in RunConfig.model_fields.values())


def test_every_public_name_exists():
    assert [name for name in dingen.__all__ if getattr(dingen, name) is None] == []
    with pytest.raises(AttributeError):
        _ = dingen.Learner


def test_a_duplicate_name_names_both_owners():
    registry = Registry("policy")

    @registry.register("x")
    class First: ...

    with pytest.raises(dingen.UserError, match=r"'x' belongs to both .*First and .*Second"):

        @registry.register("x")
        class Second: ...

    assert registry.get("x") is First


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(dingen.UserError, match=r"dingen\.policies\.meta\.prompt_dt.* and .*Mine"):

        @dingen.POLICY_REGISTRY.register("prompt_dt")
        class Mine: ...


def test_a_name_that_two_packages_declare_cannot_be_used():
    registry = Registry("env")
    registry.declare("x", "one")
    for use in (lambda: registry.declare("x", "other"), lambda: registry.get("x")):
        with pytest.raises(dingen.UserError, match="both one and other"):
            use()


@pytest.mark.parametrize(
    ("module", "words"), [("json", "does not register it"), ("absent_module", "failed to import")]
)
def test_a_false_declaration_is_explained(module, words):
    registry = Registry("env")
    registry.declare("x", module)
    with pytest.raises(dingen.UserError, match=words):
        registry.get("x")


def test_a_constructors_own_error_is_not_taken_for_an_unknown_name():
    registry = Registry("env")

    @registry.register("x")
    class Broken:
        def __init__(self, config):
            raise KeyError("its own")

    with pytest.raises(KeyError, match="its own"):
        registry.build(dingen.Hook.Config(type="x"))
