"""One-line descriptions of registry entries, read from source so that nothing heavy is imported."""

import ast
import importlib.util

from dingen.errors import UserError
from dingen.registry import CONFIG_REGISTRY
from dingen.registry.registry import Registry


def summary(registry: Registry, name: str) -> str:
    """Return the first line of the entry's docstring, or a table's summary of a config, or else ""."""
    try:
        if registry is CONFIG_REGISTRY and registry.shares_module(name):
            return importlib.import_module(registry.module_of(name)).configs[name][0]
        spec = importlib.util.find_spec(registry.module_of(name))
        get_source = getattr(spec and spec.loader, "get_source", None)
        module = ast.parse(get_source(spec.name) or "") if spec and get_source else None
    except (AttributeError, ImportError, KeyError, SyntaxError, ValueError, UserError):
        return ""
    node = module if registry is CONFIG_REGISTRY or module is None else _registered_class(module, name)
    return ((node and ast.get_docstring(node)) or "").partition("\n")[0]


def _registered_class(module: ast.Module, name: str) -> ast.ClassDef | None:
    for node in module.body:
        if isinstance(node, ast.ClassDef):
            for decorator in node.decorator_list:
                if ast.unparse(decorator).endswith(f".register({name!r})"):
                    return node
    return None
