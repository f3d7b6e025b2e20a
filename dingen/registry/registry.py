"""A table from names to components, filled by decorators and by light declarations."""

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from dingen.errors import UserError, nearest, suggest
from dingen.registry.plugins import load_plugins

Entry = TypeVar("Entry")


class Registry:
    """The components of one kind, by name.

    With a `function_adapter`, the module and name of a class, it also takes functions: that class's `of`
    makes a component of one.
    """

    def __init__(self, kind: str, function_adapter: tuple[str, str] | None = None) -> None:
        self.kind = kind
        self._function_adapter = function_adapter
        self._modules: dict[str, str] = {}
        self._entries: dict[str, Any] = {}
        self._clashes: dict[str, str] = {}

    def register(self, name: str) -> Callable[[Entry], Entry]:
        """Return a decorator that adds a class under `name`."""
        if not isinstance(name, str):
            raise UserError(f'register needs a name, as in @{self.kind.upper()}_REGISTRY.register("name").')

        def add(given: Entry) -> Entry:
            load_plugins()
            entry: Any = given
            if self._function_adapter and not isinstance(given, type):
                module, adapter = self._function_adapter
                entry = getattr(importlib.import_module(module), adapter).of(given)
            owner = _owner(entry)
            held = _owner(self._entries[name]) if name in self._entries else self._modules.get(name, owner)
            # The same owner comes twice when a config file is read twice.
            if held not in (owner, entry.__module__):
                raise UserError(self._clash(name, held, owner))
            self._modules[name] = entry.__module__
            self._entries[name] = entry
            return given

        return add

    def declare(self, name: str, module: str) -> None:
        """Say which module holds `name`, so that it is imported only when it is used."""
        load_plugins()
        held = self._modules.setdefault(name, module)
        if held != module:
            # Two installed packages are at odds: only those who use this name have to care.
            self._clashes[name] = self._clash(name, held, module)
            raise UserError(self._clashes[name])

    def names(self) -> list[str]:
        """Return every name, in order, without importing its module."""
        load_plugins()
        return sorted(self._modules)

    def package_of(self, name: str) -> str:
        """Return the top-level package that holds one of `names`."""
        return self._modules[name].partition(".")[0]

    def shares_module(self, name: str) -> bool:
        """Tell whether the module that holds one of `names` holds others too."""
        return list(self._modules.values()).count(self._modules[name]) > 1

    def module_of(self, name: str) -> str:
        """Return the module that holds `name`, without importing it."""
        load_plugins()
        if name in self._clashes:
            raise UserError(self._clashes[name])
        if name not in self._modules:
            raise UserError(
                f"There is no {self.kind} named '{name}'. {suggest(name, self._modules)} "
                f"`dingen -q {self.kind}` lists them."
                + ("" if nearest(name, self._modules) else " A plugin's must be installed first.")
            )
        return self._modules[name]

    def get(self, name: str) -> Any:
        """Return the class registered as `name`, importing its module if need be."""
        module = self.module_of(name)
        if name not in self._entries:
            try:
                importlib.import_module(module)
            except UserError:
                raise
            except Exception as error:
                raise UserError(
                    f"The {self.kind} '{name}' is in {module}, which failed to import "
                    f"({type(error).__name__}: {error}). Repair or reinstall its package."
                ) from error
        if name not in self._entries:
            raise UserError(
                f"{module} is declared to hold the {self.kind} '{name}' but does not register it. "
                f'Put @{self.kind.upper()}_REGISTRY.register("{name}") on its class.'
            )
        return self._entries[name]

    def build(self, config: Any, *arguments: Any) -> Any:
        """Create the component that `config.type` names, from its config and `arguments`."""
        return self.get(config.type)(config, *arguments)

    def _clash(self, name: str, first: str, second: str) -> str:
        return f"The {self.kind} name '{name}' belongs to both {first} and {second}. Rename one of them."


def _owner(entry: Any) -> str:
    return f"{entry.__module__}.{entry.__qualname__}"
